"""One run of the system's ``ssh``, and the script or the Python that it starts at the site."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import logging
import pickle
import secrets
import shlex
import shutil
import socket
import subprocess
import threading
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from drmaapool.config.options import Options
from drmaapool.errors import ConfigError, SubmitError
from drmaapool.jobs.script import quote_program
from drmaapool.jobs.spec import PYTHON_VERSION
from drmaapool.sources.importer import SITE_VARIABLE
from drmaapool.ssh import bootstrap
from drmaapool.ssh.environments import ACTIVATE_IN_SHELL, python_in_shell
from drmaapool.system.files import read_tail, unnamed_file
from drmaapool.system.framing import read_frame, wait_readable
from drmaapool.system.terminal import can_prompt, without_controls
from drmaapool.units import format_duration

logger = logging.getLogger("drmaapool")

# None of these bears on authentication or on host keys.
_ARGUMENTS = (
    *("-T", "-x", "-o", "RemoteCommand=none"),
    *("-o", "ClearAllForwardings=yes", "-o", "ServerAliveInterval=15"),
)
# In a terminal, ssh stays in our process group to ask for a password. Ctrl-C is not for it.
_WITHOUT_INTERRUPTS = ("/bin/sh", "-c", 'trap "" INT HUP; exec "$@"', "sh")

# What `bash -l` reads, but with the connection's descriptors closed. A program that a login script
# leaves running would hold them, and ssh would never end.
_LOGIN_SCRIPTS = f"""{{
if [ -r /etc/profile ]; then . /etc/profile; fi
if [ -r ~/.bash_profile ]; then . ~/.bash_profile
elif [ -r ~/.bash_login ]; then . ~/.bash_login
elif [ -r ~/.profile ]; then . ~/.profile; fi
}} {bootstrap.INCOMING}<&- {bootstrap.OUTGOING}>&-
"""

_PATIENCE = 300.0
# A login that takes longer than this many seconds gets a warning.
_SLOW = 20.0
# ssh's own status. Any other comes from the site.
_SSH_FAILED = 255

# Where there is a terminal, logins take turns, since each may ask for a password on it.
_prompting = threading.Lock()
# Every so many seconds, a login that waits looks whether it is still wanted.
_LOOK_EVERY = 0.2


class _ThisThread(threading.local):
    unwanted = threading.Event()


_this_thread = _ThisThread()


def give_up_logins_on(event: threading.Event) -> None:
    """Have this thread's logins fail once ``event`` is set. Ctrl-C reaches only the main thread."""
    _this_thread.unwanted = event


class LoginError(SubmitError):
    """The connection could not be made, or broke.

    Attributes:
        denied: Whether the site turned the user's credentials down.
        logged_in: Whether the login worked, and what failed ran at the site.
        last_line: The last that ssh or the site printed.
    """

    denied = logged_in = False
    last_line = ""


