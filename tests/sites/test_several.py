"""One pool over several sites on this machine."""

import collections
import json
import os
import time
from pathlib import Path

import pytest

import drmaapool
from drmaapool import Resources, notebook
from drmaapool.backends.local import Local
from drmaapool.cli import main
from drmaapool.sites.several import opening
from drmaapool.sites.shared import SharedCluster
from tests.cli.running import COMMAND, running
from tests.dask_clusters import local_cluster, scheduler_by_command, worker_by_command
from tests.notebook.pages import Page
from tests.pool.functions import note, notes, square, wait_for
from tests.routes import LOCAL, SGE, SLURM
from tests.sites.test_shared_cluster import WITHOUT
from tests.systems import wait_until

GB = 1024**3


def held_until_go(item):
    """Say where it runs, and end when the file `go` exists."""
    site = os.environ.get("SITE", "dask")
    note("started", f"{site} {item}")
    wait_for("go")
    if item == "bad":
        raise ValueError(item)
    return site, item


def where(seconds):
    time.sleep(seconds)
    return os.environ["SITE"], drmaapool.job_info().memory


def local(name, **options):
    return {"backend": "local", "processes": 1, "env": {"SITE": name}, **options}


def batch(route, name, **options):
    return {**route.require().options, "env": {"SITE": name}, **options}


def sites_started(here):
    return collections.Counter(line.split()[0] for line in notes(here / "started"))


def own_ids(jobs, site):
    return [job.id.removeprefix(f"{site}:") for job in jobs if job.site == site]


def states(pool, site):
    return [job.state for job in pool.status().jobs if job.site == site]


def site_of(status, name):
    return next(site for site in status.sites if site.name == name)


def test_one_map_runs_on_slurm_grid_engine_and_this_machine(here, caplog, capfd):
    sites = {
        "uni": batch(SLURM, "uni", processes=2, memory="1GB"),
        "national": batch(SGE, "national", processes=1, account="physics"),
        "laptop": local("laptop"),
        "held": batch(SLURM, "held", native=SLURM.hold),
        "strict": batch(SLURM, "strict", queue="nowhere"),
        "absent": {"backend": "lsf"},
    }
    items = [*range(30), "bad"]
    with drmaapool.Pool(5, sites=sites, walltime="20min", log_dir="logs") as pool:
        result = pool.map_async(held_until_go, items, chunksize=1, errors="return")
        wait_until(lambda: sites_started(here) == {"uni": 2, "national": 1, "laptop": 1}, 150)
        # The one place that is left stays asked for, wherever there may be room.
        wait_until(lambda: states(pool, "held").count("pending") == 1)
        wait_until(lambda: site_of(pool.status(), "strict").left_out)
        status = pool.status()
        assert [site.workers for site in status.sites] == [2, 1, 1, 0, 0, 0]
        assert [site.state for site in status.sites] == [*["open"] * 5, "down"]
        assert sorted(each.host.partition(":")[0] for each in status.running) == sorted(
            sites_started(here).elements()
        )
        at_uni = SLURM.recorded(own_ids(status.jobs, "uni")[0])
        at_national = SGE.recorded(own_ids(status.jobs, "national")[0])
        assert GB <= at_uni["memory"] < 2 * GB
        assert (at_national["memory"], at_national["account"]) == (None, "physics")
        assert at_uni["walltime"] == at_national["walltime"] == 1200
        for words in ("2 running at uni", "1 pending at held", "strict: Slurm refused"):
            assert words in Page(pool._repr_html_()).text
        wait_until(lambda: "held: Jobs pending: 1 (JobHeldUser" in repr(pool.status()))
        pool.resize(4)
        wait_until(lambda: not SLURM.live(own_ids(pool.status().jobs, "held")))
        (here / "go").touch()
        *good, bad = result.get(120)
    assert [item for _, item in good] == items[:-1]
    assert len(notes(here / "started")) == len(items)
    report = drmaapool.load_report(pool.report().run.name)
    (failure,) = report.failures
    assert failure.job.partition(":")[0] in ("uni", "national", "laptop")
    assert f"in job {failure.job} on {failure.host}" in str(bad.__cause__)
    assert report.sites == pool.report().sites
    assert own_ids(report.jobs, "uni") == own_ids(pool.report().jobs, "uni") != []
    assert {use.asked.memory for use in report.usage} == {GB, None}
    for text in (repr(report), Page(notebook.html(report)).text):
        assert "Site uni (slurm)" in text
        assert "left out: Slurm refused" in text
    for name in ("strict", "absent"):
        assert caplog.text.count(f"{name} is left out: ") == 1
    assert main(["logs", report.run.name, "--job", failure.job]) == 0
    for name, route in {"uni": SLURM, "held": SLURM, "national": SGE, "laptop": LOCAL}.items():
        assert not route.live(own_ids(report.jobs, name))
    assert not os.listdir(here / "shared")


