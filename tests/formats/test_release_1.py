"""Every file that the first release stored still opens. write.py says how they were made."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import drmaapool
from drmaapool.jobs.spec import Contact
from tests.cli.running import drmaapool as command
from tests.formats import maps

pytestmark = pytest.mark.compat

STORED = Path(__file__).with_name("release_1")


def restore(source, target, root):
    """Copy a stored file, with this machine's values for its placeholders."""
    data = source.read_bytes()
    for name, value in {
        "@ROOT@": str(root),
        "@HOST@": socket.gethostname(),
        "@PYTHON@": sys.executable,
        '["@PATH@"]': json.dumps([os.path.abspath(entry) for entry in sys.path]),
        '"python_version": "3.11"': f'"python_version": "3.{sys.version_info.minor}"',
    }.items():
        data = data.replace(name.encode(), value.encode())
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(data)
    return target


def comparable(value):
    return (type(value), value.args, vars(value)) if isinstance(value, Exception) else value


EXPECTED = {
    "values": maps.VALUES,
    "errors": maps.ERRORS,
    "global-values": [(1, 8, 6), (2, 8, 6)],
    "decorated": [1, 2, 2],
    "wrapped": [1, 2],
    "starmap": [3, 7],
    "self-checkpoint": [(1, "Checkpoint"), (2, "Checkpoint")],
}


@pytest.mark.filterwarnings("error:The checkpoint")
@pytest.mark.parametrize("name", maps.MAPS)
def test_a_checkpoint_resumes_with_nothing_run_again(name, here, monkeypatch):
    if name in ("errors", "global-values") and sys.version_info >= (3, 14):
        pytest.skip("written on 3.11, and an exception as an item has another key from 3.14 on")
    monkeypatch.setattr(maps, "HELD", None)
    results = maps.MAPS[name](shutil.copy(STORED / f"{name}.checkpoint", here))
    assert not (here / "ran").exists()
    expected = EXPECTED.get(name, [(1, False), (2, False)])
    assert list(map(comparable, results)) == list(map(comparable, expected))
    assert list(map(type, results)) == list(map(type, expected))


def test_without_its_checkpoint_a_map_shows_that_it_ran(here):
    assert maps.MAPS["wrapped"]("new.checkpoint") == [1, 2]
    assert (here / "ran").exists()


def test_a_checkpoint_of_the_map_command_resumes(here):
    shutil.copy(STORED / "command.checkpoint", here)
    result = command(*maps.COMMAND, "--checkpoint=command.checkpoint")
    assert (result.returncode, result.stdout, result.stderr) == (0, "a\nb c\na\n", "note\n" * 3)
    assert not (here / "ran").exists()


def test_the_contact_file_is_read(here):
    contact = Contact.read(
        restore(STORED / "pool/contact.json", here / "contact.json", here).parent
    )
    stored = json.loads((here / "contact.json").read_text())
    assert (contact.addresses, contact.security) == (stored["addresses"], stored["security"])
    assert contact.hostname == socket.gethostname()


def test_the_connection_file_leads_to_a_cluster(here):
    """The stored file has no keys, so it is given a live cluster's address and folder."""
    path = restore(STORED / "pool/connection.json", here / "connection.json", here)
    stored = json.loads(path.read_text())
    with drmaapool.Cluster(backend="local") as cluster:
        (keys,) = here.glob("shared/*/cert.pem")
        text = path.read_text().replace(stored["addresses"][0], cluster.scheduler_address)
        old_folder = os.path.dirname(stored["security"]["tls_ca_file"])
        path.write_text(text.replace(old_folder, str(keys.parent)))
        with drmaapool.connect(path) as client:
            assert client.run_on_scheduler(os.getpid) == os.getpid()


def test_jobs_lists_a_pool_with_its_progress(here):
    for name in ("jobs.json", "progress.json"):
        restore(STORED / "pool" / name, here / "shared/pool" / name, here)
    record = here / "shared/pool/jobs.json"
    # On another host, so that the stored process ids name nothing here.
    record.write_text(record.read_text().replace(f'"{socket.gethostname()}"', '"elsewhere"'))
    (pool,) = json.loads(command("jobs", "--json").stdout)["pools"]
    assert pool["backend"] == "local"
    assert (pool["driver"]["host"], pool["driver"]["state"]) == ("elsewhere", "unknown")
    assert [job["id"] for job in pool["jobs"]] == json.loads(record.read_text())["jobs"]
    assert pool["maps"] == [{"function": "sleep", "done": 2, "failed": 0, "total": 3}]


@pytest.fixture
def queued_run(here):
    """The private folder of a `drmaapool run` whose job has not started."""
    for source in (STORED / "run").rglob("*.*"):
        restore(source, here / source.relative_to(STORED / "run"), here)
    (folder,) = here.glob("shared/run-*")
    (folder / "records").mkdir()
    return folder


def test_a_queued_job_of_run_starts_and_finishes(queued_run, here):
    state = here / f"logs/{queued_run.name}.json"
    (job_id,) = json.loads(state.read_text())["jobs"]
    (here / "go").touch()
    environ = os.environ | {"DRMAAPOOL_JOB_ID": job_id}
    job = subprocess.run(["bash", queued_run / "job-1.sh"], env=environ, timeout=100)
    log = state.with_suffix(".log").read_text()
    assert job.returncode == 3, log
    assert "the script got ['an argument']" in log
    assert json.loads(state.read_text()) == {"jobs": [job_id], "status": 3, "format": 1}
    assert not queued_run.exists()


def test_clean_removes_the_folder_of_a_run_whose_job_has_gone(queued_run):
    assert "its job has ended; removed" in command("clean").stdout
    assert not queued_run.exists()
