"""Each tool as a context manager that gives ``run(function, items) -> results``.

With ``separately``, each item is a call of its own. Every tool has its default settings, but for
those that keep it on 127.0.0.1. ``python -m benchmarks.peers NAME`` prints when it got a result.
"""

import contextlib
import os
import sys
import time

from benchmarks import work

LOOPBACK = "127.0.0.1"


def _one_by_one(submit):
    return lambda function, items: [f.result() for f in [submit(function, item) for item in items]]


@contextlib.contextmanager
def _drmaapool(workers, separately):
    import drmaapool

    kind = drmaapool.Executor if separately else drmaapool.Pool
    with kind(workers, backend="slurm", host=LOOPBACK, shared_dir="shared") as pool:
        yield _one_by_one(pool.submit) if separately else pool.map


@contextlib.contextmanager
def _multiprocessing(workers, separately):
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import Pool

    with (ProcessPoolExecutor if separately else Pool)(workers) as pool:
        yield _one_by_one(pool.submit) if separately else pool.map


@contextlib.contextmanager
def _joblib(workers, separately):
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
def _dask_jobqueue(workers, separately):
    with _dask_client(workers) as client:

        def run(function, items):
            if separately:
                return client.gather([client.submit(function, item, pure=False) for item in items])
            return client.gather(client.map(function, items, pure=False))

        yield run


@contextlib.contextmanager
def _dask_bag(workers, separately):
    import dask.bag

    with _dask_client(workers):
        yield lambda function, items: dask.bag.from_sequence(items).map(function).compute()


@contextlib.contextmanager
def _parsl(workers, separately):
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
def _submitit(workers, separately):
    import submitit

    executor = submitit.SlurmExecutor("submitit-logs")
    # srun listens on every address.
    executor.update_parameters(array_parallelism=workers, use_srun=False)
    yield lambda function, items: [job.result() for job in executor.map_array(function, items)]


@contextlib.contextmanager
def _ipyparallel(workers, separately):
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
        yield _one_by_one(client.load_balanced_view().apply) if separately else client[:].map_sync


PEERS = {
    "drmaapool": _drmaapool,
    "multiprocessing": _multiprocessing,
    "joblib": _joblib,
    "dask-jobqueue": _dask_jobqueue,
    "dask.bag": _dask_bag,
    "parsl": _parsl,
    "submitit": _submitit,
    "ipyparallel": _ipyparallel,
}

MODULES = {
    "drmaapool": ["drmaapool.pool.cluster", "drmaapool.worker.agent", "drmaapool.submit.helper"],
    "multiprocessing": ["multiprocessing.pool", "concurrent.futures.process"],
    "joblib": ["joblib"],
    "dask-jobqueue": ["dask_jobqueue", "distributed.cli.dask_worker"],
    "dask.bag": ["dask_jobqueue", "distributed.cli.dask_worker", "dask.bag"],
    "parsl": ["parsl", "parsl.executors.high_throughput.process_worker_pool"],
    "submitit": ["submitit"],
    "ipyparallel": ["ipyparallel.controller.app", "ipyparallel.engine.app"],
}
"""What each tool's driver and workers import, to be compiled before anything is timed."""

if __name__ == "__main__":
    with PEERS[sys.argv[1]](1, False) as run:
        if run(work.increment, [1]) == [2]:
            print("first result at", time.monotonic(), flush=True)
