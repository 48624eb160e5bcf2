"""The rows of the table: what is measured, on how much input for each tool, and the target."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks import work
from benchmarks.peers import PEERS

OURS = "drmaapool"
FIRST = "first-release"


class Size(NamedTuple):
    """How many items there are, and how long the slow ones take where there are any."""

    count: int
    seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.count:,}" + (f", {self.seconds:g} s" if self.seconds else "")


class Target(NamedTuple):
    """A bound on our figure, as a ratio to that of ``reference`` if there is one.

    With no bound, the ratio is only shown.
    """

    bound: float | None
    reference: str | None = None

    def ratio(self, figures: dict[str, float]) -> float | None:
        if OURS not in figures or (self.reference and self.reference not in figures):
            return None
        return figures[OURS] / (figures[self.reference] if self.reference else 1)


@dataclasses.dataclass(frozen=True)
class Row:
    """One kind of work.

    Attributes:
        measure: Takes a tool's ``run`` and a `Size`, and gives a figure in ``unit``. ``None`` for
            the row that times a new process.
        sizes: The input of each tool that takes part. Ours is the full one.
        method: Which of a tool's methods ``run`` calls: "map", "imap" or "submit".
        own_process: Whether each run needs a new process.
    """

    title: str
    unit: str
    measure: Callable[..., float] | None
    sizes: dict[str, Size]
    targets: list[Target]
    more_is_better: bool = True
    workers: int = 2
    method: str = "map"
    own_process: bool = False

    def meets(self, ratio: float, bound: float) -> bool:
        return ratio >= bound if self.more_is_better else ratio <= bound

    def size(self, peer: str, fraction: float) -> Size:
        size = self.sizes[peer]
        return size._replace(count=max(1, round(size.count * fraction)))


def _seconds(run, function, items, check=None, **keywords) -> float:
    began = time.perf_counter()
    results = run(function, items, **keywords)
    seconds = time.perf_counter() - began
    if not (check(results) if check else results == list(items)):
        raise RuntimeError("The results are wrong.")
    return seconds


def _trivial(run, size, container=None, **keywords):
    def check(results):
        return results == list(range(1, size.count + 1))

    items = container(range(size.count)) if container else range(size.count)
    return size.count / _seconds(run, work.increment, items, check, **keywords)


def _short_sleeps(run, size):
    return size.count / _seconds(run, work.sleep, [0.001] * size.count)


def _large_callable(run, size):
    model = work.Model()
    expected = list(map(model, range(size.count)))
    return size.count / _seconds(run, model, range(size.count), expected.__eq__)


def _large_results(run, size):
    def check(results):
        found = [(result.nbytes, result[-1]) for result in results]
        return found == [(5 * work.MB, number) for number in range(size.count)]

    return 5 * size.count / _seconds(run, work.five_megabytes, range(size.count), check)


def _uneven(run, size):
    items = [0.0] * size.count + [size.seconds] * 32
    return _seconds(run, work.sleep, items) / (sum(items) / ROWS["uneven"].workers)


def _round_trip(run, size):
    trips = [_seconds(run, work.increment, [n], [n + 1].__eq__) for n in range(size.count)]
    return 1000 * sum(trips) / size.count


def _checkpoint(run, size):
    items = [0.001] * size.count
    with tempfile.TemporaryDirectory(dir=".") as folder:
        stored = _seconds(run, work.sleep, items, checkpoint=os.path.join(folder, "checkpoint"))
    return stored / _seconds(run, work.sleep, items)


def _peak_gigabytes(run, size, function, check):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        [result] = run(function, [size.count], checkpoint=os.path.join(folder, "checkpoint"))
    # ru_maxrss would carry over the peak of the process that started this one.
    with open("/proc/self/status") as status:
        line = next(line for line in status if line.startswith("VmHWM:"))
    if not check(result, size.count * work.MB):
        raise RuntimeError("The result is wrong.")
    return int(line.split()[1]) * 1024 / 10**9


def _huge_array(run, size):
    return _peak_gigabytes(run, size, work.array_of_ones, lambda x, n: x.nbytes == 8 * x.sum() == n)


def _huge_bytes(run, size):
    return _peak_gigabytes(run, size, work.bytes_of_ones, lambda x, n: len(x) == x.count(1) == n)


def _batch_cpu(run, size):
    # Items that take less than about 20 ms may share a batch in spite of chunksize=1.
    items = [0.025] * size.count
    began = time.process_time()
    _seconds(run, work.sleep, items, chunksize=1)
    return 1000 * (time.process_time() - began) / size.count


def _sizes(ours: int | Size, *others: int | Size | None) -> dict[str, Size]:
    pairs = zip(PEERS, (ours, ours, *others), strict=True)
    return {peer: n if isinstance(n, Size) else Size(n) for peer, n in pairs if n}


_FULL, _SHORT, _FEW = Size(2000, 0.5), Size(2000, 0.05), Size(400, 0.1)
_NO_WORSE = Target(1, FIRST)

# Sizes are in the order of PEERS: drmaapool and its first release, which share one, then
# multiprocessing, joblib, dask-jobqueue, dask.bag, parsl, submitit, ipyparallel, ray.
_TRIVIAL = _sizes(2_000_000, 2_000_000, 50_000, 300, 50_000, 500, 2, 2_000_000, 200_000)

ROWS = {
    "trivial": Row(
        "2,000,000 trivial items in a range",
        "items/s",
        _trivial,
        _TRIVIAL,
        [Target(0.9, "multiprocessing")],
    ),
    "list": Row(
        "2,000,000 trivial items in a list",
        "items/s",
        partial(_trivial, container=list),
        _TRIVIAL,
        [Target(0.9, "multiprocessing")],
    ),
    "imap": Row(
        "20,000 trivial items through `imap(chunksize=5)`",
        "items/s",
        partial(_trivial, chunksize=5),
        {OURS: Size(20_000), FIRST: Size(2000), "multiprocessing": Size(20_000), "ray": Size(2000)},
        [Target(1, "multiprocessing")],
        method="imap",
    ),
    "sleep": Row(
        "4,000 items that sleep 1 ms",
        "items/s",
        _short_sleeps,
        _sizes(4000, 4000, 1000, 300, 1000, 300, None, 1000, 4000),
        [Target(0.95, "multiprocessing"), _NO_WORSE],
    ),
    "callable": Row(
        "200 calls of a callable that carries 20 MB",
        "calls/s",
        _large_callable,
        _sizes(200, 200, 200, 10, 200, 10, 2, 200, 200),
        [Target(2.5, "multiprocessing"), _NO_WORSE],
    ),
    "results": Row(
        "100 results of 5 MB each",
        "MB/s",
        _large_results,
        _sizes(100, 20, 20, 100, 20, 20, None, 20, 20),
        [Target(1.2, "dask-jobqueue")],
    ),
    "uneven": Row(
        "2,000 instant items, then 32 of 0.5 s; 8 workers",
        "times the ideal time",
        _uneven,
        _sizes(_FULL, _SHORT, _FULL, _FEW, _SHORT, _FEW, None, _SHORT, _SHORT),
        [Target(1.25), _NO_WORSE],
        more_is_better=False,
        workers=8,
    ),
    "submit": Row(
        "20,000 separate `submit` calls",
        "calls/s",
        _trivial,
        _sizes(20_000, 20_000, None, 300, None, 500, None, 200, 1000),
        [Target(5, "multiprocessing"), _NO_WORSE],
        method="submit",
    ),
    "round-trip": Row(
        "one call and its result, 2,000 times",
        "ms each",
        _round_trip,
        _sizes(2000, 2000, 200, 200, None, 500, None, 500, 2000) | {FIRST: Size(200)},
        [
            Target(0.25, "dask-jobqueue"),
            Target(1, "parsl"),
            Target(1, "ipyparallel"),
            Target(None, "ray"),
        ],
        more_is_better=False,
        method="submit",
    ),
    "start": Row(
        "process start to first result, one worker",
        "s",
        None,
        _sizes(1, 1, 1, 1, None, 1, 1, 1, 1),
        [Target(0.7, "dask-jobqueue"), _NO_WORSE],
        more_is_better=False,
        workers=1,
        own_process=True,
    ),
    "million": Row(
        "1,000,000 trivial items",
        "items/s",
        _trivial,
        {OURS: Size(1_000_000), FIRST: Size(1_000_000), "dask-jobqueue": Size(5000)},
        [Target(1000, "dask-jobqueue"), _NO_WORSE],
    ),
    "checkpoint": Row(
        "4,000 items that sleep 1 ms, with a checkpoint",
        "times the time without",
        _checkpoint,
        {OURS: Size(4000), FIRST: Size(4000)},
        [Target(1.1), _NO_WORSE],
        more_is_better=False,
    ),
    "batch-cpu": Row(
        "4,000 batches of one item that sleeps 25 ms; 8 workers",
        "ms of the driver's CPU each",
        _batch_cpu,
        {OURS: Size(4000), FIRST: Size(4000)},
        [Target(0.1, FIRST)],
        more_is_better=False,
        workers=8,
    ),
    "huge-array": Row(
        "one NumPy array of 500 MB, with a checkpoint",
        "GB at the driver's peak",
        _huge_array,
        {OURS: Size(500), FIRST: Size(500)},
        [Target(1.1)],
        more_is_better=False,
        workers=1,
        own_process=True,
    ),
    "huge-bytes": Row(
        "one `bytes` result of 500 MB, with a checkpoint",
        "GB at the driver's peak",
        _huge_bytes,
        {OURS: Size(500), FIRST: Size(500)},
        [Target(1.1)],
        more_is_better=False,
        workers=1,
        own_process=True,
    ),
}
