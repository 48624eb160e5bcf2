"""What ``Cluster(ssh=...)`` returns: it passes its calls to a `Cluster` on the login node."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from distributed.core import Status as DaskStatus

from drmaapool.cluster.remote import RemoteCluster, SchedulerClosing
from drmaapool.cluster.size import Adaptive
from drmaapool.config.options import Options
from drmaapool.display import StatusSource
from drmaapool.errors import ConfigError
from drmaapool.protocol.messages import Frame
from drmaapool.ssh.endpoint import Ended
from drmaapool.ssh.mirror import SiteMirror
from drmaapool.status import Status

_SERVICE = "drmaapool.cluster.on_login_node:ClusterService"


class _SiteAdaptive(Adaptive):
    def __init__(self, adaptive: Adaptive, mirror: SiteMirror) -> None:
        super().__init__(adaptive.minimum, adaptive.maximum)
        self._link = mirror.link

    def stop(self) -> None:
        if self.periodic_callback:
            super().stop()
            self._link.tell("stop_adapting")


class ClusterOverSsh(RemoteCluster):
    """It has the methods of `Cluster`, which describes them."""

    _status = DaskStatus.closed

    def __init__(
        self,
        n_workers: int,
        options: Options,
        scheduler_options: Mapping[str, Any],
        worker_options: Mapping[str, Any],
        shipped: tuple[bytes, ...],
    ) -> None:
        for_scheduler = dict(scheduler_options)
        port = int(for_scheduler.pop("dashboard_address", ":0").rpartition(":")[2])
        arguments = {
            "n_workers": n_workers,
            "scheduler_options": for_scheduler,
            "worker_options": dict(worker_options),
            "shipped": shipped,
        }
        self._leaving = False
        self._mirror = mirror = SiteMirror(options, _SERVICE, arguments)
        try:
            mirror.start(self._receive)
            super().__init__(mirror, mirror.details, port)
        except BaseException:
            self._leaving = True
            mirror.close()
            raise
        atexit.register(self.close)

    @property
    def status(self) -> DaskStatus:
        """dask's status. It is ``failed`` from when the site has ended until `close`."""
        lost = self._status == DaskStatus.running and self._mirror.link.ended is not None
        return DaskStatus.failed if lost else self._status

    @status.setter
    def status(self, status: DaskStatus) -> None:
        self._status = status

    def scale(self, n: int | None = None, *arguments: Any, **amounts: Any) -> None:
        if n != 0 or self.status not in (DaskStatus.closing, DaskStatus.closed):
            self._at_site("scale", n, *arguments, **amounts)
        self._replace_adapter(None)

    def adapt(self, *arguments: Any, **bounds: Any) -> Adaptive:  # type: ignore[override]
        if "Adaptive" in bounds:
            raise ConfigError("With `ssh`, `adapt` takes no `Adaptive` class. Leave that out.")
        adaptive = _SiteAdaptive(self._at_site("adapt", *arguments, **bounds), self._mirror)
        self._replace_adapter(adaptive)
        return adaptive

    def scale_down(self, workers: Iterable[str]) -> None:
        self._at_site("scale_down", workers if isinstance(workers, str) else list(workers))

    def status_report(self) -> Status:
        self._refresh()
        return self._mirror.status()

    @property
    def workers(self) -> dict[str, str | None]:
        return {} if self._mirror.link.ended else dict(self._at_site("workers"))

    @property
    def requested(self) -> set[str]:
        return set() if self._mirror.link.ended else set(self._at_site("requested"))

    def _close_site(self) -> None:
        self._leaving = True
        self._mirror.close()
        atexit.unregister(self.close)

    def _status_source(self) -> StatusSource:
        return StatusSource.of_cluster(self)._replace(kind="Cluster")

    def _replace_adapter(self, adaptive: Adaptive | None) -> None:
        if self._adapter is not None:
            self._adapter.periodic_callback = False
        self._adapter = adaptive

    def _receive(self, message: Any, frames: list[Frame]) -> None:
        if type(message) is SchedulerClosing and self.status == DaskStatus.running:
            self._leaving = True
            self._expect_end()
            threading.Thread(target=self.close, name="drmaapool-ssh", daemon=True).start()
        elif type(message) is Ended and not self._leaving:
            self._mirror.log.warning(f"The cluster has ended. {message.error}")
