"""How a dask cluster over ssh ends, and what it answers without a connection."""

import pytest

import drmaapool
from tests.systems import wait_until


def test_its_client_shuts_it_down(ssh_site, here):
    with drmaapool.Cluster(ssh=ssh_site.alias) as cluster, cluster.get_client() as client:
        client.shutdown()
        assert cluster.status.name == "closed"
        wait_until(lambda: not ssh_site.leftovers())
        cluster.scale(0)
        with pytest.raises(RuntimeError, match="closed"):
            cluster.scale(1)


@pytest.mark.parametrize("kind", ["Cluster", "Pool"])
def test_it_closes_with_its_scheduler_and_so_does_its_client(ssh_site, here, kind):
    with getattr(drmaapool, kind)(ssh=ssh_site.alias) as opened:
        cluster = getattr(opened, "cluster", opened)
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


def test_logs_are_chosen_alike_with_and_without_a_connection(ssh_site, here):
    proxy = ssh_site.proxy()
    with drmaapool.Cluster(2, ssh=ssh_site.alias) as cluster:
        cluster.wait_for_workers(2, timeout=120)
        address, worker = wait_until(lambda: [*cluster.scheduler_info["workers"].items()])[0]

        def check():
            assert list(cluster.get_logs(True, False, None)) == ["Cluster"]
            for chosen in address, [worker["name"]]:
                assert list(cluster.get_logs(False, False, chosen)) == [worker["name"]]

        check()
        proxy.cut()
        wait_until(lambda: cluster.status_report().problems)
        check()
        proxy.restore()
    assert list(cluster.get_logs(False, False, [worker["name"]])) == [worker["name"]]