def test_with_no_site_left_the_error_has_each_ones_reason(here):
    with pytest.raises(drmaapool.ConfigError, match=r"(?s)lsf: .*bsub.*\n  odd: .*no backend"):
        drmaapool.Pool(sites={"lsf": "lsf", "odd": {"backend": "odd"}})
    assert list(here.rglob("*")) == [here / "shared"]
    sites = {"uni": batch(SLURM, "uni", queue="nowhere"), "laptop": local("laptop"), "lsf": "lsf"}
    with drmaapool.Executor(2, sites=sites, walltime="1h") as executor:
        with pytest.raises(drmaapool.ConfigError, match=r"(?s)uni: .*`walltime`.*laptop: "):
            executor.submit(drmaapool.resources(duration="2h")(square), 2)
        error = executor.submit(drmaapool.resources(cpus=9999)(square), 2).exception(120)
        assert isinstance(error, drmaapool.Error)
        for words in ("No site is left", "uni: Slurm refused", "than its machine has", "lsf: "):
            assert words in str(error)
        assert executor.submit(square, 3).result(120) == 9
        with pytest.raises(drmaapool.ConfigError, match="no one dask cluster"):
            _ = executor.cluster


def test_a_call_runs_where_it_fits_and_has_that_sites_options(here, caplog):
    sites = {
        "short": batch(SLURM, "short", queue=SLURM.short_queue, processes=1),
        "laptop": local("laptop", memory="300MB"),
    }
    with drmaapool.Pool(2, sites=sites) as pool:
        # Only a job that has started shows that its queue allows a minute.
        both = pool.map_async(where, [0], resources=Resources(gpus=1, duration="5min"))
        with pytest.raises(drmaapool.Error, match=r"(?s)short: .*walltime of.*laptop: .*GPUs"):
            both.get(120)
        wait_until(lambda: "laptop is left out: Resources(memory='300MB', gpus=1)" in caplog.text)
        long = drmaapool.resources(memory="200MB", duration="5min")(where)
        ((site, larger),) = set(pool.map(long, [0] * 4))
        ((_, smaller),) = set(pool.map(long, [0], resources=Resources(memory="100MB")))
        assert (site, larger - smaller) == ("laptop", 200 * 1024**2)


def test_maps_whose_shapes_are_the_same_at_a_site_share_its_workers(here):
    sites = {"laptop": local("laptop", memory="300MB"), "down": {"backend": "lsf"}}
    with drmaapool.Pool(2, sites=sites) as pool:
        endless = pool.imap(drmaapool.resources(memory="100MB")(where), [0.01] * 100_000)
        next(endless)
        assert pool.apply_async(drmaapool.resources(memory="200MB")(square), [3]).get(60) == 9
        assert len(pool.status().jobs) == 1


def test_the_items_of_a_site_that_ends_go_to_the_others(here, caplog):
    with local_cluster(1, threads=2) as cluster:
        sites = [{"cluster": cluster, "processes": 1}, local("local")]
        with drmaapool.Pool(3, sites=sites, retries=0) as pool:
            result = pool.map_async(held_until_go, range(6), chunksize=1)
            wait_until(lambda: sites_started(here) == {"dask": 1, "local": 1})
            cluster.close()
            wait_until(lambda: site_of(pool.status(), "dask").state == "down")
            (here / "go").touch()
            assert result.get(120) == [("local", item) for item in range(6)]
            wait_until(lambda: "dask is left out: " in caplog.text)


