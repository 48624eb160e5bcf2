"""How a dask cluster over ssh ends, and what it answers afterwards."""

import pytest

import drmaapool
from tests.systems import wait_until


@pytest.fixture(params=["Cluster", "Pool"])
def cluster(request, ssh_site, here):
    """A plain cluster or a pool's, with no workers."""
    with getattr(drmaapool, request.param)(ssh=ssh_site.alias) as opened:
        yield getattr(opened, "cluster", opened)


def test_its_client_shuts_it_down(cluster, ssh_site):
    with cluster.get_client() as client:
        client.shutdown()
    assert cluster.status.name == "closed"
    wait_until(lambda: not ssh_site.leftovers())
