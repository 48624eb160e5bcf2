import functools
import operator
import pickle
import shutil
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from drmaapool.checkpoint import Checkpoint, pickling
from drmaapool.errors import ConfigError
from tests.checkpoint import version_1
from tests.checkpoint.mapping import first_release_copy, opened, output_of, run, square
from tests.formats import maps


def cube(x):
    return x**3


def column(number):
    return lambda item: item[number]


def test_only_missing_items_run(path):
    assert run(path, [1, 2, 2]) == ([1, 4, 4], [1, 2, 2])
    assert run(str(path), [3, 2, 2, 2, 1]) == ([9, 4, 4, 4, 1], [3, 2])
    assert list(path.parent.iterdir()) == [path]


def test_a_batch_is_readable_at_once_and_later(path):
    values = [None, b"x" * 100_000, "text"]
    with opened(path) as store:
        keys = [store.key(n) for n in range(3)]
        assert keys[0] not in store
        store.add(keys, values)
        assert dict(Checkpoint(path).results()) == dict(enumerate(values))
    assert run(path, range(3)) == (values, [])


LARGE = 32 << 20


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(LARGE),
        lambda: np.arange(LARGE // 8),
        lambda: np.asfortranarray(np.arange(LARGE // 8).reshape(1024, -1)),
        lambda: {"name": "a", "parts": [np.ones(LARGE // 16), bytearray(LARGE // 2)]},
    ],
    ids=["bytes", "array", "fortran", "nested"],
)
def test_a_large_result_is_stored_without_a_copy(path, make):
    values = [1, make(), "last"]
    with opened(path) as store:
        keys = [store.key(n) for n in range(3)]
        tracemalloc.start()
        try:
            store.add(keys, values)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < LARGE / 100
    assert pickle.dumps(values[1], 5) in path.read_bytes()
    results, computed = run(path, range(3))
    assert computed == []
    np.testing.assert_equal(results, values)


def test_results_of_a_batch_that_share_objects_load_alone(path):
    shared, large = ["text"], bytes(100_000)
    values = [shared, shared, [large, shared, threading.Lock()], [large, shared, lambda: 0], shared]
    with opened(path) as store, pytest.warns(RuntimeWarning, match="cannot be pickled"):
        store.add([store.key(n) for n in range(5)], values)
    results, computed = run(path, range(5))
    assert computed == [2]
    assert [*results[:2], results[3][:2], results[4]] == [shared, shared, [large, shared], shared]


def test_key_says_what_an_item_is_recognised_by(path):
    checkpoint = Checkpoint(path, key=lambda item: item[0])
    run(checkpoint, [("a", threading.Lock())], len)
    assert run(checkpoint, [("a", 1, 2)], len) == ([2], [])


@pytest.mark.compat
def test_version_1_still_opens(path):
    shutil.copyfile(Path(__file__).with_name("version-1.checkpoint"), path)
    expected = [version_1.FUNCTION(item) for item in version_1.ITEMS]
    assert run(path, version_1.ITEMS, version_1.FUNCTION) == (expected, [])


def test_changed_code_is_refused_until_the_user_accepts_it(path):
    run(path, [2])
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=r"Checkpoint\(.*reuse_changed=True\)"):
        run(path, [2, 3], cube)
    assert path.read_bytes() == before
    assert run(Checkpoint(path, reuse_changed=True), [2, 3], cube) == ([4, 27], [3])
    assert run(path, [2, 3], cube) == ([4, 27], [])
    with pytest.raises(ConfigError, match="different code"):
        run(path, [2, 3], square)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda item: item[0], lambda item: item[1]),
        (operator.itemgetter(0), operator.itemgetter(1)),
        (column(0), column(1)),
        (functools.partial(round, ndigits=0), functools.partial(round, ndigits=1)),
        (min, max),
        (None, min),
        (min, None),
    ],
)
def test_a_changed_key_is_refused_until_the_user_accepts_it(path, old, new):
    items = [1.25] if isinstance(old, functools.partial) else [(1, 2), (2, 3)]
    run(Checkpoint(path, key=old), items, str)
    assert run(Checkpoint(path, key=old), items, str)[1] == []
    before = path.read_bytes()
    with pytest.raises(ConfigError, match="What changed: `key=`"):
        run(Checkpoint(path, key=new), items, str)
    assert path.read_bytes() == before
    run(Checkpoint(path, key=new, reuse_changed=True), items, str)
    assert run(Checkpoint(path, key=new), items, str)[1] == []


