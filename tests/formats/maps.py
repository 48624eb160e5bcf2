"""The maps whose checkpoints are in release_1/. Their code and values may never change.

Each call leaves the file ``ran`` in the working directory, which shows that an item ran again.
"""

import contextlib
import functools
import pathlib

import drmaapool
from drmaapool import Checkpoint, JobInfo, Resources
from drmaapool.cluster.job import Job
from drmaapool.units import Duration, Size

NEEDS = Resources(cpus=2, memory="4GB", duration="2h", ranks=4, launcher=Resources(cpus=1))
VALUES = [
    NEEDS,
    Size(1024),
    Duration(90),
    JobInfo("slurm", "4711_1", array_index=1, hosts=("n1", "n2"), memory=Size(2048)),
    Job("4711_1", "done", "", "n1", 2, NEEDS, 1.0, 2.0, 3.0, "logs/4711_1.log"),
    Checkpoint("inner.checkpoint", reuse_changed=True),
    drmaapool.launch,
    drmaapool.job_info,
]
ERRORS = [
    drmaapool.Error("plain"),
    drmaapool.ConfigError("misspelt"),
    drmaapool.SubmitError("refused"),
    drmaapool.WorkerStartError("no worker"),
    drmaapool.ItemCrashed("crashed", index=3, signal=11),
    drmaapool.ItemTimeout("too slow", index=4),
]
HELD = None


def echo(item):
    pathlib.Path("ran").touch()
    return item


def add(left, right):
    return echo(left + right)


def prepare(level):
    return level


@drmaapool.resources(cpus=1, duration="1min")
def decorated(item):
    return echo(item)


def reads_global(item):
    return echo((item, HELD is item))


def reads_values(item):
    return echo((item, len(VALUES), len(ERRORS)))


class Holder:
    def __init__(self, held):
        self.held = held

    def method(self, item):
        return echo((item, type(self.held).__name__))


OPENERS = {
    "pool": lambda: drmaapool.Pool(1, backend="local"),
    "executor": lambda: drmaapool.Executor(1, backend="local"),
    "cluster": lambda: drmaapool.Cluster(backend="local"),
    "checkpoint": lambda: contextlib.nullcontext(Checkpoint("inner.checkpoint", key=abs)),
}


def _map(function, items, path):
    with drmaapool.Pool(1, backend="local") as pool:
        return pool.map(function, items, checkpoint=path)


def _starmap_with_initializer(path):
    with drmaapool.Pool(1, prepare, (3,), backend="local") as pool:
        return pool.starmap(add, [(1, 2), (3, 4)], checkpoint=path)


def _held_in_global(kind, path):
    global HELD
    with OPENERS[kind]() as HELD:
        return _map(reads_global, [1, 2], path)


def _held_in_self(kind, path):
    """A pool cannot be pickled, so such a method reaches a worker only through a global."""
    global HELD
    with OPENERS[kind]() as held:
        HELD = Holder(held).method
        return _map(HELD if kind == "checkpoint" else reads_global, [1, 2], path)


MAPS = {
    "values": functools.partial(_map, echo, VALUES),
    "errors": functools.partial(_map, echo, ERRORS),
    "global-values": functools.partial(_map, reads_values, [1, 2]),
    "decorated": functools.partial(_map, decorated, [1, 2, 2]),
    "wrapped": functools.partial(_map, drmaapool.resources(cpus=1)(echo), [1, 2]),
    "starmap": _starmap_with_initializer,
    **{f"global-{kind}": functools.partial(_held_in_global, kind) for kind in OPENERS},
    **{f"self-{kind}": functools.partial(_held_in_self, kind) for kind in OPENERS},
}
"""By the checkpoint's name, a function that takes its path and returns the map's results."""

COMMAND = ["map", "--backend=local", "touch ran; echo {}; echo note >&2", "a", "b c", "a"]
"""The arguments of the ``drmaapool map`` that wrote command.checkpoint."""
