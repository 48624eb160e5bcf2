"""What happens to a checkpoint's file, and to its disk, while a map writes it."""

import errno
import os
import shutil
import threading
import tracemalloc
from pathlib import Path

import pytest

from drmaapool.checkpoint import Checkpoint, backlog, open_store, writer
from tests.checkpoint.mapping import opened, recorded_warnings, run, square
from tests.systems import wait_until


def add(store, *numbers):
    for number in numbers:
        store.add([store.key(number)], [number * number])


def missing(path, count):
    """Which of the first numbers a map would run again."""
    return run(path, range(count))[1]


def put_back_an_earlier_copy(path):
    path.with_name("earlier").replace(path)


def delete_with_the_claim(path):
    shutil.rmtree(f"{path}.claim")
    path.unlink()


@pytest.mark.parametrize("more", [[], [3]], ids=["last", "between results"])
@pytest.mark.parametrize(
    "harm",
    [
        Path.unlink,
        delete_with_the_claim,
        lambda path: shutil.rmtree(path.parent),
        lambda path: path.rename(path.with_name("moved")),
        put_back_an_earlier_copy,
        lambda path: (path.unlink(), path.touch()),
        lambda path: os.truncate(path, path.stat().st_size - 5),
    ],
)
def test_a_file_that_goes_is_written_again_whole(tmp_path, monkeypatch, harm, more):
    monkeypatch.setattr(writer, "CHECK_INTERVAL", 1000)
    path = tmp_path / "folder" / "file"
    run(path, [0, 1])
    shutil.copy(path, path.with_name("earlier"))
    with recorded_warnings() as caught:
        with opened(path) as store:
            add(store, 2)
            harm(path)
            add(store, *more)
        assert missing(path, 3 + len(more)) == []
    assert ["written again" in str(each.message) for each in caught] == [True]
    assert not list(path.parent.glob("file.*"))


def test_it_is_written_again_while_no_results_come(path, monkeypatch):
    monkeypatch.setattr(writer, "CHECK_INTERVAL", 0.01)
    with recorded_warnings() as caught, opened(path) as store:
        add(store, 2)
        path.unlink()
        wait_until(lambda: caught)
        assert list(Checkpoint(path).results()) == [(2, 4)]


@pytest.mark.filterwarnings("ignore:The checkpoint.*is damaged")
@pytest.mark.parametrize("keeps_results", [False, True])
@pytest.mark.parametrize("size", [0, 10, 60])
def test_a_truncated_file_gets_back_what_the_driver_has(path, size, keeps_results):
    run(path, [0])
    with pytest.warns(RuntimeWarning, match="cut short"), opened(path) as store:
        if keeps_results:
            store.retain()
        store.load(store.key(0))
        add(store, 1)
        os.truncate(path, size)
        add(store, 2)
    assert missing(path, 3) == ([] if keeps_results else [0])


@pytest.mark.parametrize("put", [os.replace, shutil.copyfile])
@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_another_file_in_its_place_is_left_as_it_is(path, put, is_checkpoint):
    other = path.with_name("other")
    run(other, [5], abs) if is_checkpoint else other.write_text("notes")
    content = other.read_bytes()
    with pytest.warns(RuntimeWarning, match="are kept in") as caught, opened(path) as store:
        add(store, 0)
        put(other, path)
        add(store, 1, 2)
    assert path.read_bytes() == content
    (recovered,) = path.parent.glob(f"{path.name}.*")
    assert str(recovered) in str(caught[0].message)
    assert missing(recovered, 3) == []


class Disk:
    """Makes calls on the checkpoint fail for as long as `error` is set."""

    def __init__(self, monkeypatch, call):
        self.error = None
        self._real = getattr(os, call)
        monkeypatch.setattr(os, call, getattr(self, call))

    def _fail(self):
        raise OSError(self.error, os.strerror(self.error))

    def write(self, fd, data):
        if self.error:
            self._real(fd, data[: len(data) // 2])
            self._fail()
        return self._real(fd, data)

    def fsync(self, fd):
        """As NFS, which takes every write and then drops what the server refuses."""
        if self.error:
            size = os.fstat(fd).st_size
            os.ftruncate(fd, self.synced)
            os.ftruncate(fd, size)
            self._fail()
        self.synced = os.fstat(fd).st_size

    synced = 0

    def utime(self, *arguments):
        return self._fail() if self.error else self._real(*arguments)


@pytest.mark.parametrize("first", [0, 2], ids=["from the start", "later"])
@pytest.mark.parametrize(
    ("call", "error"),
    [("write", errno.EDQUOT), ("write", errno.EIO), ("fsync", errno.EDQUOT), ("utime", errno.EIO)],
)
def test_a_passing_error_loses_nothing(path, monkeypatch, call, error, first):
    monkeypatch.setattr(writer, "CHECK_INTERVAL", 0.01)
    monkeypatch.setattr(writer, "_SYNC_INTERVAL", 0)
    disk = Disk(monkeypatch, call)
    disk.error = None if first or call == "utime" else error
    with recorded_warnings() as caught:
        with opened(path) as store:
            add(store, *range(first))
            disk.error = error
            add(store, *range(first, 5))
            wait_until(lambda: caught)
            disk.error = None
            wait_until(lambda: not store._writer._behind)  # No further result is needed for this.
            assert len(list(Checkpoint(path).results())) == 5
            add(store, 5)
        assert missing(path, 6) == []
    assert [os.strerror(error) in str(each.message) for each in caught] == [True]


def test_a_file_deleted_while_the_disk_is_full_comes_back(path, monkeypatch):
    run(path, [0])
    disk = Disk(monkeypatch, "write")
    with recorded_warnings(), opened(path) as store:
        disk.error = errno.ENOSPC
        add(store, 1)
        path.unlink()
        store._writer.check()
        disk.error = None
    assert missing(path, 2) == []
    assert list(path.parent.iterdir()) == [path]


def test_results_wait_in_bounded_memory_and_up_to_a_limit(path, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "MEMORY_LIMIT", 3 << 20)
    monkeypatch.setattr(backlog, "TOTAL_LIMIT", 25 << 20)
    disk = Disk(monkeypatch, "write")
    with pytest.warns(RuntimeWarning, match="cannot be written"), opened(path) as store:
        disk.error = errno.EDQUOT
        tracemalloc.start()
        try:
            for number in range(14):
                store.add([store.key(number)], [bytes([number]) * (2 << 20)])
            assert tracemalloc.get_traced_memory()[1] < 10 << 20
        finally:
            tracemalloc.stop()
        disk.error = None
    assert [value[0] for _, value in Checkpoint(path).results()] == list(range(12))
    assert "lacks results" in caplog.text


def test_a_disk_that_stays_full_spares_what_is_stored(path, monkeypatch, caplog):
    disk = Disk(monkeypatch, "write")
    with recorded_warnings():
        with opened(path) as store:
            add(store, 0)
            disk.error = errno.EDQUOT
            add(store, 1, 2)
        disk.error = None
        assert missing(path, 3) == [1, 2]
    assert "lacks results" in caplog.text


def test_a_dropped_store_lets_go_of_its_file_and_threads(path):
    before = set(threading.enumerate())
    store = open_store(path, square, star=False)
    add(store, 0)
    del store
    assert missing(path, 1) == []
    wait_until(lambda: set(threading.enumerate()) <= before)
