"""Checkpoints with ``inputs`` and ``outputs``, and the warning for those without."""

import contextlib
import dataclasses
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import drmaapool
from drmaapool import Checkpoint, ConfigError
from drmaapool.checkpoint import files, open_store, records
from tests.checkpoint.mapping import first_release_copy, opened, recorded_warnings, run
from tests.formats import maps

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("error:The checkpoint")]

NAMES = ["a", "b", "c"]
TIMES = "st_mtime_ns", "st_ctime_ns"
LATER = time.time() + 10**6


def read(name):
    return Path(name).read_text()


def copy(name):
    Path(f"{name}.out").write_text(read(name))


def output_of(name):
    return f"{name}.out"


def warned(action, *arguments):
    """What the action returns, and the text of its only warning."""
    with recorded_warnings() as caught:
        result = action(*arguments)
    (warning,) = (each for each in caught if "The checkpoint" in str(each.message))
    return result, str(warning.message)


@pytest.fixture(autouse=True)
def _inputs(here, caplog):
    for name in NAMES:
        Path(name).write_text(name.upper())
    yield
    # A checkpoint logs a warning that is turned into an error.
    logged = [record.getMessage() for record in caplog.get_records("call")]
    assert [text for text in logged if "The checkpoint" in text] == []


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(files, "SMALL", 0)
    return request.param


@pytest.fixture
def stored(path):
    return Checkpoint(path, inputs=str)


@pytest.fixture
def both(path):
    return Checkpoint(path, inputs=str, outputs=output_of)


def edit_and_keep_the_time(name):
    before = os.stat(name)
    Path(name).write_text("X")
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_by_an_older_file(name):
    Path("older").write_text("X")
    os.utime("older", (1000, 1000))
    os.replace("older", name)


def link_elsewhere(name):
    Path("target").write_text("X")
    os.unlink(name)
    os.symlink("target", name)


@pytest.mark.compat
@pytest.mark.parametrize("edit", [edit_and_keep_the_time, replace_by_an_older_file, link_elsewhere])
def test_only_the_item_whose_input_changed_runs_again(stored, size, edit):
    run(stored, NAMES, read)
    edit("b")
    assert list(stored.results()) == [("a", "A"), ("c", "C")]
    assert run(stored, NAMES, read) == (["A", "X", "C"], ["b"])
    assert run(stored, NAMES, read) == (["A", "X", "C"], [])
    assert list(stored.results(NAMES)) == [("a", "A"), ("b", "X"), ("c", "C")]


