"""The dask cluster under a pool."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from distributed import Client

from drmaapool.cluster.base import BaseCluster
from drmaapool.cluster.fleet import Fleet
from drmaapool.cluster.hub import Listener
from drmaapool.parsers import parse_count, parse_count_or_zero
from drmaapool.pool.courier import Courier
from drmaapool.pool.staffing import Staffing
from drmaapool.pool.work import PackedFunction


class PoolCluster(BaseCluster):
    """A pool's ``cluster``. The pool's work decides its size, between a floor and a ceiling."""

    def __init__(
        self, fleet: Fleet, listener: Listener, staffing: Staffing, wake: Callable[[], None]
    ) -> None:
        self._staffing = staffing
        self._wake = wake
        self._client: Client | None = None
        super().__init__(
            lambda: fleet, listener=listener, scheduler_options={}, log_level=logging.CRITICAL
        )

    @property
    def workers(self) -> dict[str, str]:
        """The name of each dask worker that runs or is queued, which is its job's id."""
        with self._fleet.reading() as ledger:
            return {entry.id: entry.id for entry in ledger.open.values() if entry.active}

    def scale(self, n: int) -> None:
        """Keep at least ``n`` workers, with or without work."""
        self.adapt(minimum=n, maximum=max(parse_count_or_zero(n, "n"), self._staffing.ceiling))

    def adapt(self, minimum: int = 0, maximum: int | None = None) -> None:  # type: ignore[override]
        """Keep at least ``minimum`` workers, and make ``maximum`` the pool's ceiling."""
        staffing = self._staffing
        floor = parse_count_or_zero(minimum, "minimum")
        ceiling = staffing.ceiling if maximum is None else parse_count(maximum, "maximum")
        with self._fleet.changing() as ledger:
            if ledger.demands[self._fleet.shape].error:
                ledger.forgive(self._fleet.shape)
        staffing.floor, staffing.ceiling = floor, max(floor, ceiling)
        self._wake()

    def courier(self, initializer: PackedFunction | None, max_items: int | None) -> Courier:
        self._client = Client(self, set_as_default=False, name="drmaapool", timeout=600)
        return Courier(self._client, self._hub, initializer, max_items)

    def close(self, timeout: float | None = None) -> Any:
        if self._client is not None and not self._fleet.inherited:
            self._client.close()
        return super().close(timeout)
