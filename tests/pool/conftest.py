import pytest

import drmaapool


@pytest.fixture(scope="package")
def pool():
    """Two warm local workers, for the tests that leave a pool as they found it."""
    with drmaapool.Pool(2, backend="local", idle_timeout="1h") as pool:
        pool.cluster.scale(2)
        pool.cluster.wait_for_workers(2)
        yield pool


@pytest.fixture(scope="module")
def executor():
    with drmaapool.Executor(1, backend="local") as executor:
        yield executor


@pytest.fixture
def impatient():
    """Pools take a job for dead after ten silent seconds."""
    import dask.distributed

    with dask.config.set({"distributed.scheduler.worker-ttl": "10s"}):
        yield
