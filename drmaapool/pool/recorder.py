"""Recording what becomes of a pool's items, for its report, its record and its log."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from drmaapool.dispatch.retries import RemoteTraceback, cause_to_keep
from drmaapool.dispatch.spans import Span
from drmaapool.dispatch.work import Work
from drmaapool.dispatch.workers import ConnectedJob, RunningBatch
from drmaapool.needs import Resources
from drmaapool.pool.failed_items import with_item
from drmaapool.pool.failures import FailureBudget
from drmaapool.pool.record.failures import clip, item_fields, message_of, short_item, type_name
from drmaapool.pool.record.lines import failure_line
from drmaapool.pool.record.writer import RecordWriter, new_run
from drmaapool.pool.report import Escalation, ItemFailure, Report, ResourceUse, Stretch
from drmaapool.pool.tallies import Tallies
from drmaapool.protocol.messages import Usage
from drmaapool.protocol.packing import describe
from drmaapool.protocol.snapshots import original
from drmaapool.sites.base import DaskSite
from drmaapool.units import Size, format_size
from drmaapool.worker.in_driver import Setup

_KEPT = 10_000
_LOGGED_FAILURES = 20
_RECENT_FAILURES = 5
# A worker's batches count as one stretch of time if fewer seconds than this lie between them.
_GAP = 0.25


class Recorder:
    """The dispatcher's observer. Its thread writes, and any thread reads.

    Args:
        in_dispatcher: Runs a function in the dispatcher's thread.
        wake: Tells the dispatcher that a piece of work has changed.
    """

    def __init__(
        self,
        site: DaskSite,
        in_dispatcher: Callable[[Callable[[], object]], None],
        wake: Callable[[Work], None],
        setup: Setup,
    ) -> None:
        self._site = site
        self._in_dispatcher = in_dispatcher
        self._wake = wake
        self.done_count = self.failed_count = self.retried_count = 0
        self._failures: list[ItemFailure] = []
        self.recent_failures: deque[dict[str, Any]] = deque(maxlen=_RECENT_FAILURES)
        self._budget = FailureBudget(setup)
        self._escalations: list[Escalation] = []
        # Lists of the fields of `ResourceUse` and `Stretch`, which change with every batch.
        self._usage: dict[tuple[str, Resources], list[Any]] = {}
        self._latest: OrderedDict[tuple[str, int], list[Any]] = OrderedDict()
        self._past: deque[list[Any]] = deque(maxlen=_KEPT)
        self.tallies = Tallies()
        self._run = new_run(site.name, site.describe(), site.log.path)
        self._writer = RecordWriter(self._run, self.report, self._state)

    def succeeded(self, items: int) -> None:
        self.done_count += items

    def retried(self, items: int, *, after_failure: bool = False) -> None:
        self.retried_count += items
        if after_failure:
            self._site.keep_logs()

    def escalated(self, index: int, memory: Size, new_memory: Size) -> None:
        if len(self._escalations) < _KEPT:
            self._escalations.append(Escalation(index, memory, new_memory))
        self._site.log.info(
            f"Item {index} ran out of memory with {format_size(memory)}, "
            f"and runs again with {new_memory!r}."
        )

    def batch_ended(self, batch: RunningBatch, usage: Usage) -> None:
        use = self._usage.setdefault((batch.job.id, batch.asked), [0, 0.0, 0.0])
        use[:] = max(use[0], usage.peak_memory), use[1] + usage.seconds, use[2] + usage.cpu_seconds
        tally = self.tallies.of(batch.work)
        # The caller may have changed the input of a map that is over.
        for seconds, position in () if batch.work.over else usage.slowest:
            with contextlib.suppress(IndexError):
                tally.timed(batch, seconds, position)
        end, label = time.time(), batch.work.counts.label
        worker = batch.job.id, batch.worker.index
        last = self._latest.get(worker)
        if last and last[2] == label and end - usage.seconds - last[4] < _GAP:
            last[4:] = end, last[5] + batch.settled
            return
        if last:
            self._past.append(self._latest.pop(worker))
        elif len(self._latest) >= _KEPT:
            self._past.append(self._latest.popitem(last=False)[1])
        self._latest[worker] = [*worker, label, end - usage.seconds, end, batch.settled]

    def failed(
        self, work: Work, span: Span, error: BaseException, job: ConnectedJob | None, quote: bool
    ) -> None:
        def add_log() -> None:
            error.args = (f"{error.args[0]}\n{self._site.quote_log(job.id if job else '')}",)
            self._in_dispatcher(lambda: self._fail(work, span, error, job))
            self._wake(work)

        if quote:
            self._site.log.thread.run(add_log)
        else:
            self._fail(work, span, error, job)

    def report(self) -> Report:
        stretches = [Stretch(*each) for each in [*self._past.copy(), *self._latest.copy().values()]]
        by_shape: dict[Resources, ResourceUse] = {}
        by_job: dict[str, ResourceUse] = {}
        for (job, shape), fields in self._usage.copy().items():
            use = ResourceUse(shape, *fields)
            by_shape[shape] = _sum(by_shape.get(shape), use)
            by_job[job] = _sum(by_job.get(job), use)
        maps = self.tallies.reports()
        run = dataclasses.replace(
            self._run,
            updated=self._run.updated or time.time(),
            done=self.done_count,
            failed=self.failed_count,
            retried=self.retried_count,
            stopped=sum(each.state == "stopped" for each in maps),
        )
        return Report(
            done=run.done,
            failed=run.failed,
            retried=run.retried,
            failures=tuple(self._failures),
            escalations=tuple(self._escalations),
            jobs=tuple(self._site.jobs()),
            usage=tuple(by_shape.values()),
            timeline=tuple(sorted(stretches, key=lambda stretch: stretch.start)),
            maps=maps,
            job_usage=by_job,
            run=run,
            sites=self._site.status(brief=True).sites,
        )

    def log_end(self) -> None:
        if self.failed_count:
            self._site.log.info(f"Items that failed: {self.failed_count:,}. {self._pointer()}")

    def close(self) -> None:
        """Finish the record, once the jobs have ended."""
        self._run = dataclasses.replace(self._run, state="ended", updated=time.time())
        self._writer.close()

    def _state(self) -> object:
        counts = self.tallies.seen(), self.done_count, self.failed_count, self.retried_count
        return (counts, self.tallies.active(), self._site.summary()) if counts[0] else None

    def _pointer(self) -> str:
        return f"`drmaapool report {self._run.name}` lists them."

    def _fail(self, work: Work, span: Span, error: BaseException, job: ConnectedJob | None) -> None:
        if work.over:
            return
        index, tally = span.indices[0], self.tallies.of(work)
        self.failed_count += 1
        group = tally.count_error(error)
        job_id, host = (job.id, job.host) if job else (None, None)
        output = error.__cause__.output if isinstance(error.__cause__, RemoteTraceback) else ""
        failure = ItemFailure(index, work.failed_item(span), job_id, host, error, output)
        if self._writer.has_room(tally.groups[group]):
            # A record holds no keywords, so a single call that had some cannot be made from it.
            keywords = work.style == "call" and original(work.call_of(span, 0)[1])[1]
            style = None if keywords else work.style
            line = failure_line(tally.number, tally.function, group, style, failure)
            self._writer.add_failure(line)
        if len(self._failures) < _KEPT:
            item, kept = self._budget.item(failure.item), self._budget.error(error)
            call = self._budget.call(work, span, item)
            self._failures.append(dataclasses.replace(failure, item=item, error=kept, _call=call))
            tally.failures[group].append(self._failures[-1])
        self._site.keep_logs()
        self._note_recent(work, failure)
        self._log_failure(work, failure)
        if work.style != "call":
            error = with_item(error, work.counts.label, index, failure.item)
        work.fail(index, error)

    def _note_recent(self, work: Work, failure: ItemFailure) -> None:
        """For ``drmaapool jobs``. As text, so that neither the item nor the error is kept alive."""
        fields = {name: getattr(failure, name) for name in ("index", "job", "host")}
        # Not `describe`, which would be a quarter of what a failure costs.
        first_line = message_of(failure.error).lstrip().partition("\n")[0]
        error = f"{type_name(failure.error)}: {first_line}".removesuffix(": ")
        texts = {"item": short_item(failure.item), "error": clip(error, 300)}
        self.recent_failures.append(
            {"function": work.counts.label, **fields, **texts, "time": time.time()}
        )

    def _log_failure(self, work: Work, failure: ItemFailure) -> None:
        label, error, log = work.counts.label, failure.error, self._site.log
        if work.counts.failed < _LOGGED_FAILURES:
            cause = f"\n{kept}" if (kept := cause_to_keep(error)) else ""
            item = item_fields(failure.item)["item"]
            log.info(f"Item {failure.index} ({item}) of {label} failed: {describe(error)}{cause}")
        elif work.counts.failed == _LOGGED_FAILURES:
            log.info(f"Further failures of {label} are not logged. {self._pointer()}")


def _sum(first: ResourceUse | None, second: ResourceUse) -> ResourceUse:
    if first is None:
        return second
    return ResourceUse(
        first.asked,
        max(first.peak_memory, second.peak_memory),
        first.busy_seconds + second.busy_seconds,
        first.cpu_seconds + second.cpu_seconds,
    )
