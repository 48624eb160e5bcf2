"""What the tests of Cluster share."""

import contextlib
import time
from pathlib import Path

import drmaapool

IDLE = "exec sleep 600"
"""A prologue for jobs that run, cost nothing and never connect."""


@contextlib.contextmanager
def connected(n_workers=0, **options):
    with drmaapool.Cluster(n_workers, **options) as cluster, cluster.get_client() as client:
        yield cluster, client


def ids(cluster, *states):
    """The cluster's jobs in these states, or all."""
    return [job.id for job in cluster.jobs() if not states or job.state in states]


def alive(cluster):
    return ids(cluster, "pending", "running")


def submissions(cluster):
    return cluster.get_logs(scheduler=False, workers=False)["Cluster"].count("Submitted")


def gated(folder, name):
    """A task that notes each of its starts, and ends once the folder has a file `open`."""
    with open(Path(folder, f"began-{name}"), "a") as file:
        file.write("x")
    while not Path(folder, "open").exists():
        time.sleep(0.02)
    return name
