"""Running the command, or a script, as a user would."""

import contextlib
import signal
import subprocess
import sys

COMMAND = [sys.executable, "-m", "drmaapool"]


def flags(route):
    return [f"--{name}={value}" for name, value in route.options.items() if value]


def drmaapool(*arguments, **options):
    options = {"text": True, "input": "", **options}
    return subprocess.run([*COMMAND, *arguments], capture_output=True, timeout=170, **options)


@contextlib.contextmanager
def running(*words, **options):
    """A process with piped output, which is killed at the end if need be."""
    with subprocess.Popen(
        words,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background would pass on that Ctrl-C is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