def test_an_edit_in_the_same_second_is_seen_where_times_are_whole_seconds(stored, monkeypatch):
    def in_whole_seconds(path):
        status = os.stat(path)
        times = {name: getattr(status, name) // 10**9 * 10**9 for name in TIMES}
        return SimpleNamespace(st_mode=status.st_mode, st_ino=1, st_size=status.st_size, **times)

    monkeypatch.setattr(files, "_fresh_status", in_whole_seconds)
    run(stored, ["a"], read)
    Path("a").write_text("X")
    assert list(stored.results()) == []


def test_a_small_file_with_the_same_content_has_not_changed(stored, size):
    run(stored, NAMES, read)
    Path("a").write_text("A")
    os.chmod("b", 0o600)
    assert run(stored, NAMES, read)[1] == ([] if size == "small" else ["a", "b"])


def test_a_shared_input_or_another_list_of_inputs_counts(path):
    shared = ["c"]
    checkpoint = Checkpoint(path, inputs=lambda name: {Path(name), *shared})
    run(checkpoint, ["a", "b"], read)
    Path("c").write_text("new")
    assert run(checkpoint, ["a", "b"], read)[1] == ["a", "b"]
    shared[:] = ["a", "c"]
    assert run(checkpoint, ["a", "b"], read)[1] == ["b"]


@pytest.mark.parametrize("afterwards", ["X", "A"], ids=["edited", "edited and put back"])
def test_an_input_that_changes_while_its_item_runs(stored, afterwards):
    with opened(stored, read) as store:
        key = store.key("a")
        Path("a").write_text("torn")
        result = read("a")
        Path("a").write_text(afterwards)
        assert "saw the input a change" in warned(store.add, [key], [result])[1]
    assert run(stored, ["a"], read) == ([afterwards], ["a"])


@pytest.mark.parametrize("make", [str, os.mkfifo], ids=["missing", "pipe"])
def test_an_input_that_the_driver_cannot_see_is_never_taken_as_unchanged(stored, make):
    make("far")
    for _ in range(2):
        outcome, text = warned(run, stored, ["far", "a"], len)
        assert "far" in outcome[1]
        assert f"no file or folder {Path('far').absolute()}, an input" in text
    assert list(stored.results()) == [("a", 1)]


def test_a_run_in_the_wrong_folder_loses_nothing(both, here, monkeypatch):
    run(both, NAMES, copy)
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    with opened(both, copy) as store:
        for key in map(store.key, NAMES):
            assert key not in store
            store.add_failure(key, FileNotFoundError())
    monkeypatch.chdir(here)
    assert run(both, NAMES, copy)[1] == []
    assert (len(list(both.results())), list(both.failures())) == (3, [])


@pytest.mark.parametrize(
    "change",
    [
        lambda: edit_and_keep_the_time("d/deep/a"),
        lambda: Path("d/deep/new").touch(),
        lambda: os.unlink("d/deep/a"),
        lambda: os.rename("d/deep/a", "d/deep/z"),
        lambda: Path("b").write_text("behind a link"),
    ],
)
def test_a_folder_stands_for_all_the_files_below_it(stored, size, change):
    os.makedirs("d/deep")
    os.rename("a", "d/deep/a")
    for name, target in {"link": "../b", "loop": ".", "broken": "nothing"}.items():
        os.symlink(target, f"d/{name}")
    run(stored, ["d"], len)
    assert run(stored, ["d"], len)[1] == []
    change()
    assert run(stored, ["d"], len)[1] == ["d"]


def test_an_item_runs_again_when_an_output_is_gone_and_not_when_it_is_edited(path):
    checkpoint = Checkpoint(path, outputs=output_of)
    run(checkpoint, NAMES, copy)
    os.unlink("a.out")
    Path("b.out").write_text("corrected")
    assert [name for name, _ in checkpoint.results()] == ["b", "c"]
    assert run(checkpoint, NAMES, copy)[1] == ["a"]
    assert run(checkpoint, NAMES, copy)[1] == []


def test_an_output_folder_that_lost_a_file_is_gone(path):
    def unpack(name):
        os.makedirs(output_of(name), exist_ok=True)
        for part in "12":
            Path(output_of(name), part).touch()

    checkpoint = Checkpoint(path, outputs=output_of)
    run(checkpoint, NAMES, unpack)
    os.unlink("b.out/1")
    Path("c.out/notes").touch()
    assert run(checkpoint, NAMES, unpack)[1] == ["b"]


def test_an_output_that_a_killed_run_left_half_written_does_not_count(both):
    run(both, NAMES, copy)
    os.unlink("a.out")
    with opened(both, copy) as store:
        store.key("a")
        Path("a.out").touch()
    assert run(both, NAMES, copy)[1] == ["a"]
    assert read("a.out") == "A"


@pytest.mark.parametrize("deleted", [False, True])
def test_outputs_that_another_item_has_overwritten_do_not_count(path, deleted):
    def repeat(item):
        Path(output_of(item[0])).write_text(item[0] * item[1])

    checkpoint = Checkpoint(path, outputs=lambda item: output_of(item[0]))
    run(checkpoint, [("a", 1), ("b", 1)], repeat)
    if deleted:
        os.unlink("a.out")
    for times in 2, 1, 2:
        items = [("a", times), ("b", 1)]
        assert [item for item, _ in checkpoint.results(items)] == [("b", 1)]
        assert run(checkpoint, items, repeat)[1] == [("a", times)]
        assert read("a.out") == "a" * times
    assert run(checkpoint, items, repeat)[1] == []


def test_a_new_item_does_not_spoil_an_output_that_all_items_share(path):
    def append(name):
        with open("log", "a") as log:
            log.write(name)

    checkpoint = Checkpoint(path, outputs=lambda name: "log")
    run(checkpoint, ["b", "c"], append)
    assert run(checkpoint, NAMES, append)[1] == ["a"]
    assert run(checkpoint, NAMES, append)[1] == []


def test_an_output_that_was_never_written_is_named(both):
    assert "a.out, an output" in warned(run, both, NAMES, read)[1]


def test_a_result_is_never_used_with_the_stamp_of_a_later_one(stored, path):
    run(stored, ["a"], read)
    Path("a").write_text("X")
    run(stored, ["a"], read)
    reader = records.RecordReader(str(path), os.O_RDONLY)
    *_, stamps, _ = reader.records()
    reader.close()
    os.truncate(path, stamps.end)
    assert warned(run, stored, ["a"], read)[0] == (["X"], ["a"])


def test_a_file_that_is_cut_short_during_a_map_gets_its_stamps_again(stored, path):
    run(stored, ["a"], read)
    with recorded_warnings(), opened(stored, read) as store:
        store.retain()
        store.load(store.key("a"))
        store.add([store.key("b")], ["B"])
        os.truncate(path, 0)
    assert run(stored, ["a", "b"], read) == (["A", "B"], [])


def test_results_with_no_record_of_their_inputs_run_again_once(stored, path):
    run(path, NAMES, read)
    replace_by_an_older_file("b")
    outcome, text = warned(run, dataclasses.replace(stored, reuse_changed=True), NAMES, read)
    assert outcome == (["A", "X", "C"], NAMES)
    assert "no record of their inputs" in text
    assert run(stored, NAMES, read)[1] == []


def test_the_user_can_vouch_for_them_even_after_an_interrupted_run(both, path, monkeypatch):
    run(path, NAMES, copy)
    with recorded_warnings(), opened(both, copy) as store:
        assert not any(store.key(name) in store for name in NAMES)
    os.utime("b", (LATER, LATER))
    with monkeypatch.context() as patch:
        patch.setenv("DRMAAPOOL_REUSE_CHANGED", "1")
        assert warned(run, both, NAMES, copy)[0][1] == ["b"]
    assert run(both, NAMES, copy)[1] == []
    Path("c").write_text("X")
    monkeypatch.setenv("DRMAAPOOL_REUSE_CHANGED", "1")
    assert run(both, NAMES, copy)[1] == ["c"]


def test_a_file_of_the_first_release(path):
    def stored_items(**keywords):
        checkpoint = Checkpoint(path, **keywords)
        return [item for item, _ in checkpoint.results([(1, 2), (3, 4)])]

    first_release_copy("starmap", path)
    assert stored_items(inputs=lambda pair: None, outputs=lambda pair: "a") == [(1, 2), (3, 4)]
    assert stored_items(outputs=lambda pair: "a" if pair[0] == 1 else "gone") == [(1, 2)]
    assert warned(lambda: stored_items(inputs=lambda pair: "a"))[0] == []
    found, text = warned(lambda: list(Checkpoint(path, outputs=str).results()))
    assert (found, "Give the items too" in text) == ([], True)


def test_a_checkpoint_that_the_first_release_returned_has_no_files(path):
    first_release_copy("values", path)
    (inner,) = (value for _, value in Checkpoint(path).results() if isinstance(value, Checkpoint))
    assert inner in maps.VALUES
    assert (inner.inputs, inner.outputs) == (None, None)


@dataclasses.dataclass
class Sample:
    path: Path


@pytest.mark.parametrize("item_of", [str, Path, Sample, lambda name: (1, {"file": name})])
def test_without_inputs_a_newer_file_gives_one_warning(path, item_of):
    items = list(map(item_of, NAMES))
    run(path, items, repr)
    assert run(path, items, repr)[1] == []
    for name in "bc":
        os.utime(name, (LATER, LATER))
    outcome, text = warned(run, path, items, repr)
    assert (outcome[1], "older than b, which its item names" in text) == ([], True)
    assert "older than b" in warned(lambda: list(Checkpoint(path).results()))[1]
    assert run(Checkpoint(path, inputs=lambda item: []), items, repr)[1] == []


def test_the_warning_goes_by_each_results_own_time(path):
    run(path, ["a"], read)
    between = time.time_ns()
    os.utime("a", ns=(between, between))
    run(path, ["b"], read)
    os.utime(shutil.copy(path, "copied"), (LATER, LATER))
    assert "older than a" in warned(run, "copied", ["b", "a"], read)[1]


def test_what_an_item_wrote_itself_and_odd_names_give_no_warning(path):
    items = [("a", "a.out"), ("\0", "x" * 5000, ".", "")]
    with opened(path, len) as store:
        keys = list(map(store.key, items))
        copy("a")
        store.add(keys, [2, 4])
    os.utime(".", (LATER, LATER))
    assert run(path, items, len)[1] == []


@pytest.mark.parametrize("paths", [3, [None], "", [["a"]]])
def test_what_is_no_path_is_refused(path, paths):
    with pytest.raises(ConfigError, match="function from an item to its paths"):
        Checkpoint(path, outputs=paths)
    with pytest.raises(ConfigError, match=r"`inputs` gave .* for the item 'a'"):
        run(Checkpoint(path, inputs=lambda item: paths), NAMES, read)


def test_workers_elsewhere_are_refused_and_those_in_an_unknown_folder_need_whole_paths(
    stored, path
):
    with pytest.raises(ConfigError, match="another site"):
        open_store(stored, read, star=False, shares_files=False)
    assert not path.exists()
    with contextlib.closing(open_store(stored, read, star=False, workdir=None)) as store:
        store.key(os.path.abspath("a"))
        assert "Give absolute paths" in warned(store.key, "a")[1]


def test_chained_stages_follow_an_edit_in_the_workers_folder(here, monkeypatch):
    def rerun():
        first = Checkpoint(here / "first", inputs=str, outputs=output_of)
        copies = pool.imap(stage, NAMES, checkpoint=first)
        return "".join(pool.imap(read, copies, checkpoint=Checkpoint(here / "second", inputs=str)))

    def stage(name):
        copy(name)
        return output_of(name)

    os.mkdir("elsewhere")
    with drmaapool.Pool(1, backend="local") as pool:
        monkeypatch.chdir("elsewhere")
        for name in NAMES:
            Path(name).touch()
        assert rerun() == "ABC"
        (here / "b").write_text("X")
        assert rerun() == "AXC"
    assert pool.report().done == 6 + 2
