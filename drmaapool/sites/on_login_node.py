"""The site's end of `OverSsh`: an `OwnJobs` that takes its orders from the connection."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

from drmaapool.cluster.remote import access_to
from drmaapool.jobs import requests
from drmaapool.jobs.events import JobJoined, JobLost
from drmaapool.jobs.folder import FolderError
from drmaapool.jobs.scaling import JobLoad, Need
from drmaapool.needs import Resources
from drmaapool.protocol.messages import Frame, Function, Printed
from drmaapool.sites.own_jobs import OwnJobs
from drmaapool.sites.ssh_messages import (
    CodeAnswer,
    CodeContent,
    CodeOffer,
    FromJob,
    Scaled,
    SiteFacts,
)
from drmaapool.ssh import cache
from drmaapool.ssh.endpoint import Endpoint
from drmaapool.ssh.messages import Setup
from drmaapool.ssh.service import SiteService
from drmaapool.status import Status

# While the driver is away, so many bytes of what calls print are kept for it. The logs have all.
_MOST_PRINTED = 16 * 1024**2


class PoolService(SiteService):
    """Passes a pool's batches and results on, and has its jobs submitted."""

    def __init__(self, end: Endpoint, setup: Setup) -> None:
        super().__init__(end, setup, for_pool=True)
        self._site = site = OwnJobs(self.options)
        self.manager = site.manager
        self._from_driver: asyncio.Queue[tuple[Any, list[Frame]]] = asyncio.Queue()
        self._content: asyncio.Queue[Frame] = asyncio.Queue()
        self._held: dict[int, Callable[[], None]] = {}
        self._numbers = itertools.count()
        self._smaller: dict[Resources, Resources] = {}
        self._starts = self._printed = 0
        site.listener = lambda *event: end.call_soon(self._pass_to_driver, *event)
        site.unrounded = lambda shape: self._smaller.pop(shape, None)
        try:
            site.start()
            self.cluster = site.dask_cluster()
            facts = site.needs, site.shape, site.capacity, site.usual_size, site.fills_node
            self.greet(SiteFacts(*facts, access_to(self.cluster, {})))
        except BaseException:
            site.close()
            raise

    def status(self) -> Status:
        return self._site.status()

    def driver_is_away(self) -> None:
        self._printed = 0
        self.manager.submit_no_more()

    def close(self) -> None:
        self._site.close()

    async def run(self) -> None:
        await asyncio.gather(super().run(), self._pass_to_jobs(), self._pass_on_requests())

    def receive(self, message: Any, frames: list[Frame]) -> None:
        if type(message) is CodeContent:
            self._content.put_nowait(frames[0])
        else:
            self._from_driver.put_nowait((message, frames))

    # What the driver calls.

    def scale(
        self, needs: Mapping[Resources, Need], ceiling: int, loads: Mapping[str, JobLoad]
    ) -> None:
        leaving = self._site.scale(needs, ceiling, loads)
        if errors := self._site.errors():
            self.send_status()
        self.end.channel.post(Scaled(leaving, errors, self._starts))

    def start_over(self, shape: Resources, smaller: Resources | None) -> None:
        if smaller is not None:
            self._smaller[shape] = smaller
            self.manager.template.reduce(shape)
        self._starts += 1
        self._site.start_over(shape)

    def exclude(self, host: str, why: str) -> None:
        self._site.hosts.exclude(host, why, time.monotonic())

    def order(self, method: str, *arguments: Any) -> None:
        """Call ``submit_shifts``, ``withdraw_shift`` or ``dismiss``."""
        getattr(self._site, method)(*arguments)
        self._site.flush()

    def release(self, number: int) -> None:
        self._held.pop(number)()

    def write(self, name: str, text: str) -> None:
        """Write a file in the private folder."""

        def write() -> None:
            with contextlib.suppress(FolderError):
                self.manager.folder.write(name, text)

        self.manager.logs.thread.run(write)

    def _pass_to_driver(self, job_id: str, event: Any, frames: list[Frame], release: Any) -> None:
        if type(event) is Printed and not self.end.connected:
            self._printed += sum(len(line[2]) + 100 for line in event.lines)
            if self._printed > _MOST_PRINTED:
                return
        elif isinstance(event, JobJoined | JobLost):
            self.send_status()
        number = None
        if release is not None:
            self._held[number := next(self._numbers)] = release
        self.end.channel.post(FromJob(job_id, event, number), frames)

    async def _pass_to_jobs(self) -> None:
        while True:
            (job_id, message), frames = await self._from_driver.get()
            if type(message) is CodeOffer:
                frames.append(await self._content_of(message))
                message = Function(message.id)
            self._site.send(job_id, message, frames)
            del frames
            if self._from_driver.empty():
                self._site.flush()

    async def _content_of(self, offer: CodeOffer) -> Frame:
        content: Frame | None = await asyncio.to_thread(cache.load, offer.digest)
        self.end.channel.post(CodeAnswer(offer.id, needed=content is None))
        if content is None:
            content = await self._content.get()
            await asyncio.to_thread(cache.store, offer.digest, content)
        return content

    async def _pass_on_requests(self) -> None:
        """Those of ``resize`` and ``stop``, which go unanswered while the driver is away."""
        while True:
            await asyncio.sleep(requests.POLL_SECONDS)
            if self.end.connected:
                for request in await asyncio.to_thread(self.manager.folder.take_requests):
                    self.end.channel.post(request)
