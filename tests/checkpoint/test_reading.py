"""`Checkpoint.results` and `Checkpoint.failures`."""

import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from drmaapool.checkpoint import Checkpoint, UnknownItem
from drmaapool.errors import ConfigError
from tests.checkpoint.mapping import (
    first_release_copy,
    opened,
    output_of,
    recorded_warnings,
    run,
)
from tests.formats import test_release_1 as release_1

pytestmark = pytest.mark.compat


def test_results_come_with_their_items_and_change_nothing(path):
    items = [Path("a.csv"), ("b", 2), {"rate": 0.5}, "c", "c"]
    run(path, items, str)
    before = path.read_bytes()
    assert list(Checkpoint(path).results()) == [(item, str(item)) for item in items]
    assert list(Checkpoint(path).results(["c", "new", ("b", 2)])) == [
        ("c", "c"),
        (("b", 2), "('b', 2)"),
    ]
    assert list(Checkpoint(path).failures()) == []
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_an_item_that_is_large_or_cannot_be_pickled_is_summarised(path):
    items = [("large", np.zeros(1000)), ("huge", bytes(10**6)), ("locked", threading.Lock())]
    checkpoint = Checkpoint(path, key=lambda item: item[0])
    run(checkpoint, [*items, ("small", 1)], len)
    *unknown, last = dict(checkpoint.results())
    assert [(each.index, each.summary) for each in unknown] == [
        (0, "'large'"),
        (1, "'huge'"),
        (2, "'locked'"),
    ]
    assert last == ("small", 1)
    assert path.stat().st_size < 2000
    assert [item[0] for item, _ in checkpoint.results(items[::-1])] == ["locked", "huge", "large"]


def test_an_item_is_stored_as_it_was_when_a_generator_gave_it(path):
    buffer = [0]
    with opened(path) as store:
        keys = [store.key(buffer) for buffer[0] in range(2)]
        store.add(keys, "ab")
    assert list(Checkpoint(path).results()) == [([0], "a"), ([1], "b")]


class Picky(Exception):
    def __init__(self, size):
        super().__init__(f"{size} is too large")

    # Or dask's tblib would rebuild it, if dask is imported after this module.
    def __reduce__(self):
        return Picky, self.args


def test_failures_are_those_whose_latest_run_failed(path):
    errors = [FileNotFoundError(2, "gone", "a"), KeyError(1), Picky(2), OSError(threading.Lock())]
    for _ in range(2):
        with opened(path) as store:
            for number, error in enumerate(errors):
                store.add_failure(store.key(number), error)
    assert run(path, [1]) == ([1], [1])
    failures = dict(Checkpoint(path).failures())
    assert list(failures) == [0, 2, 3]
    assert (type(failures[0]), failures[0].filename) == (FileNotFoundError, "a")
    assert "Picky: 2 is too large (the exception itself" in str(failures[2])
    assert "OSError: <unlocked" in str(failures[3])
    assert list(dict(Checkpoint(path).failures([3, 1]))) == [3]


def test_a_record_that_is_being_written_is_no_damage(path):
    with opened(path) as store, recorded_warnings() as caught:
        store.add([store.key(1)], [1])
        earlier = Checkpoint(path).results()
        store.add([store.key(2)], [4])
        assert list(earlier) == [(1, 1)]
        os.truncate(path, path.stat().st_size - 1)
        assert list(Checkpoint(path).results()) == [(1, 1)]
        assert not [each for each in caught if "damaged" in str(each.message)]
        store.close()
    os.truncate(path, path.stat().st_size - 1)
    with pytest.warns(RuntimeWarning, match="cut short"):
        assert list(Checkpoint(path).results()) == [(1, 1)]


@pytest.mark.parametrize(("batches", "count", "size"), [(1, 30, 1 << 20), (30, 1000, 1)])
def test_reading_takes_bounded_memory(path, batches, count, size):
    with opened(path) as store:
        for _ in range(batches):
            store.add([store.key(n) for n in range(count)], [bytes(size)] * count)
    Checkpoint(path).failures()
    tracemalloc.start()
    try:
        assert sum(len(value) for _, value in Checkpoint(path).results()) == batches * count * size
        assert tracemalloc.get_traced_memory()[1] < 500_000 + 4 * size
    finally:
        tracemalloc.stop()


def test_results_of_a_class_that_is_not_here_are_left_out_with_advice(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
from tests.checkpoint.mapping import run
class OfTheScript: pass
run("file", [0, 1, OfTheScript()], lambda item: OfTheScript() if item == 0 else 5)
""")
    assert output_of(script) == ""
    with pytest.warns(RuntimeWarning, match="OfTheScript.*Import or define"):
        first, (unknown, value) = Checkpoint(tmp_path / "file").results()
    assert (first, unknown.index, value) == ((1, 5), 2, 5)


def test_what_is_no_checkpoint_is_refused_at_once(path):
    with pytest.raises(ConfigError, match="No such file"):
        Checkpoint(path).results()
    assert not path.exists()
    path.write_text("a,b\n")
    with pytest.raises(ConfigError, match="not a drmaapool checkpoint"):
        Checkpoint(path).results()
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(ConfigError, match="not a regular file"):
        Checkpoint(path).failures()


@pytest.mark.filterwarnings("error:The checkpoint")
@pytest.mark.parametrize("name", release_1.maps.MAPS)
def test_the_first_releases_results_are_read(name, path):
    first_release_copy(name, path)
    stored = dict(Checkpoint(path).results())
    assert all(type(item) is UnknownItem for item in stored)
    expected = release_1.EXPECTED.get(name, [(1, False), (2, False)])
    assert sorted(map(repr, stored.values())) == sorted(map(repr, expected))
    assert list(Checkpoint(path).failures()) == []


def test_the_first_releases_results_are_matched_to_given_items(path):
    first_release_copy("starmap", path)
    assert list(Checkpoint(path).results([(3, 4), (5, 6), (1, 2)])) == [((3, 4), 7), ((1, 2), 3)]