def test_a_file_of_the_first_release_takes_the_key_that_it_is_resumed_with(path):
    first_release_copy("decorated", path)
    assert run(Checkpoint(path, key=abs), [-1, 2], maps.decorated) == ([1, 2], [])
    with pytest.raises(ConfigError, match="`key=`"):
        run(path, [1, 2], maps.decorated)


def test_the_variable_that_the_refusal_names_accepts_a_change(path, monkeypatch, caplog):
    run(path, [2])
    for value, message in [("", "DRMAAPOOL_REUSE_CHANGED=1"), ("0", "changed"), ("x", "or false")]:
        monkeypatch.setenv("DRMAAPOOL_REUSE_CHANGED", value)
        with pytest.raises(ConfigError, match=message):
            run(path, [2, 3], cube)
    monkeypatch.setenv("DRMAAPOOL_REUSE_CHANGED", "1")
    assert run(path, [2, 3], cube) == ([4, 27], [3])
    assert "although this changed" in caplog.text
    monkeypatch.delenv("DRMAAPOOL_REUSE_CHANGED")
    assert run(path, [2, 3], cube) == ([4, 27], [])


def test_other_arguments_and_starmap_are_changes(path):
    run(path, [2], functools.partial(pow, 2))
    with pytest.raises(ConfigError, match="bound arguments"):
        run(path, [2], functools.partial(pow, 3))
    with pytest.raises(ConfigError, match="starmap"):
        opened(path, functools.partial(pow, 2), star=True)


def test_code_may_change_while_nothing_is_stored(path):
    run(path, [])
    assert run(path, [2], cube) == ([8], [2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2\n", "not a drmaapool checkpoint"),
        (b"\x89PNG\r\n\x1a\n" * 20, "not a drmaapool checkpoint"),
        (b"\x89drmaapool checkpoint\r\n\x1a\n\x02\0\0\0", "format 2.*Upgrade"),
    ],
)
def test_a_file_we_cannot_read_is_left_untouched(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        opened(Checkpoint(path, reuse_changed=True))
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_paths(path):
    assert run(path.parent / "new" / "folder" / "file", [2]) == ([4], [2])
    path.touch()
    for bad in (path.parent, path / "inside-a-file", True, ""):
        with pytest.raises(ConfigError, match="path"):
            opened(bad)


def test_a_damaged_result_runs_again(path):
    run(path, ["first", "second"], str.upper)
    path.write_bytes(path.read_bytes().replace(b"FIRST", b"FIRSX"))
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert run(path, ["first", "second"], str.upper) == (["FIRST", "SECOND"], ["first"])
    assert run(path, ["first", "second"], str.upper)[1] == []


def test_a_result_that_cannot_be_pickled_spares_its_batch(path):
    with opened(path) as store, pytest.warns(RuntimeWarning, match="cannot be pickled"):
        store.add([store.key(1), store.key(2)], [threading.Lock(), 4])
    assert run(path, [1, 2]) == ([1, 4], [1])


def test_code_from_another_python_is_never_loaded():
    data = b"".join(pickling.dump_all([(b"key", lambda: 5)], pytest.fail).pieces)
    assert pickling.loads(data)() == 5
    with pytest.raises(Exception, match="another version of Python"):
        pickling.loads(b"C" + bytes([3, sys.version_info.minor + 1]) + data[3:])


def test_a_scripts_own_classes_come_back_as_the_new_runs(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import dataclasses
from tests.checkpoint.mapping import run
WORDS = {"a", "b", "c", "d"}

@dataclasses.dataclass
class Result:
    value: object

def work(item):
    return Result(len(item & WORDS) if "x" in item else lambda: 0)

results, computed = run("file", [{"a", "b", "x"}, {"c", "y", "z"}], work)
print([type(result) is Result for result in results], results[0].value, len(computed))
""")
    assert output_of(script, PYTHONHASHSEED="1") == "[True, True] 2 2"
    assert output_of(script, PYTHONHASHSEED="2") == "[True, True] 2 0"


def test_a_file_that_cannot_grow_for_a_while_warns_once_and_loses_nothing(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import resource, warnings
from tests.checkpoint.mapping import opened, run
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
with opened("file") as store, warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for n in range(6):
        resource.setrlimit(resource.RLIMIT_FSIZE, (25_000, limits[1]) if n < 5 else limits)
        store.add([store.key(n)], [bytes(10_000)])
print(len(caught), "cannot be written" in str(caught[0].message), run("file", range(6))[1])
""")
    assert output_of(script) == "1 True []"
