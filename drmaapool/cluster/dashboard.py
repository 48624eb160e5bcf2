"""dask's dashboard, which takes a second to load and so waits for its first visitor."""

from __future__ import annotations

import asyncio
import importlib
from collections.abc import Mapping
from typing import Any

from distributed import Scheduler
from distributed.utils import format_dashboard_link
from tornado import web

_NO_BOKEH = "The dashboard needs bokeh: pip install 'drmaapool[dashboard]'"


class Dashboard:
    """Serves nothing until its link has been asked for."""

    def __init__(self, scheduler: Scheduler, options: Mapping[str, Any]) -> None:
        self._scheduler = scheduler
        self._enabled = options.get("dashboard") is not False
        self._prefix = options.get("http_prefix") or "/"
        self._offered = False
        self._loading = asyncio.Lock()
        self._door = web.Application([(r".*", _FirstVisit, {"dashboard": self})])
        # dask's hardware page runs benchmarks on the workers for whoever opens it.
        scheduler.http_application.add_handlers(r".*", [(r".*/hardware.*", _Refusal)])

    def link(self) -> str:
        """The address to open. From now on it is answered."""
        if not self._enabled:
            return ""
        if not self._offered:
            self._offered = True
            self._scheduler.http_application.add_application(self._door)
        server: Any = self._scheduler.http_server
        link: str = format_dashboard_link(server.address, server.port)
        prefix = self._prefix.strip("/")
        return link.replace(f":{server.port}/", f":{server.port}/{prefix}/") if prefix else link

    async def load(self) -> None:
        scheduler = self._scheduler
        served = scheduler.http_application
        async with self._loading:
            if self._door in served.applications:
                name = "distributed.dashboard.scheduler"
                pages = await asyncio.to_thread(importlib.import_module, name)
                pages.connect(served, scheduler.http_server, scheduler, prefix=self._prefix)
                served.applications[:] = [app for app in served.applications if app != self._door]


class _FirstVisit(web.RequestHandler):
    def initialize(self, dashboard: Dashboard) -> None:
        self._dashboard = dashboard

    async def get(self) -> None:
        try:
            await self._dashboard.load()
        except ImportError as error:
            self.set_status(501)
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            self.write(f"{_NO_BOKEH}\n({error})\n")
        else:
            # Relative, so that it holds behind a proxy.
            self.redirect(f"./{self.request.path.rpartition('/')[2]}?{self.request.query}")


class _Refusal(web.RequestHandler):
    def prepare(self) -> None:
        self.send_error(403)
