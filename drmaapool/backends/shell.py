"""The one place that runs a batch system's command."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

from drmaapool.backends.values import Output

CANNOT_RUN = 126
NOT_FOUND = 127
TIMED_OUT = 124

_EXIT_POLL = 0.05
_DRAIN = 0.2


def run_command(
    argv: Sequence[str], environ: Mapping[str, str] | None = None, timeout: float = 60.0
) -> Output:
    """Run a command with no input, and return what it said. A failure is a status, not an error.

    A missing command gives status 127. One that outlasts ``timeout`` is killed with its process
    group and gives 124, with what it had said until then.
    """
    try:
        process = subprocess.Popen(
            argv,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except FileNotFoundError:
        return Output(NOT_FOUND, "", f"{argv[0]}: command not found")
    except (OSError, ValueError) as error:
        return Output(CANNOT_RUN, "", f"{argv[0]}: cannot be run: {error}")
    with process:
        try:
            stdout, stderr = _collect(process, time.monotonic() + timeout)
        finally:
            hung = process.poll() is None
            if hung:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
    if hung:
        return Output(TIMED_OUT, stdout, f"{stderr}\n{argv[0]}: no answer in {timeout:g} s".strip())
    return Output(process.returncode, stdout, stderr)


def _collect(process: subprocess.Popen[bytes], deadline: float) -> tuple[str, str]:
    """Read until the process ends, not until its pipes do: PBS's qsub leaves a child on them."""
    assert process.stdout and process.stderr
    stdout, stderr = bytearray(), bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ, stdout)
        selector.register(process.stderr, selectors.EVENT_READ, stderr)
        while selector.get_map():
            ended = process.poll() is not None
            ready = selector.select(0 if ended else _EXIT_POLL)
            for key, _ in ready:
                if chunk := os.read(key.fd, 1 << 20):
                    key.data.extend(chunk)
                else:
                    selector.unregister(key.fileobj)
            if ended:
                deadline = min(deadline, time.monotonic() + _DRAIN)
            if (ended and not ready) or time.monotonic() > deadline:
                break
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(0.0, deadline - time.monotonic()))
    return stdout.decode(errors="replace"), stderr.decode(errors="replace")