def fails_once(item):
    note("tries", item)
    if len(notes(Path("tries"))) == 1:
        raise OSError
    return item


def test_no_retry_waits_for_dask_workers_that_can_run_nothing(here):
    late = local("local", prologue="until [ -e start ]; do sleep 0.1; done")
    with (
        scheduler_by_command(here) as address,
        worker_by_command(address, python=WITHOUT),
        drmaapool.Pool(2, sites=[{"cluster": address}, late], retries=1) as pool,
    ):
        result = pool.map_async(fails_once, [1])
        (reason,) = wait_until(lambda: site_of(pool.status(), "dask").left_out)
        assert "does not have drmaapool" in reason
        (here / "start").touch()
        assert result.get(60) == [1]


@pytest.mark.parametrize("how", ["by address", "restarted"])
def test_a_dask_cluster_that_adapts_grows_from_no_workers(how):
    with local_cluster(0, processes=False) as cluster, cluster.get_client() as client:
        cluster.adapt(maximum=0)
        given = cluster.scheduler_address if how == "by address" else cluster
        with drmaapool.Pool(sites=[{"cluster": given}]) as pool:
            result = pool.map_async(abs, [-1])
            if how == "restarted":
                wait_until(lambda: cluster.scheduler.tasks)
                client.restart()
            cluster.adapt(maximum=1, interval="100ms")
            assert result.get(30) == [1]


def test_items_that_another_site_runs_are_not_said_to_wait_for_dask_workers(here, caplog):
    with (
        local_cluster(1, processes=False) as cluster,
        drmaapool.Pool(2, sites=[{"cluster": cluster}, local("local", gpus=1)]) as pool,
    ):
        assert pool.map(abs, [-1], resources=Resources(gpus=1)) == [1]
    assert "no dask worker has the resources" in caplog.text
    assert "Items wait" not in caplog.text


def test_a_dask_cluster_that_joins_late_runs_no_call_that_needs_a_job(here, monkeypatch):
    def start_late(site, owner=None):
        wait_for("answer")
        start(site, owner)

    start = SharedCluster.start
    monkeypatch.setattr(SharedCluster, "start", start_late)
    monkeypatch.setattr(opening, "_GRACE", 0.1)
    with (
        local_cluster(1, threads=2) as cluster,
        drmaapool.Pool(3, sites=[{"cluster": cluster}, local("local")]) as pool,
    ):
        with_env = drmaapool.resources(env={"A": "a"})(held_until_go)
        result = pool.map_async(with_env, range(4), chunksize=1)
        wait_until(lambda: sites_started(here) == {"local": 1})
        (here / "answer").touch()
        wait_until(lambda: site_of(pool.status(), "dask").left_out)
        assert pool.apply_async(square, [3]).get(60) == 9
        (here / "go").touch()
        assert result.get(120) == [("local", item) for item in range(4)]


def needs_a_file_of_the_laptop(item):
    if held_until_go(item)[0] != "laptop":
        raise FileNotFoundError("table.csv")
    time.sleep(0.05)
    return item


def test_a_failed_item_runs_again_at_another_site_rather_than_on_another_host(here):
    own_host = "export SLURMD_NODENAME=host$SLURM_JOB_ID"
    sites = {"uni": batch(SLURM, "uni", processes=2, prologue=own_host), "laptop": local("laptop")}
    with drmaapool.Pool(3, sites=sites, retries=1) as pool:
        result = pool.map_async(needs_a_file_of_the_laptop, range(20), chunksize=1)
        wait_until(lambda: sites_started(here) == {"uni": 2, "laptop": 1}, 150)
        assert len({each.host for each in pool.status().running}) == 3
        (here / "go").touch()
        assert result.get(120) == list(range(20))