class Login:
    """A connection to ``destination``, on which a login shell runs ``script``.

    The script reads from the driver on descriptor 7, and writes to it on 8. What it and the login
    scripts print is kept for `output`.

    Attributes:
        socket: The driver's end.
    """

    def __init__(self, destination: str, script: str, arguments: Sequence[str] = ()) -> None:
        if not (ssh := shutil.which("ssh")):
            raise ConfigError(f"ssh={destination!r} needs the program `ssh`, which is not on PATH.")
        self.destination = destination
        self._starting = False
        self._output = unnamed_file()
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)
        with theirs:
            theirs.setblocking(True)
            # The user's shell may be of any kind, so it is given one word, and no text to parse.
            self._process = subprocess.Popen(
                [*_WITHOUT_INTERRUPTS, ssh, *_ARGUMENTS, *arguments, "--", destination, "sh"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._output,
                # Jupyter kills a kernel's whole group, and ssh must live to tell the site.
                start_new_session=not can_prompt(),
            )
        streams = f"{bootstrap.INCOMING}<&0 {bootstrap.OUTGOING}>&1 < /dev/null >&2"
        script = shlex.quote(_LOGIN_SCRIPTS + script)
        self.send(f"exec bash --noprofile -l -c {script} {streams}\n".encode())

    def send(self, data: bytes) -> None:
        try:
            self.socket.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))
        except OSError:
            raise self.failure() from None

    def read_after(self, mark: str, patience: float = _PATIENCE) -> bytes:
        """Wait for a line that has ``mark``, and return the rest of it. Banners are skipped.

        The shell prints the mark once the login has worked, and Python prints the rest.
        """
        seen, began, warned = b"", time.monotonic(), False
        while b"\n" not in (rest := seen.partition(mark.encode())[2]):
            waited, self._starting = time.monotonic() - began, mark.encode() in seen
            if _this_thread.unwanted.is_set():
                raise self.failure("is no longer needed")
            if waited > patience:
                step = "start Python" if self._starting else "log in"
                raise self.failure(f"did not {step} within {format_duration(patience)}")
            if waited > _SLOW and not warned:
                warned = True
                why = "It may be asking for a password in a terminal"
                why = "It has logged in, and Python has yet to start" if self._starting else why
                logger.warning("Waiting for `ssh %s`. %s.%s", self.destination, why, self._quote())
            if wait_readable(self.socket.fileno(), _LOOK_EVERY):
                seen = seen[-4096:] + self._receive()
        self._starting = False
        return rest

    def call(self, function: str, *arguments: object, patience: float | None = _PATIENCE) -> Any:
        """Call drmaapool's ``"module:function"`` at the site. For a login from `log_in`."""
        self.send(pickle.dumps((function, arguments)))
        return self.receive(patience)

    def receive(self, patience: float | None) -> Any:
        """The next answer. A function may send some ahead of its value."""
        if not wait_readable(self.socket.fileno(), patience):
            raise self.failure(f"gave no answer for {format_duration(patience or 0)}")
        try:
            value, error = pickle.loads(read_frame(self.socket))
        except (EOFError, OSError):
            raise self.failure() from None
        if error is not None:
            raise error
        return value

    def output(self, size: int = 2000) -> str:
        """The end of what ssh, the login scripts and the script have printed."""
        return without_controls(read_tail(self._output, size)).strip()

    def failure(self, what: str = "") -> LoginError:
        """The error for a connection that has ended, or that ``what`` says is stuck."""
        try:
            status = self._process.wait(0 if what else 2)
        except subprocess.TimeoutExpired:
            status = None
        no_python = self._starting and status != _SSH_FAILED
        ending = "logged in, but no Python started there" if no_python else "ended early"
        text = f"`ssh {self.destination}` {what or ending}.{self._quote()}"
        if not no_python and (status == _SSH_FAILED or what):
            text += (
                f"\nCheck that `ssh {self.destination} true` works. Where no password can be typed,"
                " as in a notebook, use a key or an open connection (ControlMaster)."
            )
        elif status == 0:
            text += (
                "\nIf a login script there ends its shell or starts another, as `exec zsh` does, "
                "have it do so only in an interactive one: `case $- in *i*) exec zsh ;; esac`."
            )
        error = LoginError(text, cause="unavailable")
        error.last_line = what or self.output().rpartition("\n")[2]
        error.denied = status == _SSH_FAILED and "Permission denied" in text
        error.logged_in = no_python or status not in (None, _SSH_FAILED)
        return error

    def close(self, *, kill: bool = False) -> None:
        """Without ``kill``, ssh ends by itself: it may be the master of other connections."""
        self.socket.close()
        self._output.close()
        if kill:
            self._process.kill()
        if self._process.poll() is None:
            threading.Thread(target=self._process.wait, name="drmaapool-ssh", daemon=True).start()

    def break_off(self) -> None:
        """End an ssh that may be asking for a password. If killed, it would leave the echo off."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.close(kill=True)

    def __enter__(self) -> Login:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(kill=kind is not None)

    def _receive(self) -> bytes:
        try:
            data = self.socket.recv(65536)
        except OSError:
            data = b""
        if not data:
            raise self.failure()
        return data

    def _quote(self) -> str:
        lines = self.output().splitlines()[-10:]
        return " It said:" + "".join(f"\n    {line}" for line in lines) if lines else ""


def log_in(
    options: Options,
    python: str | None = None,
    arguments: Sequence[str] = (),
    patience: float = _PATIENCE,
    choose_python: str = "",
) -> Login:
    """Start the site's Python with the driver's own drmaapool, ready for `Login.call`.

    Args:
        python: The interpreter, in place of the one that the options lead to.
        arguments: Further ones for ssh.
        choose_python: Shell lines that set ``python``, in place of the usual ones.
    """
    assert options.ssh is not None
    mark, (digest, archive) = secrets.token_hex(8), _source_archive()
    program = shlex.join(["-c", Path(bootstrap.__file__).read_text(encoding="utf-8"), digest])
    choose_python = choose_python or _choose_python(python or options.at_site.get("python"))
    greeting = f"printf {mark} >&{bootstrap.OUTGOING}; export {SITE_VARIABLE}=1"
    script = f'{greeting}\n{choose_python}\nexec "$python" {program}'
    # A site that hangs holds up the others for no longer than it takes to type a password.
    turn = can_prompt() and _prompting.acquire(timeout=2 * _SLOW)
    login = None
    try:
        login = Login(options.ssh, script, arguments)
        facts = json.loads(login.read_after(mark, patience))
        if facts["python"] != PYTHON_VERSION:
            raise ConfigError(
                f"{options.ssh} has Python {facts['python']} ({facts['executable']}), and this "
                f"process runs Python {PYTHON_VERSION}. Functions cannot pass between the two.\n"
                "Run `drmaapool sync`, or set `python` to a matching interpreter there."
            )
        if not facts["has_code"]:
            login.send(b"%d\n%s" % (len(archive), archive))
    except BaseException:
        if login is not None:
            login.break_off()
        raise
    finally:
        if turn:
            _prompting.release()
    return login


def _choose_python(given: str | None) -> str:
    """Shell lines that set ``python``."""
    if given:
        candidates = quote_program("$HOME/" + given[2:] if given.startswith("~/") else given)
        missing = f"There is no program {given} here. `python` must name one at the site."
    else:
        candidates = f"{python_in_shell()} python{PYTHON_VERSION} python3"
        missing = "There is no python3 here. Set `python`, or run `drmaapool sync`."
    return (
        f'for python in {candidates} ""; do command -v "$python" > /dev/null && break; done\n'
        f'[ -n "$python" ] || {{ echo {shlex.quote(missing)}; exit 1; }}\n{ACTIVATE_IN_SHELL}'
    )


@functools.cache
def _source_archive() -> tuple[str, bytes]:
    """drmaapool's source as a zip file, and the digest of that."""
    package, content = Path(bootstrap.__file__).parents[1], io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in sorted(package.rglob("*.py")):
            entry = zipfile.ZipInfo(f"drmaapool/{path.relative_to(package).as_posix()}")
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return hashlib.sha256(content.getvalue()).hexdigest()[:32], content.getvalue()
