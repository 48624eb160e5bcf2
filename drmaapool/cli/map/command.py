"""Running the command on one item, in a worker.

It spawns and reads by itself, since `subprocess` adds a tenth to the cost of a short command.
"""

from __future__ import annotations

import functools
import os
import re
import select
import shlex
import shutil
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from drmaapool.cli.map.placeholders import SLOT, fill, slots_in, variable_of
from drmaapool.system.processes import signal_name

# Python ignores these, and a child would inherit that.
_IGNORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)
_QUOTED_BYTES = 1000
_PLAIN_WORD = re.compile(r"[\w@%+:./-]+")
# Here even a plain word would join the shell's syntax: a variable, an escape, braces, `2>`.
_JOINS_SYNTAX = re.compile(rf"([$~]\w*|\\|\{{\S*){SLOT}|{SLOT}\d+[<>=]")
_NO_NUMBER = "the command does arithmetic on the item, which is no whole number"


class CommandFailed(Exception):
    """The command ended with a status other than 0. A negative one is a signal's number."""

    def __init__(self, status: int, stdout: bytes, stderr: bytes) -> None:
        super().__init__(status, stdout, stderr)
        self.status, self.stdout, self.stderr = status, stdout, stderr
        # It is pickled with this, since the driver's system may number signals differently.
        self._signal = signal_name(-status)

    @property
    def ending(self) -> str:
        if self.status > 0:
            return f"exit status {self.status}"
        return f"killed by {vars(self).get('_signal') or signal_name(-self.status)}"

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
        marked: The same with slots.
        arguments: The program and its arguments, with slots; empty if it takes a shell.
        script: The same for bash.
        in_variable: Whether ``arguments`` too need the item in variables.
        computed: The slots on which a shell does arithmetic, and which it so would evaluate.
    """

    text: str
    marked: str
    arguments: tuple[str, ...]
    script: str
    in_variable: bool
    computed: frozenset[str]

    @property
    def __name__(self) -> str:
        return os.path.basename(self.text.split()[0])

    def __call__(self, item: str) -> tuple[bytes, bytes]:
        if not self._can_compute(item):
            raise ValueError(_NO_NUMBER)
        status, stdout, stderr = self._run(item)
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            raise CommandKilled(status, stdout, stderr)
        if status:
            raise CommandFailed(status, stdout, stderr)
        return stdout, stderr

    def shown(self, item: str) -> str:
        """Shell code that does what a call would."""
        if not self._can_compute(item):
            return f"# {item!r} fails: {_NO_NUMBER}"
        variables = self._variables(item)
        is_plain = all(map(_PLAIN_WORD.fullmatch, variables.values()))
        if is_plain and not _JOINS_SYNTAX.search(self.marked):
            return fill(self.marked, item)
        words = [fill(word, item) for word in self.arguments] or ["bash", "-c", self.script]
        if self.arguments and not self.in_variable:
            variables = {}
        settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        return " ".join([*settings, shlex.join(words)])

    def _can_compute(self, item: str) -> bool:
        return all(re.fullmatch(r"[-+]?[0-9]+", fill(slot, item)) for slot in self.computed)

    def _variables(self, item: str) -> dict[str, str]:
        return {variable_of(slot): fill(slot, item) for slot in sorted(slots_in(self.marked))}

    def _run(self, item: str) -> tuple[int, bytes, bytes]:
        if self.arguments:
            arguments = [fill(word, item) for word in self.arguments]
            try:
                return _capture(arguments, self._variables(item) if self.in_variable else {})
            except _CannotSpawn:
                pass  # bash has builtins, runs scripts without "#!", and reports other errors.
        return _capture(["bash", "-c", self.script], self._variables(item))


class _CannotSpawn(OSError):
    """The program could not be started directly, so the command is tried through bash."""


@functools.cache
def _environment() -> dict[bytes, bytes]:
    return dict(os.environb)


@functools.lru_cache(maxsize=64)
def _program(name: str) -> str:
    return shutil.which(name) or (name if os.sep in name else "")


def _capture(arguments: Sequence[str], variables: Mapping[str, str]) -> tuple[int, bytes, bytes]:
    environment = _environment()
    if variables:
        environment = environment | {
            name.encode(): os.fsencode(value) for name, value in variables.items()
        }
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