def test_the_doctor_tries_each_site_with_its_options(here, capfd, monkeypatch):
    (here / "drmaapool.yaml").write_text(
        "drmaapool: {backend: local, prologue: [exit 3], profile: all, profiles: {"
        "all: {sites: {bad: {}, good: {prologue: null, env: {A: a}}}, env: {B: b}}}}"
    )
    monkeypatch.setenv("DASK_CONFIG", str(here))
    assert main(["doctor", "--json"]) == 1
    report = json.loads(capfd.readouterr().out)
    bad, good = report["sites"].values()
    assert (report["ok"], bad["ok"], good["ok"]) == (False, False, True)
    assert [step["name"] for step in bad["steps"] if step["ok"] is False] == ["prologue"]
    assert sorted(good["settings"]["env"]["value"]) == ["A", "B"]


def test_commands_find_a_pool_whose_sites_have_a_shared_dir(here, capfd, monkeypatch):
    (here / "drmaapool.yaml").write_text(
        f"drmaapool: {{profiles: {{all: {{sites: [local], shared_dir: {here}/other}}}}}}"
    )
    monkeypatch.setenv("DASK_CONFIG", str(here))
    monkeypatch.delenv("DRMAAPOOL_SHARED_DIR")
    with drmaapool.Pool(1, profile="all") as pool:
        monkeypatch.setenv("DRMAAPOOL_SITES", "local")
        for flag in ("--profile=all", "--shared-dir=other"):
            assert main(["jobs", flag]) == 0
            assert f"{pool.report().run.name} on local" in capfd.readouterr().out


class Hanging(Local):
    def capacity(self):
        wait_for("answer")
        return super().capacity()


def test_a_site_that_is_slow_to_open_holds_up_no_other_and_joins_later(here, monkeypatch):
    monkeypatch.setattr(opening, "_GRACE", 0.1)
    sites = {"slow": local("slow", backend=Hanging()), "quick": local("quick")}
    with drmaapool.Pool(2, sites=sites) as pool:
        result = pool.map_async(held_until_go, range(4), chunksize=1)
        wait_until(lambda: sites_started(here) == {"quick": 1})
        assert "slow: It has yet to answer." in pool.status().waiting
        assert "slow: It has yet to answer." in Page(pool._repr_html_()).text
        (here / "answer").touch()
        wait_until(lambda: sites_started(here) == {"quick": 1, "slow": 1})
        (here / "go").touch()
        assert {site for site, _ in result.get(120)} == {"quick", "slow"}
    assert {path.name for path in here.rglob("*")} == {"shared", "started", "answer", "go"}


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_the_command_line_sees_one_pool(here, monkeypatch, capfd, ending):
    def say(*words):
        assert main(words) == 0
        return capfd.readouterr().out

    def pool_with(workers, ceiling):
        pools = json.loads(say("jobs", "--json"))["pools"]
        return [p for p in pools if (p["workers"], p["max_workers"]) == (workers, ceiling)]

    profile = "{backend: local, processes: 1}"
    (here / "dask").mkdir()
    (here / "dask/drmaapool.yaml").write_text(f"drmaapool: {{profiles: {{a: {profile}}}}}")
    monkeypatch.setenv("DASK_CONFIG", str(here / "dask"))
    command = "echo {}; until [ -e go ]; do sleep 0.1; done"
    with running(*COMMAND, "map", "--sites=a,local", "-P1", command, *"123456") as driver:
        wait_until(lambda: pool_with(1, 1))
        assert "the ceiling is now 2" in say("resize", "2")
        (pool,) = wait_until(lambda: [p for p in pool_with(2, 2) if len(p["running"]) == 2])
        assert len(json.loads(say("jobs", "--json"))["pools"]) == 1
        assert f"{pool['name']} on a, local" in say("jobs")
        assert "site:    a (local): " in say("jobs")
        jobs = [job["id"].split(":") for job in pool["jobs"]]
        assert {site for site, _ in jobs} <= {"a", "local"}
        if ending == "kill":
            driver.kill()
        else:
            assert "is stopping" in say("stop")
            (here / "go").touch()
            assert "stopped by `drmaapool stop`" in driver.communicate(timeout=120)[1]
    wait_until(lambda: not (os.listdir(here / "shared") or LOCAL.live([job for _, job in jobs])))
    wait_until(lambda: not list(here.glob("drmaapool-logs/*")))
