import errno
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from drmaapool.checkpoint import claim, open_store, writer
from drmaapool.errors import ConfigError
from tests.checkpoint.mapping import opened, output_of, run, square, start

WRITER = """
import os, sys
from drmaapool.checkpoint import open_store
from tests.checkpoint.mapping import square
store = open_store("file", square, star=False)
store.add([store.key(2)], [4])
if os.fork() == 0:
    sys.exit()
os.wait()
print("written", flush=True)
input()
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.fixture
def elsewhere(path):
    """The claim of a writer on another host."""
    file = Path(f"{path}.claim") / "v1,node7,0,4711,1,abc"
    file.parent.mkdir()
    file.touch()
    return file


def test_a_live_writer_is_refused_and_a_killed_one_is_not(path):
    script = path.with_name("script.py")
    script.write_text(WRITER)
    with start(script) as other:
        try:
            assert other.stdout.readline() == "written\n"
            with pytest.raises(ConfigError, match=f"written by process {other.pid} on "):
                opened(path)
        finally:
            other.kill()
        os.waitid(os.P_PID, other.pid, os.WEXITED | os.WNOWAIT)  # Dead, and not yet reaped.
        assert run(path, [2, 3]) == ([4, 9], [3])
    assert not Path(f"{path}.claim").exists()


def test_a_script_that_never_closes_leaves_no_claim(path):
    script = path.with_name("script.py")
    script.write_text(WRITER.replace("input()", ""))
    assert output_of(script) == "written"
    assert not Path(f"{path}.claim").exists()


def test_a_link_leads_to_the_same_claim(path):
    link = path.with_name("link")
    link.symlink_to(path)
    with opened(path), pytest.raises(ConfigError, match="another map of this process"):
        opened(link)


def test_a_reused_process_id_holds_nothing(path, elsewhere, caplog):
    elsewhere.rename(elsewhere.with_name(f"v1,here,{claim._machine()},{os.getpid()},1,abc"))
    assert run(path, [2]) == ([4], [2])
    assert "Waiting" not in caplog.text


def test_writers_that_start_together_never_both_win(path):
    barrier, stores = threading.Barrier(4), []

    def contend():
        barrier.wait()
        try:
            stores.append(open_store(path, square, star=False))
        except ConfigError:
            stores.append(None)

    threads = [threading.Thread(target=contend) for _ in range(barrier.parties)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(stores) == 4
    assert stores.count(None) >= 3


@pytest.mark.parametrize("skew", [-86400, 0, 86400])
def test_another_hosts_claim_lapses_whatever_its_clock(path, elsewhere, monkeypatch, skew):
    monkeypatch.setattr(claim, "BEAT", 0.01)
    monkeypatch.setattr(claim, "LAPSE", 0.1)
    os.utime(elsewhere, (time.time() + skew,) * 2)
    assert run(path, [2]) == ([4], [2])
    assert not elsewhere.exists()


@pytest.mark.parametrize("skew", [-86400, 0, 86400])
def test_another_hosts_live_claim_holds_whatever_its_clock(path, elsewhere, monkeypatch, skew):
    def beat(seconds=0):
        os.utime(elsewhere, (time.time() + skew,) * 2)

    beat()
    monkeypatch.setattr(claim, "time", SimpleNamespace(sleep=beat, monotonic=time.monotonic))
    with pytest.raises(ConfigError, match="process 4711 on node7"):
        opened(path)
    assert list(elsewhere.parent.iterdir()) == [elsewhere]


def test_an_idle_writer_keeps_showing_that_it_lives(path, monkeypatch):
    monkeypatch.setattr(claim, "BEAT", 0.01)
    with opened(path):
        (file,) = Path(f"{path}.claim").iterdir()
        os.utime(file, (0, 0))
        deadline = time.monotonic() + 60
        while file.stat().st_mtime == 0:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize("successor_has_ended", [False, True])
def test_a_writer_that_lost_its_claim_does_no_harm(path, monkeypatch, successor_has_ended):
    monkeypatch.setattr(writer, "CHECK_INTERVAL", 1000)  # The old writer is frozen.
    with opened(path, abs) as old:
        size = path.stat().st_size
        old.add([old.key(3)], ["stale"])
        late_record = path.read_bytes()[size:]
        os.truncate(path, size)
        (file,) = Path(f"{path}.claim").iterdir()
        file.unlink()
        with opened(path) as new:
            new.add([new.key(1)], [1])
            with path.open("ab") as file:  # As if frozen between its check and its write.
                file.write(late_record)
            new.add([new.key(4)], [16])
            if successor_has_ended:
                new.close()
            with pytest.warns(RuntimeWarning, match="another writer"):
                old.add([old.key(2)], ["stale"])
            old.close()
            assert Path(f"{path}.claim").exists() != successor_has_ended
    assert run(path, [1, 2, 3, 4]) == ([1, 4, 9, 16], [2, 3])


def test_stored_results_are_usable_when_there_is_no_room_for_a_claim(path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    run(path, [2])
    before = path.read_bytes()
    monkeypatch.setattr(Path, "mkdir", full)
    with pytest.warns(RuntimeWarning, match="cannot be written"):
        assert run(path, [2, 3]) == ([4, 9], [3])
    assert path.read_bytes() == before


def test_storing_begins_when_there_is_room_for_a_claim(path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    run(path, [2])
    monkeypatch.setattr(Path, "mkdir", full)
    with pytest.warns(RuntimeWarning, match="cannot be written"), opened(path) as store:
        store.add([store.key(3)], [9])
        monkeypatch.undo()
    assert run(path, [2, 3]) == ([4, 9], [])
