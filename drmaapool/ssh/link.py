"""The driver's end of the connection to a site. It dials again when ssh breaks."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import copy
import itertools
import os
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import cloudpickle

from drmaapool.config.options import Options
from drmaapool.errors import Error, SubmitError
from drmaapool.jobs.logs import Log
from drmaapool.protocol.messages import Frame
from drmaapool.ssh import packages
from drmaapool.ssh.bridge import SiteGone
from drmaapool.ssh.endpoint import Answer, Ended, Endpoint, Request, in_own_thread
from drmaapool.ssh.login import Login, LoginError, give_up_logins_on, log_in
from drmaapool.ssh.tunnels import Address
from drmaapool.submit.record import LOG_ROOT
from drmaapool.system.forks import check_process
from drmaapool.system.polling import back_off
from drmaapool.units import format_duration

_BRIDGE = "drmaapool.ssh.bridge:"
# The longest pause between two attempts, in seconds. Failed logins can lock an account.
_LONGEST_PAUSE, _LONGEST_AFTER_DENIAL = 10.0, 600.0
_REDIAL_ARGUMENTS = ("-o", "ConnectTimeout=30")
_REDIAL_PATIENCE = 120.0
# For how many seconds `close` waits for a connection, and then for the site's end.
_CLOSE_OFFLINE, _CLOSE = 15.0, 90.0

# Its input is a pipe from the driver. When that closes, the driver has gone: it removes the log
# folder $2, unless a line has come to keep that, and tells the site. That fails while the
# connection's buffer is full, and ends in SIGPIPE once ssh has ended.
_WATCHDOG = f"""
trap "" INT HUP TERM
read -r _ && set -- "$1" && read -r _
case $2 in */{LOG_ROOT}/*) rm -rf "$2"; rmdir "${{2%/*}}" ;; esac
tries=0
until printf %s "$1" || [ $((tries += 1)) -gt 600 ]; do sleep 1; done
"""
_watchdog_pipes: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _close_inherited_pipes() -> None:
    """Or a forked child that outlives the driver would hide its death."""
    for pipe in _watchdog_pipes:
        pipe.close()


os.register_at_fork(after_in_child=_close_inherited_pipes)


def _elapsed() -> float:
    """Seconds that go on during sleep, unlike `time.monotonic`, and are never set anew."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))  # Or macOS.


class NoAnswer(SubmitError):
    """The site has not answered in time. It still gets the call."""


class Connected(NamedTuple):
    """ssh has connected: for the first time, or after `Disconnected`."""


class Disconnected(NamedTuple):
    """ssh has broken, and is being dialled again."""


class Link:
    """Starts a site, and keeps a channel to it in a thread of its own.

    Args:
        service: The class that the site runs, as ``"module:name"``.
        setup: That class's argument.

    Attributes:
        greeting: What the service said first.
        round_trip: The seconds that a message and its answer take.
        trouble: Why there is no connection just now; empty while there is one.
        ended: Why the site is gone, once it is.
    """

    def __init__(self, options: Options, service: str, setup: object) -> None:
        self.round_trip = 0.0
        self.trouble = ""
        self.ended: BaseException | None = None
        self._options = options
        self._pid = os.getpid()
        self._numbers = itertools.count()
        self._waiting: dict[int, concurrent.futures.Future[Any]] = {}
        self._broken: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._discard = ""
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._started, self._over = threading.Event(), threading.Event()
        self._finished, self._dialling = threading.Event(), threading.Lock()
        self._checked: set[str] | None = None
        self._login = log_in(options)
        try:
            self._interpreter = self._login.call("drmaapool.ssh.packages:describe")
            self.check_packages()
            arguments = service, cloudpickle.dumps(setup), options.reconnect_timeout
            self._address, self.greeting = self._login.call(_BRIDGE + "start_site", *arguments)
            self._received = self._join(self._login, 0)
        except BaseException:
            self._login.close(kill=True)
            raise

    def start(self, receiver: Callable[[Any, list[Frame]], None], log: Log, discard: str) -> None:
        """Pass messages, `Connected`, `Disconnected` and `Ended` to ``receiver``, on the loop.

        Args:
            discard: A log folder to remove if the driver dies; empty for none.
        """
        self._receiver, self._log, self._discard = receiver, log, discard
        threading.Thread(target=self._run, name="drmaapool-ssh", daemon=True).start()
        self._started.wait()

    def check_packages(self) -> None:
        """Raise `ConfigError` if the site's do not match those that this process has imported."""
        if (used := packages.in_use(self._options.container)) != self._checked:
            packages.check(str(self._options.ssh), self._interpreter, used)
            self._checked = used

    def keep_logs(self) -> None:
        """Take back the ``discard`` of `start`."""
        self.end.call_soon(self._keep_logs)

    def local_time(self, site_time: float) -> float:
        """A time on the site's monotonic clock, on this machine's."""
        return site_time + self._clock_offset - _elapsed() + time.monotonic()

    def tell(self, method: str, *arguments: object) -> None:
        """Have the site call a method of its service, in order with all other messages."""
        self.end.post_soon(Request(method, arguments))

    def ask(
        self, method: str, *arguments: object, timeout: float | None, until_break: bool = False
    ) -> Any:
        """Call a method of the site's service, and wait for it. Not for the link's own thread.

        Args:
            until_break: Whether to stop waiting when ssh breaks.
        """
        check_process(self._pid)
        # Pickled apart, so that what cannot be sent or loaded fails this call, not the connection.
        request = Request(method, cloudpickle.dumps(arguments), number := next(self._numbers))
        answer = self._waiting[number] = concurrent.futures.Future()
        try:
            if self.ended is not None:
                raise copy.copy(self.ended)
            self.end.post_soon(request)
            awaited = [answer, self._broken] if until_break else [answer]
            concurrent.futures.wait(awaited, timeout, concurrent.futures.FIRST_COMPLETED)
            if not answer.done():
                why = self.trouble or f"{self._options.ssh} does not answer"
                text = f"{why[0].upper()}{why[1:]}. The site gets this call once it can be reached."
                raise NoAnswer(text, cause="unavailable")
            return answer.result()
        finally:
            del self._waiting[number]

    def tunnel(self, target: Address, port: int = 0) -> int:
        """Lead a port on this host's loopback to an address at the site. Return the port."""
        listening = self.end.tunnels.listen(target, port)
        return asyncio.run_coroutine_threadsafe(listening, self._loop).result()

    def stop_uploads(self) -> None:
        """Drop what has yet to be sent, which would hold up `close` on a slow connection."""
        self.end.call_soon(self.end.channel.discard_waiting)

    def close(self) -> None:
        """Have the site end its jobs and remove itself, and wait for that."""
        if os.getpid() != self._pid or self._over.is_set():
            return
        if not self._started.is_set():
            self.start(lambda *_: None, Log(), "")
        self.stop_uploads()
        self.end.post_soon(Ended(Error("The site was closed.")))
        began = time.monotonic()
        while not self._over.wait(0.2):
            if time.monotonic() - began > (_CLOSE_OFFLINE if self.trouble else _CLOSE):
                self._log.warning(
                    f"{self._options.ssh} has not confirmed the end of its jobs. It ends them "
                    f"within {format_duration(self._options.reconnect_timeout)}."
                )
                self.end.call_soon(self._give_up)
                self._over.wait(5)
                return

    def _join(self, login: Login, received: int) -> int:
        """Return how many packets the site has received."""
        began = time.monotonic()
        peer_received, clock = login.call(_BRIDGE + "join_site", self._address, received)
        self.round_trip = time.monotonic() - began
        self._clock_offset = _elapsed() - self.round_trip - float(clock)
        return int(peer_received)

    def _run(self) -> None:
        try:
            with contextlib.suppress(asyncio.CancelledError):  # That is how `_finish` ends it.
                asyncio.run(self._serve())
        finally:
            # An ssh that is dialling must not outlive the driver, and ask for a password.
            self._dialling.acquire(timeout=3)
            self._over.set()

    async def _serve(self) -> None:
        self._loop, self.end = asyncio.get_running_loop(), Endpoint(self._receive)
        self._task = asyncio.current_task()
        self._started.set()
        try:
            while True:
                await self._use(self._login)
                await self._dial_again()
        except Exception as error:
            failed = Error(f"The connection to {self._options.ssh} failed: {error!r}")
            self._finish(error if isinstance(error, Error) else failed)
        finally:
            self.end.tunnels.close()

    async def _use(self, login: Login) -> None:
        watchdog = self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "sh", self._address.goodbye, self._discard],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=login.socket.fileno(),
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert watchdog.stdin is not None
        _watchdog_pipes.add(watchdog.stdin)
        try:
            self._receiver(Connected(), [])
            await self.end.run(login.socket, self._received)
        finally:
            if self._watchdog is not None:
                self._watchdog = None
                with watchdog:
                    watchdog.kill()
                    watchdog.wait()
            login.close(kill=self.ended is None)

    async def _dial_again(self) -> None:
        where, timeout = self._options.ssh, self._options.reconnect_timeout
        broken = self.trouble = f"the connection to {where} is broken, and is being dialled again"
        self._broken.set_result(None)
        self._receiver(Disconnected(), [])
        self._log.warning(
            f"The connection to {where} broke. Dialling again; its jobs wait for up to "
            f"{format_duration(timeout)}."
        )
        began, pause, said = _elapsed(), 0.0, set[str]()
        while True:
            try:
                self._login, self._received = await in_own_thread(self._dial)
                break
            except SiteGone:
                raise Error(
                    f"The site on {where} has ended, and its jobs with it. It was killed, or the "
                    f"driver was away for more than reconnect_timeout={format_duration(timeout)!r}."
                ) from None
            except Error as error:
                if _elapsed() - began > timeout:
                    raise SubmitError(
                        f"{where} could not be reached for reconnect_timeout="
                        f"{format_duration(timeout)!r}, after which it ends its jobs. {error}",
                        cause="unavailable",
                    ) from None
                why, denied, needs_user = str(error), False, True
                if isinstance(error, LoginError):
                    why, denied = error.last_line, error.denied
                    needs_user = denied or error.logged_in
                self.trouble = f"{broken} ({why.rstrip('.')})" if why else broken
                if str(error) not in said:
                    said.add(str(error))
                    (self._log.warning if needs_user else self._log.info)(str(error))
                first, longest = (60, _LONGEST_AFTER_DENIAL) if denied else (0.5, _LONGEST_PAUSE)
                pause = back_off(pause, first=first, longest=longest)
                await asyncio.sleep(pause)
        self._broken, self.trouble = concurrent.futures.Future(), ""
        self._log.warning(f"Connected to {where} again, after {_elapsed() - began:.0f} s.")

    def _dial(self) -> tuple[Login, int]:
        give_up_logins_on(self._finished)
        with self._dialling:
            login = log_in(self._options, arguments=_REDIAL_ARGUMENTS, patience=_REDIAL_PATIENCE)
        try:
            received = self._join(login, self.end.channel.received)
            if self.ended is not None:
                raise SiteGone
            return login, received
        except BaseException:
            login.close(kill=True)
            raise

    def _keep_logs(self) -> None:
        if self._discard and self._watchdog and self._watchdog.stdin:
            with contextlib.suppress(OSError):
                self._watchdog.stdin.write(b"\n")
        self._discard = ""

    def _give_up(self) -> None:
        """Stop waiting for the site's end. If ssh is only slow, the watchdog still tells it."""
        self._keep_logs()
        if (watchdog := self._watchdog) and watchdog.stdin:
            self._watchdog = None
            watchdog.stdin.close()
            threading.Thread(target=watchdog.wait, name="drmaapool-ssh", daemon=True).start()
        self._finish(Error("The site was closed."))

    def _receive(self, message: Any, frames: list[Frame]) -> None:
        if type(message) is Ended:
            self._finish(message.error)
        elif type(message) is not Answer:
            self._receiver(message, frames)
        elif answer := self._waiting.get(message.number):
            if message.error is None:
                answer.set_result(message.value)
            else:
                answer.set_exception(message.error)

    def _finish(self, error: BaseException) -> None:
        if self.ended is None and self._task is not None:
            self.ended, self.trouble = error, ""
            self._finished.set()
            self._task.cancel()
            for answer in self._waiting.copy().values():
                if not answer.done():
                    answer.set_exception(copy.copy(error))
            self._receiver(Ended(error), [])
