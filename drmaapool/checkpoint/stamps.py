"""Whether a stored result still fits the files that its item reads and writes."""

from __future__ import annotations

import os
import reprlib
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from drmaapool.checkpoint.content import DIGEST_SIZE, digest
from drmaapool.checkpoint.files import FileState, FileStates
from drmaapool.checkpoint.notices import Notices
from drmaapool.errors import ConfigError

REUSE_VARIABLE = "DRMAAPOOL_REUSE_CHANGED"

_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
PathsOf = Callable[[Any], _Path | Iterable[_Path] | None]
"""A function from an item to its paths."""

_STAMP = struct.Struct(f"<I?{DIGEST_SIZE}s{DIGEST_SIZE}s{DIGEST_SIZE}sQ{DIGEST_SIZE}s")
# In place of a digest: no inputs were named, or the state of the files is not known.
_UNRECORDED, _UNKNOWN = bytes(DIGEST_SIZE), b"\xff" * DIGEST_SIZE

_States = Sequence[FileState | None]


class Stamp(NamedTuple):
    """The state of the files with which a result was made.

    Attributes:
        checksum: That of the result, so that the stamp is never taken for another's.
        restarted: Whether the item, or another with the same outputs, was started later, and so
            may have spoilt them.
        status: A digest of the inputs' paths and statuses, from before the item ran.
        content: The same, with the content of small inputs in place of their status.
        outputs: A digest of the outputs' paths and statuses, from after the item ran.
        members: How many files there were in the outputs that are folders.
        output_paths: A digest of the outputs' paths alone.
    """

    checksum: int = 0
    restarted: bool = False
    status: bytes = _UNRECORDED
    content: bytes = _UNRECORDED
    outputs: bytes = _UNKNOWN
    members: int = 0
    output_paths: bytes = _UNRECORDED

    def encode(self) -> bytes:
        return _STAMP.pack(*self)

    @classmethod
    def decode(cls, data: bytes | None, checksum: int) -> Stamp:
        """The stamp of the result with this checksum, which is blank unless ``data`` holds it."""
        stamp = cls(*_STAMP.unpack_from(data + _UNRECORDED)) if data else cls()
        return stamp if stamp.checksum == checksum else cls(checksum)


class ItemFiles(NamedTuple):
    """An item's paths, and the digests of its inputs as in a `Stamp`."""

    inputs: list[str]
    outputs: list[str]
    status: bytes
    content: bytes

    @property
    def output_paths(self) -> bytes:
        """As in a `Stamp`."""
        return digest(b"\0".join(map(os.fsencode, self.outputs))) if self.outputs else _UNRECORDED


def sole_writers(stamps: Iterable[tuple[bytes, Stamp]]) -> dict[bytes, bytes]:
    """By ``output_paths``, the key of the result that those files belong to.

    Outputs that several results share, such as a common folder, belong to none.
    """
    writers: dict[bytes, bytes] = {}
    shared = {_UNRECORDED}
    for key, stamp in stamps:
        if not stamp.restarted and writers.setdefault(stamp.output_paths, key) != key:
            shared.add(stamp.output_paths)
    return {paths: key for paths, key in writers.items() if paths not in shared}


class Check(NamedTuple):
    """What an item's files say of its stored result.

    Attributes:
        fits: Whether the result may be used.
        stamp: What the result's stamp should be from now on.
    """

    files: ItemFiles
    fits: bool
    stamp: Stamp


