import functools
import shutil
import sys
import threading
from pathlib import Path

import pytest

from drmaapool.errors import ConfigError
from drmaapool.pool.checkpoint import Checkpoint, pickling
from tests.checkpoint import version_1
from tests.checkpoint.mapping import opened, output_of, run, square


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


def cube(x):
    return x**3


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
        assert [store.load(key) for key in keys if key in store] == values
    assert run(path, range(3)) == (values, [])


def test_key_says_what_an_item_is_recognised_by(path):
    checkpoint = Checkpoint(path, key=lambda item: item[0])
    run(checkpoint, [("a", threading.Lock())], len)
    assert run(checkpoint, [("a", 1, 2)], len) == ([2], [])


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


def test_a_write_torn_at_any_byte_loses_only_itself(path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda fd: None)  # There are hundreds of files.
    run(path, [1], abs)
    first = path.stat().st_size
    run(path, [2], abs)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert run(path, [1, 2, 3], abs) == ([1, 2, 3], [1, 2, 3] if size < first else [2, 3])
        assert run(path, [1, 2, 3], abs) == ([1, 2, 3], [])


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
    data = pickling.dumps(lambda: 5)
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


def test_a_file_that_cannot_grow_warns_once_and_stays_valid(tmp_path):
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
    assert output_of(script) == "1 True [2, 3, 4]"
