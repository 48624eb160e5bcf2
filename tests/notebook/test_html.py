"""The plain HTML of reports, pools and clusters."""

import asyncio
import re
import shlex

import pytest

import drmaapool
from drmaapool import Resources, notebook
from drmaapool.jobs.job import Job
from drmaapool.pool.report import Escalation, ItemFailure, Report, ResourceUse, Stretch
from drmaapool.units import Size
from tests.notebook.pages import MARKUP, Page
from tests.routes import SLURM, on
from tests.scripts import run_script
from tests.systems import wait_until

T0 = 1_700_000_000


def job(id="7_1", state="done", reason="", host="n1", started=10, ended=100, workers=1):
    times = [None if when is None else T0 + when for when in (0, started, ended)]
    return Job(id, state, reason, host, workers, Resources(), *times, log="")


def report(jobs=(), timeline=(), failures=(), escalations=(), usage=()):
    return Report(5, len(failures), 0, failures, escalations, jobs, usage, timeline)


def stretch(start, end, job="7_1", function="fit", worker=0):
    return Stretch(job, worker, function, T0 + start, T0 + end, items=1)


def test_the_timeline_puts_waiting_and_work_where_they_were():
    work = [stretch(20, 50), stretch(50, 60), stretch(80, 90, function="plot")]
    page = Page(notebook.html(report([job()], work)))
    bars = [re.findall(r"M(\d+) [\d.]+H(\d+)", a["d"]) for a in page.attributes if "d" in a]
    _grid, queued, alive, fit, plot = bars
    assert (queued, alive) == ([("0", "100")], [("100", "1000")])
    assert (fit, plot) == ([("200", "600")], [("800", "900")])
    assert "queued for 10 s fit: 2 items plot: 1 item" in page.text


@pytest.mark.parametrize(
    "jobs",
    [
        [],
        [job(started=0, ended=0)],
        [job(state="pending", host=None, started=None, ended=None)],
        [job(state="failed", host=None, started=None)],
    ],
    ids=["no job", "no time", "queued for years", "never started"],
)
def test_a_report_without_work_is_drawn(jobs):
    page = Page(notebook.html(report(jobs)))
    assert "5 items done" in page.text
    assert ("svg" in page.tags) == bool(jobs)
    assert len(page.tags) < 50


def test_a_huge_report_stays_small_and_counts_everything():
    jobs = [job(f"7_{i}", "failed", f"reason {i}") for i in range(5000)]
    work = [stretch(i % 90, i % 90 + 0.1, f"7_{i // 2}", f"f{i % 50}") for i in range(10_000)]
    failures = [ItemFailure(i, "x" * 10_000, "7_1", "n1", OSError("y" * 9999)) for i in range(500)]
    html = notebook.html(report(jobs, work, failures))
    assert len(html) < 150_000
    for fact in ("160 of 5,000 jobs", "4,997 failed for other reasons", "and 490 more"):
        assert fact in Page(html).text


def test_a_report_says_what_was_used():
    use = ResourceUse(Resources(cpus=4, memory="2GB"), 300 * 1024**2, 10.0, 15.0)
    steps = [Escalation(i, Size(1024**3), Size(2 * 1024**3)) for i in range(2)]
    text = Page(report([job()], escalations=steps, usage=[use])._repr_html_()).text
    assert "2 items ran out of 1GB and got 2GB" in text
    assert "300MB of its 2GB, and 1.50 of 4 CPUs" in text


def test_text_from_jobs_stays_text():
    odd = job(MARKUP, "failed", MARKUP, MARKUP)
    error = ValueError(f"\x1b[31m{MARKUP}\x1b[0m \udcff\0")
    failure = ItemFailure(0, "<img>", MARKUP, MARKUP, error)
    html = notebook.html(report([odd], [stretch(20, 30, MARKUP, MARKUP)], [failure]))
    page = Page(html.encode().decode())
    assert "img" not in page.tags
    assert not any("id" in attributes for attributes in page.attributes)
    assert f"ValueError: {MARKUP} \ufffd\ufffd" in page.text


@pytest.mark.compat
def test_showing_a_pool_starts_nothing(here):
    script = """
        import sys, drmaapool
        with drmaapool.Pool(3, backend="local", memory="1GB") as pool:
            print(pool._repr_html_())
            assert "drmaapool.cluster.scheduler" not in sys.modules
            assert not {"bokeh", "ipywidgets", "IPython"} & set(sys.modules)
    """
    text = Page(run_script(here, script).stdout).text
    assert "Pool local · 1GB 0 workers · adapts from 0 to 3" in text


@pytest.mark.compat
def test_an_executor_and_its_cluster_show_the_same_work(here):
    with drmaapool.Executor(1, backend="local") as executor:
        assert executor.submit(abs, -1).result() == 1
        for shown in (executor, executor.cluster):
            text = Page(shown._repr_html_()).text
            assert "1 worker" in text
            assert "1 running" in text
        links = [a["href"] for a in Page(executor._repr_html_()).attributes if "href" in a]
        assert links == [executor.cluster.dashboard_link]
        wait_until(lambda: "abs 1 of 1 done" in Page(executor._repr_html_()).text)
    assert "closed" in Page(executor._repr_html_()).text


def test_an_asynchronous_cluster_shows_before_and_after_its_start(here):
    async def main():
        cluster = drmaapool.Cluster(backend="local", asynchronous=True)
        assert "has not started" in Page(cluster._repr_html_()).text
        async with cluster:
            cluster.adapt(maximum=5)
            assert "0 workers · adapts from 0 to 5" in Page(cluster._repr_html_()).text

    asyncio.run(main())


def test_a_failed_job_shows_its_log_and_the_error(here):
    prologue = [f"echo {shlex.quote(MARKUP)}", "exit 3"]
    with drmaapool.Cluster(1, backend="local", prologue=prologue) as cluster:
        with pytest.raises(drmaapool.WorkerStartError):
            cluster.wait_for_workers(1)
        assert "ended before their worker connected" in Page(cluster._repr_html_()).text
    page = Page(cluster._repr_html_())
    assert "3 failed exited with status 3" in page.text
    assert f"Log of failed job {cluster.jobs()[-1].id}{MARKUP}" in page.text
    assert "img" not in page.tags


@on(SLURM)
def test_waiting_jobs_show_the_queue_s_reason(here, route):
    with drmaapool.Pool(2, native=route.hold, **route.options) as pool:
        pool.map_async(abs, [1, 2])
        wait_until(lambda: "2 pending JobHeldUser" in Page(pool._repr_html_()).text)
        assert "abs 0 of 2" in Page(pool._repr_html_()).text
