"""Many jobs' dask workers in one process, with sleeps in place of runners.

    python -m benchmarks.load FOLDER JOB_ID...

All but the runners is what a job really runs: the call to the driver, TLS, the channel, dask's
worker and the shifts. Each takes the id of a job that the pool has submitted, and that is held in
the queue.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import resource
import sys
import time

import dask

from drmaapool import JobInfo
from drmaapool.jobs.spec import JobSpec
from drmaapool.protocol.messages import Results, Usage
from drmaapool.protocol.packing import unpack
from drmaapool.worker.agent import Agent, import_dask
from drmaapool.worker.pool_job import PoolJob


class SleepingWorker:
    """Takes a batch of ``partial(work.sleep_for, seconds)``, and sleeps for all its items."""

    busy = False

    async def run(self, batch, items, functions, values, channel, shipped):
        _, function = pickle.loads(functions[batch.functions[0]][1])
        seconds = len(unpack(items)) * function.args[0]
        await asyncio.sleep(seconds)
        results = pickle.dumps([1] * batch.size)
        usage = Usage(seconds, 0.0, 0)
        channel.post(Results(batch.id, [(batch.size, len(results), 0)], {}, usage), [results])

    async def close(self):
        pass


class SleepingJob(PoolJob):
    def make_worker(self, index):
        return SleepingWorker()


async def serve(spec, ids):
    agents = []
    for job_id in ids:
        job = JobInfo("slurm", job_id, host=f"node-{job_id}")
        began = time.monotonic()
        workers = SleepingJob(spec, job, began)
        agents.append(asyncio.ensure_future(Agent(spec, job, workers, began).serve()))
        # One at a time. Started together, they would hold each other up past dask's time limits.
        ready = asyncio.ensure_future(workers.ready.wait())
        await asyncio.wait([ready, agents[-1]], return_when=asyncio.FIRST_COMPLETED)
        if agents[-1].done():
            sys.exit(f"Job {job_id} ended with status {agents[-1].result()} before it was ready.")
    # A real job's collector goes over its own objects only, and not those of hundreds of jobs.
    gc.freeze()
    gc.set_threshold(100_000)
    await asyncio.gather(*agents)
    os._exit(0)  # As a job does.


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    spec = JobSpec.read(os.path.join(sys.argv[1], "spec-1.json"))
    import_dask(spec)
    # Each dask worker would count the open files of all the others every few seconds.
    dask.config.set({"distributed.admin.system-monitor.interval": "1h"})
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        asyncio.run(serve(spec, sys.argv[2:]))
