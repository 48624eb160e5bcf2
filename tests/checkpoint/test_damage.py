"""A checkpoint that was damaged between two runs."""

import contextlib
import functools
import os
import tracemalloc

import pytest

from drmaapool.checkpoint import Checkpoint, UnknownItem
from drmaapool.checkpoint.records import HEADER_SIZE, RecordReader
from drmaapool.checkpoint.scan import entries_of
from drmaapool.errors import ConfigError
from tests.checkpoint.mapping import first_release_copy, opened, recorded_warnings, run
from tests.formats import maps

ITEMS = [1, 2, 2]


@pytest.fixture(autouse=True)
def _quick(here, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda fd: None)  # There are thousands of files.


def records(path):
    with contextlib.closing(RecordReader(path, os.O_RDONLY)) as reader:
        return list(reader.records())


def value_bytes(path, kind):
    """The offsets that belong to the values in records of this kind."""
    found = [entry for each in records(path) if each.kind == kind for entry in entries_of(each)]
    return {at for _, offset, size, _ in found for at in range(offset, offset + size)}


def flipped(data, at, bits):
    return data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :]


@pytest.fixture(params=["today", "first release"])
def function(request, path, monkeypatch):
    """The function of a small file at ``path``, which holds the results of `ITEMS`."""
    if request.param == "today":
        with opened(path, abs) as store:
            store.add([store.key(1), store.key(2)], [1, 2])
            store.add([store.key(2)], [2])
        return abs
    from drmaapool.checkpoint import store

    monkeypatch.setattr(store, "fingerprints", functools.cache(store.fingerprints))
    first_release_copy("decorated", path)
    return maps.decorated


def test_a_flipped_bit_in_any_byte_loses_at_most_the_result_that_it_is_in(path, function):
    whole, in_results, in_items = path.read_bytes(), *(value_bytes(path, k) for k in (b"R", b"I"))
    assert in_results
    for at in range(len(whole)):
        path.write_bytes(flipped(whole, at, 1 << at % 8))
        with recorded_warnings() as caught:
            results, computed = run(path, ITEMS, function)
            if at in in_items:
                stored = list(Checkpoint(path).results())
                assert [value for _, value in stored] == ITEMS
                assert sum(type(item) is UnknownItem for item, _ in stored) == 1
        assert (results, len(computed)) == (ITEMS, at in in_results), at
        assert ["damaged" in str(each.message) for each in caught] == [True], at


def test_every_bit_outside_the_values_is_repaired(path, function):
    whole, sound = path.read_bytes(), [each[:4] for each in records(path)]
    with path.open("r+b", buffering=0) as file:
        for at in set(range(len(whole))) - value_bytes(path, b"R") - value_bytes(path, b"I"):
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([whole[at] ^ 1 << bit]), at)
                assert [each[:4] for each in records(path)] == sound, (at, bit)
            os.pwrite(file.fileno(), whole[at : at + 1], at)


def test_a_file_cut_at_any_byte_loses_only_what_is_cut(path, function):
    whole, found = path.read_bytes(), records(path)
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        kept = sum(len([*entries_of(r)]) for r in found if r.kind == b"R" and r.end <= size)
        with recorded_warnings() as caught:
            results, computed = run(path, ITEMS, function)
            assert (results, len(computed)) == (ITEMS, len(ITEMS) - kept), size
            assert run(path, ITEMS, function) == (ITEMS, []), size
        assert len(caught) == (size not in (0, HEADER_SIZE, *(each.end for each in found))), size


def overwrite(path, record, text):
    with path.open("r+b") as file:
        file.seek(record.body_offset - len(text))
        file.write(text)


@pytest.mark.filterwarnings("ignore:The checkpoint.*is damaged")
def test_results_outlive_the_record_of_their_function_but_fit_no_other(path):
    run(path, [-1, -2], abs)
    overwrite(path, next(each for each in records(path) if each.kind == b"F"), bytes(20))
    with pytest.raises(ConfigError, match="record that would tell is damaged"):
        run(path, [-1], str)
    assert run(path, [-1, -2], abs) == ([1, 2], [])
    with pytest.raises(ConfigError, match="bound arguments"):
        run(path, [-1], str)


def test_a_record_beyond_repair_loses_only_its_batch(path):
    run(path, [1, 2, 3])
    overwrite(path, [each for each in records(path) if each.kind == b"R"][1], bytes(60))
    with pytest.warns(RuntimeWarning, match="is damaged"):
        assert run(path, [1, 2, 3]) == ([1, 4, 9], [2])


@pytest.mark.filterwarnings("ignore:The checkpoint.*is damaged")
@pytest.mark.parametrize("bits", [1, 0xFF])
def test_results_that_the_first_release_left_behind_do_not_pass_for_later_codes(path, bits):
    """It ignored the results after a damaged record of the function, and let other code go on."""
    run(path, [-1], str)
    run(Checkpoint(path, reuse_changed=True), [-2], abs)
    whole, found = path.read_bytes(), records(path)
    starts = [HEADER_SIZE, *(each.end for each in found)]
    old = [whole[at : r.end] for at, r in zip(starts, found, strict=False) if r.kind in b"FR"]
    path.write_bytes(whole[:HEADER_SIZE] + flipped(b"".join(old), 30, bits))
    assert run(path, [-1, -2], abs) == ([1, 2], [-1])


def test_a_flipped_size_in_a_large_file_takes_little_memory(path):
    with opened(path) as store:
        store.add([store.key(0)], [0])
        store.add([store.key(1)], [bytes(40 << 20)])
    starts = [HEADER_SIZE, *(each.end for each in records(path)[:-1])]
    sizes = [start + 9 + field + 3 for start in starts for field in (0, 8)]
    with path.open("r+b", buffering=0) as file:
        for at in sizes:
            sound = os.pread(file.fileno(), 1, at)
            os.pwrite(file.fileno(), flipped(sound, 0, 2), at)  # 32 MB more, or less.
            tracemalloc.start()
            try:
                with pytest.warns(RuntimeWarning, match="is damaged"), opened(path) as store:
                    assert [store.key(n) in store for n in range(2)] == [True, True]
                assert tracemalloc.get_traced_memory()[1] < 8 << 20
            finally:
                tracemalloc.stop()
            os.pwrite(file.fileno(), sound, at)


@pytest.mark.parametrize("version", [2, 4, 99])
def test_a_later_format_is_not_taken_for_damage(path, version):
    run(path, [1])
    path.write_bytes(flipped(path.read_bytes(), 25, 1 ^ version))
    with pytest.raises(ConfigError, match=f"has format {version}"):
        opened(path)
