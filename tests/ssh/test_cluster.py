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


def test_it_closes_with_its_scheduler_and_so_does_its_client(cluster, ssh_site, here):
    cluster.write_connection_file("cluster.json")
    with cluster.get_client() as client, drmaapool.connect("cluster.json") as guest:
        guest.shutdown()
        wait_until(lambda: cluster.status.name == client.status == "closed", 20)
    wait_until(lambda: not (here / "cluster.json").exists() and not ssh_site.leftovers())


def test_a_pool_s_cluster_is_first_used_during_a_break(ssh_site, here):
    proxy = ssh_site.proxy()
    with drmaapool.Pool(1, ssh=ssh_site.alias) as pool:
        pool.apply(abs, (1,))
        proxy.cut()
        wait_until(lambda: pool.status().problems)
        assert "being dialled again" in pool._repr_html_()
        cluster = pool.cluster
        proxy.restore()
        wait_until(lambda: cluster.observed)
        with cluster.get_client() as client:
            assert client.submit(abs, -1).result(60) == 1


def test_a_pool_s_cluster_is_first_used_after_the_end(ssh_site, here):
    with drmaapool.Pool(1, ssh=ssh_site.alias, log_dir="logs") as pool:
        pool.apply(print, ("said at the site",))
    cluster = pool.cluster
    assert cluster.status.name == "closed"
    [job] = cluster.jobs()
    assert "said at the site" in cluster.get_logs()[job.id]
    cluster.close()
