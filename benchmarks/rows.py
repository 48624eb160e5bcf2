"""The rows of the table: what is measured, on how much input for each tool, and the target."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import work
from benchmarks.peers import PEERS

OURS = "drmaapool"


class Size(NamedTuple):
    """How many items there are, and how long the slow ones take where there are any."""

    count: int
    seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.count:,}" + (f", {self.seconds:g} s" if self.seconds else "")


@dataclasses.dataclass(frozen=True)
class Row:
    """One kind of work.

    Attributes:
        measure: Takes a tool's ``run`` and a `Size`, and gives a figure in ``unit``. ``None`` for
            the row that times a new process.
        sizes: The input of each tool that takes part. Ours is the full one.
        target: The bound on our figure, as a ratio to that of ``reference`` if there is one.
    """

    title: str
    unit: str
    measure: Callable[..., float] | None
    sizes: dict[str, Size]
    target: float
    reference: str | None = None
    more_is_better: bool = True
    workers: int = 2
    separately: bool = False

    def ratio(self, figures: dict[str, float]) -> float | None:
        if OURS not in figures or (self.reference and self.reference not in figures):
            return None
        return figures[OURS] / (figures[self.reference] if self.reference else 1)

    def meets(self, ratio: float) -> bool:
        return ratio >= self.target if self.more_is_better else ratio <= self.target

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


def _trivial(run, size):
    def check(results):
        return results == list(range(1, size.count + 1))

    return size.count / _seconds(run, work.increment, range(size.count), check)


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


def _sizes(*counts: int | Size | None) -> dict[str, Size]:
    pairs = zip(PEERS, counts, strict=True)
    return {peer: n if isinstance(n, Size) else Size(n) for peer, n in pairs if n}


_FULL, _SHORT, _FEW = Size(2000, 0.5), Size(2000, 0.05), Size(400, 0.1)

# Sizes are in the order of PEERS: drmaapool, multiprocessing, joblib, dask-jobqueue, dask.bag,
# parsl, submitit, ipyparallel.
ROWS = {
    "trivial": Row(
        "2,000,000 trivial items",
        "items/s",
        _trivial,
        _sizes(2_000_000, 2_000_000, 50_000, 300, 50_000, 500, 2, 2_000_000),
        target=0.5,
        reference="multiprocessing",
    ),
    "sleep": Row(
        "4,000 items that sleep 1 ms",
        "items/s",
        _short_sleeps,
        _sizes(4000, 4000, 1000, 300, 1000, 300, None, 1000),
        target=0.95,
        reference="multiprocessing",
    ),
    "callable": Row(
        "200 calls of a callable that carries 20 MB",
        "calls/s",
        _large_callable,
        _sizes(200, 200, 200, 10, 200, 10, 2, 200),
        target=2.5,
        reference="multiprocessing",
    ),
    "results": Row(
        "100 results of 5 MB each",
        "MB/s",
        _large_results,
        _sizes(100, 20, 20, 100, 20, 20, None, 20),
        target=0.8,
        reference="dask-jobqueue",
    ),
    "uneven": Row(
        "2,000 instant items, then 32 of 0.5 s; 8 workers",
        "times the ideal time",
        _uneven,
        _sizes(_FULL, _SHORT, _FULL, _FEW, _SHORT, _FEW, None, _SHORT),
        target=1.25,
        more_is_better=False,
        workers=8,
    ),
    "submit": Row(
        "20,000 separate `submit` calls",
        "calls/s",
        _trivial,
        _sizes(20_000, 20_000, None, 300, None, 500, None, 200),
        target=5,
        reference="multiprocessing",
        separately=True,
    ),
    "round-trip": Row(
        "one call and its result, 20 times",
        "ms each",
        _round_trip,
        _sizes(20, 20, 20, 20, None, 20, None, 20),
        target=1,
        reference="dask-jobqueue",
        more_is_better=False,
        separately=True,
    ),
    "start": Row(
        "process start to first result, one worker",
        "s",
        None,
        _sizes(1, 1, 1, 1, None, 1, 1, 1),
        target=0.7,
        reference="dask-jobqueue",
        more_is_better=False,
        workers=1,
    ),
    "million": Row(
        "1,000,000 trivial items",
        "items/s",
        _trivial,
        {OURS: Size(1_000_000), "dask-jobqueue": Size(5000)},
        target=1000,
        reference="dask-jobqueue",
    ),
    "checkpoint": Row(
        "4,000 items that sleep 1 ms, with a checkpoint",
        "times the time without",
        _checkpoint,
        {OURS: Size(4000)},
        target=1.1,
        more_is_better=False,
    ),
}
