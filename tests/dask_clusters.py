"""dask clusters that are not drmaapool's, on loopback. Each gives a value for ``cluster=``."""

import contextlib
import json
import subprocess
import sys

from tests.routes import SLURM
from tests.systems import wait_until

LOOPBACK = "127.0.0.1"
ON_LOOPBACK = ["--host", LOOPBACK, "--dashboard-address", f"{LOOPBACK}:0", "--no-dashboard"]


def local_cluster(workers=2, threads=1, **options):
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=threads,
        host=LOOPBACK if options.get("processes", True) else None,
        dashboard_address=f"{LOOPBACK}:0",
        worker_dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        **options,
    )


@contextlib.contextmanager
def dask_command(*words, python=(sys.executable, "-m", "dask"), stdout=None):
    command = [*python, *words, *ON_LOOPBACK]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def scheduler_by_command(folder, **options):
    path = folder / "scheduler.json"
    with dask_command("scheduler", "--port", "0", "--scheduler-file", path, **options):
        wait_until(lambda: path.exists() and path.read_text().endswith("}"))
        yield json.loads(path.read_text())["address"]


def worker_by_command(address, *words, **options):
    return dask_command("worker", address, "--nthreads", "1", "--no-nanny", *words, **options)


@contextlib.contextmanager
def by_commands(folder):
    with (
        scheduler_by_command(folder) as address,
        worker_by_command(address),
        worker_by_command(address),
    ):
        yield address


@contextlib.contextmanager
def local_client(folder):
    from distributed import Client

    with local_cluster() as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def jobqueue_on_slurm(folder):
    SLURM.require()
    from dask_jobqueue import SLURMCluster

    return SLURMCluster(
        n_workers=2,
        cores=1,
        memory="2GB",
        log_directory=folder,
        local_directory=folder,
        scheduler_options={
            "host": LOOPBACK,
            "dashboard": False,
            "dashboard_address": f"{LOOPBACK}:0",
        },
        worker_extra_args=ON_LOOPBACK,
    )


CLUSTERS = {
    "LocalCluster": local_client,
    "dask-commands": by_commands,
    "SLURMCluster": jobqueue_on_slurm,
}
