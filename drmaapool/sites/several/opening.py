"""A site's own thread, which opens and closes it, so that no site waits for another."""

from __future__ import annotations

import contextlib
import importlib
import threading
import time
import traceback
from collections.abc import Callable, Collection

from drmaapool.config.options import Options
from drmaapool.errors import Error, SubmitError
from drmaapool.jobs.logs import Log
from drmaapool.sites.base import DaskSite
from drmaapool.ssh.login import give_up_logins_on
from drmaapool.system.polling import wait_until
from drmaapool.system.terminal import can_prompt
from drmaapool.units import format_duration

# Once one site is open, a new pool waits so many seconds for the others.
_GRACE = 10.0
# And so many for one whose ssh may be asking for a password on the terminal.
_GRACE_TO_TYPE = 30.0
# A site that has not opened after so many seconds is left out.
_PATIENCE = 600.0

# Starting a scheduler changes dask's settings, which belong to the whole process.
_starting = threading.Lock()


def import_sites() -> None:
    """Import dask in the caller's thread, since threads that import it together can fail."""
    for name in ("sites.over_ssh", "sites.shared", "worker.pool_job"):
        importlib.import_module(f"drmaapool.{name}")


class SiteThread:
    """Opens and starts a site, and closes it when it has failed or is no longer needed.

    Args:
        open_site: Gives a site that is ready to start.
        on_change: Is called, from any thread, when it has opened and when it has failed.

    Attributes:
        site: The site, from when it has started.
        error: Why it is left out for good, once it is.
    """

    def __init__(
        self,
        name: str,
        options: Options,
        open_site: Callable[[], DaskSite],
        on_change: Callable[[], object],
        log: Log,
    ) -> None:
        self.name, self.options = name, options
        self.site: DaskSite | None = None
        self.error: Error | None = None
        self._open_site, self._on_change, self._log = open_site, on_change, log
        self._deadline = time.monotonic() + _PATIENCE
        self._ended = 0.0
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="drmaapool-site", daemon=True)

    @property
    def opening(self) -> bool:
        return self.site is None and not self._over.is_set()

    @property
    def open(self) -> DaskSite | None:
        """The site, unless it has yet to open, has failed or is closing."""
        return None if self._over.is_set() else self.site

    def begin(self) -> None:
        self._thread.start()

    def check_deadline(self) -> None:
        if self.opening and time.monotonic() > self._deadline:
            text = f"It did not answer within {format_duration(_PATIENCE)}."
            self.fail(SubmitError(text, cause="unavailable"))

    def fail(self, error: Error) -> None:
        if not self._over.is_set():
            self.error = error
            self._over.set()
            self._on_change()

    def end(self) -> None:
        self._ended = self._ended or time.monotonic()
        self._over.set()

    def join(self) -> None:
        """Wait until the site has closed. One that still hangs in opening closes by itself."""
        if self._thread.is_alive():
            self._thread.join(max(0, self._ended + _GRACE - time.monotonic()))
            if self.site:
                self._thread.join()

    def _run(self) -> None:
        give_up_logins_on(self._over)
        with contextlib.ExitStack() as stack:
            try:
                site = self._open_site()
                stack.callback(site.close)
                has_scheduler = self.options.ssh is None and not site.shared
                with _starting if has_scheduler else contextlib.nullcontext():
                    site.start()
            except Error as error:
                self.fail(error)
            except Exception as error:
                self._log.info(traceback.format_exc())
                self.fail(Error(f"Opening it failed: {error!r}"))
            else:
                self.site = site
                self._on_change()
                self._over.wait()


def wait_for_sites(threads: Collection[SiteThread]) -> None:
    """Wait until a site is open or none can be, and then a little for the rest."""

    def opening() -> list[SiteThread]:
        for thread in threads:
            thread.check_deadline()
        return [thread for thread in threads if thread.opening]

    began = None

    def waited_enough() -> bool:
        nonlocal began
        slow, now = opening(), time.monotonic()
        began = (began or now) if any(thread.open for thread in threads) else None
        may_prompt = any(thread.options.ssh for thread in slow) and can_prompt()
        return not slow or now - (began or now) > (_GRACE_TO_TYPE if may_prompt else _GRACE)

    wait_until(waited_enough)
