"""dask's dashboard, which takes a second to load, and so is loaded at the first request."""

from __future__ import annotations

import asyncio
import importlib
from collections.abc import Mapping
from typing import Any

from distributed import Scheduler
from distributed.utils import format_dashboard_link
from tornado import web

_NO_BOKEH = "The dashboard needs bokeh: pip install 'drmaapool[dashboard]'"


def link_to(host: str, port: int, prefix: str) -> str:
    link: str = format_dashboard_link(host, port)
    prefix = prefix.strip("/")
    return link.replace(f":{port}/", f":{port}/{prefix}/") if prefix else link


class Dashboard:
    """Serves nothing until its link has been asked for."""

    def __init__(self, scheduler: Scheduler, options: Mapping[str, Any]) -> None:
        self._scheduler = scheduler
        self._enabled = options.get("dashboard") is not False
        self._prefix = options.get("http_prefix") or "/"
        self._link_given = False
        self._loading = asyncio.Lock()
        self._placeholder = web.Application([(r".*", _FirstVisit, {"dashboard": self})])
        # dask's hardware page runs benchmarks on the workers for whoever opens it.
        scheduler.http_application.add_handlers(r".*", [(r".*/hardware.*", _Forbidden)])

    def link(self) -> str:
        """The address to open. From now on it is answered."""
        if not self._enabled:
            return ""
        if not self._link_given:
            self._link_given = True
            self._scheduler.http_application.add_application(self._placeholder)
        server: Any = self._scheduler.http_server
        return link_to(server.address, server.port, self._prefix)

    async def load(self) -> None:
        scheduler = self._scheduler
        served = scheduler.http_application
        async with self._loading:
            if self._placeholder in served.applications:
                name = "distributed.dashboard.scheduler"
                pages = await asyncio.to_thread(importlib.import_module, name)
                pages.connect(served, scheduler.http_server, scheduler, prefix=self._prefix)
                served.applications[:] = [
                    app for app in served.applications if app != self._placeholder
                ]


class _FirstVisit(web.RequestHandler):
    """Loads the real dashboard, and redirects to it."""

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


class _Forbidden(web.RequestHandler):
    def prepare(self) -> None:
        self.send_error(403)
