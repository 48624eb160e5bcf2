"""Each tool as a context manager that gives ``run(function, items) -> results``.

``method`` is "map", "imap", or "submit" for a call of its own for each item. Every tool has its
default settings, but for those that keep it on 127.0.0.1. ``python -m benchmarks.peers NAME``
prints when it got a result.
"""

import contextlib
import functools
import os
import socket
import sys
import time
from pathlib import Path

from benchmarks import work

LOOPBACK = "127.0.0.1"


def _one_by_one(submit):
    return lambda function, items: [f.result() for f in [submit(function, item) for item in items]]


def _mapping(pool, method):
    if method == "imap":
        return lambda function, items, **keywords: list(pool.imap(function, items, **keywords))
    return pool.map


@contextlib.contextmanager
def _drmaapool(workers, method, **options):
    import drmaapool

    kind = drmaapool.Executor if method == "submit" else drmaapool.Pool
    with kind(workers, backend="slurm", host=LOOPBACK, shared_dir="shared", **options) as pool:
        yield _one_by_one(pool.submit) if method == "submit" else _mapping(pool, method)


@contextlib.contextmanager
def _multiprocessing(workers, method):
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import Pool

    with (ProcessPoolExecutor if method == "submit" else Pool)(workers) as pool:
        yield _one_by_one(pool.submit) if method == "submit" else _mapping(pool, method)


@contextlib.contextmanager
def _joblib(workers, method):
    from joblib import Parallel, delayed

    # With one worker, joblib starts no process.
    with Parallel(max(2, workers)) as parallel:
        yield lambda function, items: parallel(map(delayed(function), items))


@contextlib.contextmanager
def _dask_client(workers):
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    with (
        SLURMCluster(
            cores=1,
            memory="4GB",
            n_workers=workers,
            log_directory="dask-logs",
            local_directory=os.getcwd(),
            scheduler_options={"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0"},
            worker_extra_args=["--host", LOOPBACK, "--dashboard-address", f"{LOOPBACK}:0"],
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextlib.contextmanager
def _dask_jobqueue(workers, method):
    with _dask_client(workers) as client:

        def run(function, items):
            if method == "submit":
                return client.gather([client.submit(function, item, pure=False) for item in items])
            return client.gather(client.map(function, items, pure=False))

        yield run


@contextlib.contextmanager
def _dask_bag(workers, method):
    import dask.bag

    with _dask_client(workers):
        yield lambda function, items: dask.bag.from_sequence(items).map(function).compute()


@contextlib.contextmanager
def _parsl(workers, method):
    import parsl
    from parsl.providers import SlurmProvider

    executor = parsl.HighThroughputExecutor(
        # Without an address, parsl asks hosts on the internet for one, and listens on all.
        address=LOOPBACK,
        max_workers_per_node=1,
        provider=SlurmProvider(
            init_blocks=workers, min_blocks=workers, max_blocks=workers, exclusive=False
        ),
    )
    with parsl.load(parsl.Config(executors=[executor], usage_tracking=0)):
        yield _one_by_one(parsl.python_app(work.call))


@contextlib.contextmanager
def _submitit(workers, method):
    import submitit

    executor = submitit.SlurmExecutor("submitit-logs")
    # srun listens on every address.
    executor.update_parameters(array_parallelism=workers, use_srun=False)
    yield lambda function, items: [job.result() for job in executor.map_array(function, items)]


@contextlib.contextmanager
def _ipyparallel(workers, method):
    os.environ["IPYTHONDIR"] = os.path.abspath("ipython")
    import ipyparallel

    cluster = ipyparallel.Cluster(
        engines="slurm", n=workers, controller_ip=LOOPBACK, controller_location=LOOPBACK
    )
    # Its own template calls srun, which listens on every address.
    cluster.config.SlurmEngineSetLauncher.batch_template = (
        "#!/bin/sh\n#SBATCH --ntasks={n}\nfor _ in $(seq {n}); do {program_and_args} & done\nwait\n"
    )
    with cluster as client:
        if method == "submit":
            yield _one_by_one(client.load_balanced_view().apply)
        else:
            yield client[:].map_sync


@contextlib.contextmanager
def _ray(workers, method):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError(
            "Ray runs only in a network namespace that has nothing but loopback. "
            "`python -m benchmarks --peers ray` makes one."
        )
    home = Path("ray-home").resolve()
    home.mkdir(exist_ok=True)
    # Without this file, Ray asks the clouds' metadata services where it is, statistics or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        # On Linux too, this makes Ray use 127.0.0.1 rather than look for an address.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Ray's processes would write their titles over their environment, and lose the run's mark.
        SPT_NOENV="1",
    )
    import ray
    from ray.util.multiprocessing import Pool

    def one_by_one(function, items):
        return [result.get() for result in [pool.apply_async(function, (x,)) for x in items]]

    with (
        ray.init("local", num_cpus=workers, include_dashboard=False, _temp_dir=str(home)),
        Pool(workers) as pool,
    ):
        yield one_by_one if method == "submit" else _mapping(pool, method)


PEERS = {
    "drmaapool": functools.partial(_drmaapool, output="driver"),
    "first-release": _drmaapool,
    "multiprocessing": _multiprocessing,
    "joblib": _joblib,
    "dask-jobqueue": _dask_jobqueue,
    "dask.bag": _dask_bag,
    "parsl": _parsl,
    "submitit": _submitit,
    "ipyparallel": _ipyparallel,
    "ray": _ray,
}

MODULES = {
    "drmaapool": ["drmaapool", "distributed"],
    "first-release": ["drmaapool", "distributed"],
    "multiprocessing": ["multiprocessing.pool", "concurrent.futures.process"],
    "joblib": ["joblib"],
    "dask-jobqueue": ["dask_jobqueue", "distributed.cli.dask_worker"],
    "dask.bag": ["dask_jobqueue", "distributed.cli.dask_worker", "dask.bag"],
    "parsl": ["parsl", "parsl.executors.high_throughput.process_worker_pool"],
    "submitit": ["submitit"],
    "ipyparallel": ["ipyparallel.controller.app", "ipyparallel.engine.app"],
    "ray": ["ray.util.multiprocessing"],
}
"""What each tool's driver and workers import, to be compiled before anything is timed."""

if __name__ == "__main__":
    with PEERS[sys.argv[1]](1, "map") as run:
        if run(work.increment, [1]) == [2]:
            print("first result at", time.monotonic(), flush=True)