class FileChecker:
    """Compares items' files with stamps, and makes stamps.

    Args:
        workdir: The workers' working directory; ``None`` if it is not known.
        trusts_unrecorded: Whether a result with no record of its inputs may be used.
    """

    def __init__(
        self,
        inputs: PathsOf | None,
        outputs: PathsOf | None,
        notices: Notices,
        workdir: str | None,
        *,
        trusts_unrecorded: bool,
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._notices = notices
        self._knows_workdir = workdir is not None
        self._trusts_unrecorded = trusts_unrecorded
        self._states = FileStates(os.path.abspath(workdir or os.curdir))

    def before_run(self, item: object) -> ItemFiles:
        """Look at the files of an item that has no stored result."""
        return self._look(item, Stamp())[0]

    def check(self, item: object, stamp: Stamp, stored_at: int) -> Check:
        """Look at the files of an item whose result was stored by that time, in nanoseconds."""
        files, inputs = self._look(item, stamp)
        outputs = list(map(self._states.state, files.outputs))
        written = _status(files.outputs, outputs)
        fits = (
            self._inputs_fit(files, inputs, stamp, stored_at)
            and written != _UNKNOWN
            and _members(outputs) >= stamp.members * bool(outputs)
            and not (stamp.restarted and outputs and written != stamp.outputs)
        )
        if outputs and not stamp.restarted and written != _UNKNOWN and not fits:
            stamp = stamp._replace(outputs=written)  # As they are before the item starts again.
        if fits and files.inputs:
            stamp = stamp._replace(status=files.status, content=files.content)
        return Check(files, fits, stamp._replace(restarted=not fits))

    def after_run(self, files: ItemFiles) -> Stamp:
        """The stamp for a result that has just arrived, without its checksum."""
        status, content = files.status, files.content
        inputs = list(map(self._states.state, files.inputs))
        outputs = list(map(self._states.state, files.outputs))
        if None in inputs or None in outputs:
            kind, paths, states = "input", files.inputs, inputs
            if None not in inputs:
                kind, paths, states = "output", files.outputs, outputs
            self._notices.warn(
                kind,
                f"finds no file or folder {self._states.absolute(paths[states.index(None)])}, an "
                f"{kind} of an item that has succeeded. Such items run again in every run. Name "
                "only files that exist then, and that the driver can see.",
            )
        if files.inputs and _status(files.inputs, inputs) != status:
            status = content = _UNKNOWN
            if None not in inputs:
                latest = max(zip(filter(None, inputs), files.inputs, strict=True), key=_changed)[1]
                self._notices.warn(
                    "changing",
                    f"saw the input {latest} change while its item waited or ran, so the result "
                    "may be of either version. Such items run again in the next run.",
                )
        written = _status(files.outputs, outputs)
        return Stamp(0, False, status, content, written, _members(outputs), files.output_paths)

    def _look(self, item: object, stamp: Stamp) -> tuple[ItemFiles, _States]:
        inputs, outputs = (
            _paths(self._inputs, item, "inputs"),
            _paths(self._outputs, item, "outputs"),
        )
        if not self._knows_workdir and not all(map(os.path.isabs, inputs + outputs)):
            self._notices.warn(
                "relative",
                "looks for relative paths in the driver's working directory, but the cluster's "
                "workers have their own. Give absolute paths that lead to the same files on both.",
            )
        states = list(map(self._states.state, inputs))
        status = content = _status(inputs, states) if inputs else _UNRECORDED
        if status == stamp.status:
            content = stamp.content
        elif inputs and status != _UNKNOWN:
            content = _combined(inputs, map(self._states.content, filter(None, states)))
        return ItemFiles(inputs, outputs, status, content), states

    def _inputs_fit(self, files: ItemFiles, states: _States, stamp: Stamp, stored_at: int) -> bool:
        if not files.inputs:
            return self._inputs is None or stamp.status == _UNRECORDED
        if files.status == _UNKNOWN:
            return False
        if stamp.status != _UNRECORDED:
            return files.content == stamp.content
        # Times alone cannot clear such a result: its input may have been replaced by an older file.
        text = "has results that were stored with no record of their inputs. "
        if not self._trusts_unrecorded:
            self._notices.warn(
                "unrecorded",
                f"{text}They count as out of date. If you know that those files have not changed "
                f"since, run the map once with {REUSE_VARIABLE}=1 in the environment.",
            )
            return False
        self._notices.warn(
            "unrecorded", f"{text}{REUSE_VARIABLE} is set, so they are used unless a file is newer."
        )
        return all(state.modified <= stored_at for state in filter(None, states))


def _paths(function: PathsOf | None, item: object, name: str) -> list[str]:
    given: Any = function(item) if function else None
    if given is None:
        return []
    one = isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable)
    paths = [given] if one else list(given.values() if isinstance(given, dict) else given)
    if not all(isinstance(path, str | bytes | os.PathLike) and os.fspath(path) for path in paths):
        raise ConfigError(
            f"The checkpoint's `{name}` gave {reprlib.repr(given if one else paths)} for the item "
            f"{reprlib.repr(item)}. It must return a path, or a list of paths."
        )
    return sorted(set(map(os.fsdecode, paths)))


def _status(paths: Sequence[str], states: _States) -> bytes:
    if None in states:
        return _UNKNOWN
    return _combined(paths, (state.status for state in filter(None, states)))


def _combined(paths: Sequence[str], digests: Iterable[bytes]) -> bytes:
    pairs = zip(paths, digests, strict=True)
    return digest(b"".join(os.fsencode(path) + b"\0" + each for path, each in pairs))


def _members(states: _States) -> int:
    return sum(state.members for state in filter(None, states))


def _changed(pair: tuple[FileState, str]) -> int:
    return pair[0].changed
