"""Results as bytes that a later run can read."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple
from zlib import crc32

from drmaapool.needs import has_its_name

PROTOCOL = 5
# Bytecode from another Python version can crash the interpreter, so what holds any is marked.
_HOLDS_CODE = b"C"
_THIS_PYTHON = _HOLDS_CODE + bytes(sys.version_info[:2])
# Modules that the first release's pickles may name, and where their contents are now.
_MOVED_MODULES = {
    "drmaapool.pool.checkpoint.store": "drmaapool.checkpoint.store",
    "drmaapool.worker.launch": "drmaapool.ranks.launch",
}


class Pickles(NamedTuple):
    """Several results, pickled. Joined, ``pieces`` are the pickles in the order of ``keys``."""

    keys: list[bytes]
    sizes: list[int]
    checksums: list[int]
    pieces: list[Any]

    @classmethod
    def of(cls, keys: list[bytes], values: list[bytes]) -> Pickles:
        """From values that are in one piece each."""
        return cls(keys, list(map(len, values)), list(map(crc32, values)), values)


def dump_all(
    results: Iterable[tuple[bytes, object]], on_error: Callable[[Exception], None]
) -> Pickles:
    """Pickle each result that can be pickled, without copying large arrays or ``bytes``.

    Classes and functions are stored by name, so that they load as the later run's own.
    """
    # pickle hands a large value's own memory to its file, so this file only keeps references.
    written: list[Any] = []
    file = SimpleNamespace(write=written.append)
    pickler = pickle.Pickler(file, PROTOCOL)
    keys, small, in_pieces = [], [], []
    for key, value in results:
        try:
            pickler.dump(value)
            if len(written) == 1:
                keys.append(key)
                small.append(written.pop())
                pickler.clear_memo()
                continue
            in_pieces.append((key, written.copy()))
        except Exception:
            try:
                in_pieces.append((key, _dump_with_code(value)))
            except Exception as error:
                on_error(error)
        written.clear()
        pickler = pickle.Pickler(file, PROTOCOL)  # A large memo is slow to clear every time.
    pickles = Pickles.of(keys, small)
    for key, pieces in in_pieces:
        views = [pickle.PickleBuffer(piece).raw() for piece in pieces]
        pickles.keys.append(key)
        pickles.sizes.append(sum(map(len, views)))
        pickles.checksums.append(functools.reduce(lambda crc, view: crc32(view, crc), views, 0))
        pickles.pieces.extend(views)
    return pickles


def loads(data: bytes) -> Any:
    """Read one pickle that `dump_all` wrote."""
    if data.startswith(_HOLDS_CODE) and not data.startswith(_THIS_PYTHON):
        raise pickle.UnpicklingError("it holds code compiled by another version of Python")
    if data.startswith(_THIS_PYTHON):
        return _Unpickler(io.BytesIO(data.removeprefix(_THIS_PYTHON))).load()
    try:
        return pickle.loads(data)
    except ModuleNotFoundError:
        return _Unpickler(io.BytesIO(data)).load()


class _Unpickler(pickle.Unpickler):
    """Finds modules that have moved, and leaves this process's own classes as they are."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(_MOVED_MODULES.get(module, module), name)
        if name == "_class_setstate" and module.startswith("cloudpickle."):
            from drmaapool.protocol.packing import fill_class

            return lambda cls, state: fill_class(cls, (found, state, False))
        return found


def _dump_with_code(value: object) -> list[Any]:
    import cloudpickle

    class ByNamePickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            # cloudpickle would copy the script's classes too.
            if isinstance(obj, type | FunctionType) and has_its_name(obj):
                return NotImplemented
            return super().reducer_override(obj)

    written = [_THIS_PYTHON]
    ByNamePickler(SimpleNamespace(write=written.append), PROTOCOL).dump(value)
    return written
