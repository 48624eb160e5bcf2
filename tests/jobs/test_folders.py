"""The private folder and the log folder, when their disk is full or they are removed."""

import os
import resource
import shutil
import signal
import sys

import psutil
import pytest

import drmaapool
from drmaapool.jobs.folder import Folder, JobRecord
from drmaapool.submit import record
from tests.drivers import Driver, lacking
from tests.pool import functions as f
from tests.resets import connections, port_of, reset
from tests.routes import LOCAL, SGE, on
from tests.systems import command, wait_until

# The quota is a small file system, which the script fills. Its jobs write their logs there too.
ON_A_SMALL_DISK = """
    import contextlib, glob, logging, os, resource, subprocess, threading
    import pytest, drmaapool
    from drmaapool.jobs import demand
    from tests.pool import functions as f
    from tests.resets import connections, port_of, reset
    from tests.systems import wait_until

    os.mkdir("disk")
    subprocess.run("mount -t tmpfs -o size=1m,mode=700 tmpfs disk".split(), check=True)
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("drmaapool").addHandler(handler)
    options = {"backend": "local", "shared_dir": "disk/shared", "log_dir": "disk/logs"}

    def fill():
        # A file that ends within a page could still grow.
        for path in glob.glob("disk/logs/*"):
            with open(path, "ab") as file:
                file.write(b"\\n" * (-file.tell() % resource.getpagesize()))
        with contextlib.suppress(OSError), open("disk/filler", "ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    with drmaapool.Pool(2, **options) as pool:
        assert pool.map(abs, [-1]) == [1]
        (folder,) = glob.glob(os.path.abspath("disk/shared/*"))
        fill()
        for connection in connections(port_of(pool.cluster.scheduler_address)):
            reset(connection)
        pool.cluster.scale(2)
        wait_until(lambda: fill() or folder in str(pool.status().problems))
        assert pool.map(f.square, range(50)) == [x * x for x in range(50)]
        os.remove("disk/filler")
        pool.cluster.wait_for_workers(2, timeout=60)
        assert [job.state for job in pool.cluster.jobs()] == ["running"] * 2
        wait_until(lambda: "connected again" in open("disk/logs/driver.log").read())
        (warning,) = warnings
        assert "No space left on device. Running work goes on" in warning

    demand._PATIENCE_SECONDS = 1
    with drmaapool.Pool(1, **options) as pool:
        (folder,) = glob.glob(os.path.abspath("disk/shared/*"))
        # The keys are written when the scheduler starts, which is on first use.
        fill()
        handler.emit = lambda _: threading.Timer(1, os.remove, ["disk/filler"]).start()
        assert pool.cluster.jobs() == []
        handler.emit = lambda _: None
        fill()
        with pytest.raises(drmaapool.SubmitError, match=f"{folder}: No space left") as caught:
            pool.map(abs, [-1])
        assert caught.value.cause == "folder"
        with pytest.raises(drmaapool.ConfigError, match="disk/shared.*No space left"):
            drmaapool.Pool(1, **options)
        os.remove("disk/filler")
        assert pool.map(abs, [-1]) == [1]
    assert os.listdir("disk/shared") == []
"""


def test_work_goes_on_while_the_disk_is_full_and_with_no_worker_the_error_names_it(here):
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    if command(*unshare, "true").returncode:
        lacking("needs user namespaces")
    driver = Driver(here, ON_A_SMALL_DISK, [*unshare, sys.executable])
    try:
        driver.finish()
    finally:
        driver.close()


def test_a_record_that_could_not_be_written_is_written_later(here, caplog, monkeypatch):
    monkeypatch.setattr("drmaapool.jobs.manager._LONGEST_SLEEP", 0.2)
    with drmaapool.Pool(1, backend="local") as pool:
        result = pool.apply_async(f.announce_and_wait, [here / "go"])
        wait_until((here / "go.started").exists)
        (folder,) = (here / "shared").iterdir()
        helper = psutil.Process(record.read(folder)["helper_pid"])
        usual = helper.rlimit(resource.RLIMIT_FSIZE)
        helper.rlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
        (folder / record.FILE_NAME).unlink()
        wait_until(lambda: caplog.messages)
        helper.rlimit(resource.RLIMIT_FSIZE, usual)
        assert wait_until(lambda: record.read(folder))["jobs"] == [pool.cluster.jobs()[0].id]
        (here / "go").touch()
        assert result.get(60) == "released"
    (warning,) = caplog.messages
    assert warning.startswith(f"Cannot write in {folder}: File too large.")


def test_one_failed_write_of_any_file_fails_nothing(here, monkeypatch, caplog):
    def fail_once(draft, path):
        if str(here) in str(path) and path not in failed:
            failed.add(path)
            raise OSError(122, "Disk quota exceeded")
        replace(draft, path)

    failed, replace = set(), os.replace
    monkeypatch.setattr(os, "replace", fail_once)
    with drmaapool.Pool(1, backend="local") as pool:
        assert pool.map(abs, [-1]) == [1]
    assert {"job-2.sh", "spec-1.json", "key.pem"} <= set(map(os.path.basename, failed))
    assert len(caplog.messages) == 1


def remove(*folders):
    for folder in folders:
        wait_until(lambda folder=folder: shutil.rmtree(folder, True) or not folder.exists())


@on(LOCAL, SGE)
def test_removed_folders_cost_no_item_and_no_job_and_are_written_again(route, here, caplog):
    def crash_on_three(item):
        return os.kill(os.getpid(), signal.SIGKILL) if item == 3 else item

    with drmaapool.Pool(1, **route.options) as pool:
        assert pool.map(abs, [-1]) == [1]
        (private,), (logs,) = here.glob("shared/*"), here.glob("drmaapool-logs/*")
        remove(private.parent, logs.parent)
        for connection in connections(port_of(pool.cluster.scheduler_address)):
            reset(connection)
        results = pool.map(crash_on_three, range(8), errors="return")
        assert f"since {logs} was removed" in str(results.pop(3))
        assert results == [0, 1, 2, 4, 5, 6, 7]
        remove(private, logs)
        pool.cluster.scale(2)
        pool.cluster.wait_for_workers(2, timeout=60)
        assert [job.state for job in pool.cluster.jobs()] == ["running"] * 2
        assert len(wait_until(lambda: record.read(private))["jobs"]) == 2
        assert {path.stat().st_mode & 0o777 for path in (private, private.parent)} == {0o700}
    assert f"Files in {private} were removed" in caplog.text
    assert not private.exists()
    assert (logs / "driver.log").exists()


def test_a_helper_that_is_killed_with_the_folder_gone_is_replaced(here):
    with drmaapool.Pool(1, backend="local") as pool:
        (private,) = here.glob("shared/*")
        helper = psutil.Process(record.read(private)["helper_pid"])
        remove(private)
        helper.kill()
        assert pool.map(abs, [-1]) == [1]
    assert not private.exists()


def test_a_closed_folder_is_not_written_again(tmp_path):
    folder = Folder(str(tmp_path), "pool")
    folder.close()
    shutil.rmtree(folder.path)
    folder.write("late", "")
    folder.repair()
    assert not os.path.exists(folder.path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("n1\n", JobRecord("n1", None)), ("n1\n3\n", JobRecord("n1", 3)), ("3\n", JobRecord("", 3))],
)
def test_a_status_is_not_taken_for_a_host_whose_line_was_lost(tmp_path, text, expected):
    folder = Folder(str(tmp_path), "pool")
    (tmp_path / "pool/records/7").write_text(text)
    assert folder.records(["7"]) == {"7": expected}
