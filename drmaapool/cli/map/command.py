"""Running the command on one item, in a worker.

It spawns and reads by itself, since `subprocess` adds a tenth to the cost of a short command.
"""

from __future__ import annotations

import functools
import os
import re
import select
import shutil
import signal
from collections.abc import Sequence
from dataclasses import dataclass

SLOT = "\0"
"""Marks the item's place. No argument can hold this character."""

ITEM_VARIABLE = "drmaapool_item"

# Python ignores these, and a child would inherit that.
_IGNORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)
_QUOTED_BYTES = 1000


class CommandFailed(Exception):
    """The command ended with a status other than 0. A negative one is a signal's number."""

    def __init__(self, status: int, stdout: bytes, stderr: bytes) -> None:
        super().__init__(status, stdout, stderr)
        self.status, self.stdout, self.stderr = status, stdout, stderr

    @property
    def ending(self) -> str:
        if self.status > 0:
            return f"exit status {self.status}"
        names = {-known.value: known.name for known in signal.Signals}
        return f"killed by {names.get(self.status, f'signal {-self.status}')}"

    def __str__(self) -> str:
        said = self.stdout[-_QUOTED_BYTES:] + self.stderr[-_QUOTED_BYTES:]
        return f"{self.ending}\n{said.decode(errors='replace')}".strip()


class CommandKilled(CommandFailed, MemoryError):
    """It got SIGKILL, which is what a memory limit sends, so ``max_memory`` applies."""

    def __new__(cls, *args: object) -> CommandKilled:
        # dask's tblib unpickles with `__new__`, and MemoryError's refuses this class.
        return Exception.__new__(cls, *args)


@dataclass(frozen=True)
class Command:
    """A function from an item to the command's standard output and standard error.

    Attributes:
        text: The command as it was typed.
        arguments: The program and its arguments, with slots; empty if it takes a shell.
        script: The same for bash.
        in_variable: Whether the item must be in `ITEM_VARIABLE`.
        computes: Whether a shell does arithmetic on the item, and so would evaluate it.
    """

    text: str
    arguments: tuple[str, ...]
    script: str
    in_variable: bool
    computes: bool

    @property
    def __name__(self) -> str:
        return os.path.basename(self.text.split()[0])

    def __call__(self, item: str) -> tuple[bytes, bytes]:
        if self.computes and not re.fullmatch(r"[-+]?[0-9]+", item):
            raise ValueError("the command does arithmetic on the item, which is no whole number")
        status, stdout, stderr = self._run(item)
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            raise CommandKilled(status, stdout, stderr)
        if status:
            raise CommandFailed(status, stdout, stderr)
        return stdout, stderr

    def _run(self, item: str) -> tuple[int, bytes, bytes]:
        if self.arguments:
            arguments = [word.replace(SLOT, item) for word in self.arguments]
            try:
                return _capture(arguments, item if self.in_variable else None)
            except _CannotSpawn:
                pass  # bash has builtins, runs a script without "#!", and explains the rest.
        return _capture(["bash", "-c", self.script], item)


class _CannotSpawn(OSError):
    pass


@functools.cache
def _environment() -> dict[bytes, bytes]:
    return dict(os.environb)


@functools.lru_cache(maxsize=64)
def _program(name: str) -> str:
    return shutil.which(name) or (name if os.sep in name else "")


def _capture(arguments: Sequence[str], item: str | None) -> tuple[int, bytes, bytes]:
    environment = _environment()
    if item is not None:
        environment = {**environment, ITEM_VARIABLE.encode(): os.fsencode(item)}
    # Pipes and not files, which `echo > /dev/stderr` would truncate.
    (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
    try:
        try:
            pid = os.posix_spawn(
                _program(arguments[0]),
                list(arguments),
                environment,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, their_stdout, 1),
                    (os.POSIX_SPAWN_DUP2, their_stderr, 2),
                ],
                setsigdef=_IGNORED_SIGNALS,
            )
        except OSError as error:
            raise _CannotSpawn(error.errno, error.strerror, arguments[0]) from None
        finally:
            os.close(their_stdout)
            os.close(their_stderr)
        output = _read_to_the_end(stdout, stderr)
    finally:
        os.close(stdout)
        os.close(stderr)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), *output


def _read_to_the_end(stdout: int, stderr: int) -> tuple[bytes, bytes]:
    chunks: dict[int, list[bytes]] = {stdout: [], stderr: []}
    poller = select.poll()
    poller.register(stdout, select.POLLIN)
    poller.register(stderr, select.POLLIN)
    still_open = 2
    while still_open:
        for descriptor, events in poller.poll():
            if events & select.POLLIN and (chunk := os.read(descriptor, 65536)):
                chunks[descriptor].append(chunk)
            else:
                poller.unregister(descriptor)
                still_open -= 1
    return b"".join(chunks[stdout]), b"".join(chunks[stderr])
