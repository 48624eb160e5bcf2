"""The panel, the bar and the form in a browser. One test a server, since starting is dear."""

import functools
import re
import shlex

import pytest

from tests.notebook.lab import chromium, open_notebook
from tests.notebook.pages import MARKUP
from tests.routes import SGE, SLURM, on
from tests.systems import wait_until

HUB = "/user/ada/"
ON_DEMAND = "/node/n1.example.org/8888/"
STILL = "A still picture"
FITS = """area => [...area.querySelectorAll(".dp-maps .dp-number")].every(
    count => count.getBoundingClientRect().right <= area.getBoundingClientRect().right)"""

PRELUDE = """\
import pathlib, time
import drmaapool

def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.1)
"""

CELLS = {
    "prelude": PRELUDE
    + """
def fit(star):
    if star >= 12:
        wait_for("go")
    if star == 119:
        wait_for("end")
    time.sleep(0.02)
    if star == 3:
        print("fitting star", star)
    if star == 7:
        raise ValueError(MARKUP)

def slow(_):
    time.sleep(1)""".replace("MARKUP", repr(MARKUP)),
    "pool": """\
pool = drmaapool.Pool(2, backend="slurm", memory="1GB", walltime="30min", idle_timeout="1h")
pool""",
    "early": "early = pool.map_async(wait_for, ['early'])",
    "map": "results = pool.map(fit, range(120), chunksize=1, errors='return')",
    "report": "pool.report()",
    "rate": "pool.map(slow, range(600))",
    "broken": """\
broken = drmaapool.Pool(2, backend="slurm", prologue=PROLOGUE)
display(broken)
broken.map(abs, [1, 2])""".replace("PROLOGUE", repr([f"echo {shlex.quote(MARKUP)}", "exit 3"])),
    "form": "from drmaapool.notebook import form\n\nchoice = form(backend='local')\nchoice",
    "gather": """\
client = choice.cluster.get_client()
client.gather(client.map(wait_for, ["gathered"]));""",
    "jobs": "print('ids:', *[job.id for job in choice.cluster.jobs() if job.state == 'running'])",
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@on(SLURM)
@pytest.mark.timeout(600)
def test_jupyterlab_as_on_jupyterhub(browser, jupyter, route):
    with open_notebook(browser, jupyter, CELLS, app="jupyterlab", base_url=HUB) as lab:
        lab.run("prelude")
        scale_before_the_bar_shows(lab, jupyter)
        steer_a_blocking_map(lab, jupyter)
        read_the_rate_and_lose_a_job(lab, route)
        run_the_pool_s_cell_again(lab, route)
        read_a_failed_job_s_log(lab)
        fill_in_the_form(lab)
        ids = steer_a_blocking_gather(lab, jupyter)
        assert [route.recorded(job)["queue"] for job in ids] == ["multi", "multi"]
        assert route.recorded(ids[0])["walltime"] == 1200
        restart_and_reopen(lab)
        wait_until(lambda: not route.live(ids))
        assert lab.page.title() != "ran"


@on(SGE)
@pytest.mark.timeout(400)
def test_notebook_7_as_on_open_ondemand(browser, jupyter, route):
    with open_notebook(browser, jupyter, CELLS, app="notebook", base_url=ON_DEMAND) as lab:
        lab.run("prelude")
        form, panel = cards(lab.run("form"), 2)
        form.get_by_label("Backend").select_option("sge")
        form.get_by_role("combobox", name="Queue").select_option("all.q")
        enter(form.get_by_label("Walltime"), "20min")
        press(form, "Start")
        ids = steer_a_blocking_gather(lab, jupyter)
        assert route.recorded(ids[0])["walltime"] == 1200
        open_the_dashboard(lab, panel, ON_DEMAND, ids[0])

        output = lab.run("form")
        expect(output).to_contain_text("From an earlier run")
        expect(cards(output, 2)[1]).to_contain_text("2 running")
        press(output, "Close")
        wait_until(lambda: not route.live(ids))


def expect(subject):
    from playwright import sync_api

    return sync_api.expect(subject)


def cards(output, count):
    return [output.locator(".dp-card:visible").nth(i) for i in range(count)]


def card(output):
    return cards(output, 1)[0]


def press(area, name):
    area.get_by_role("button", name=name, exact=True).click()


def enter(field, text):
    field.fill(text)
    field.blur()


def numbers(panel):
    return [panel.locator("input").nth(i) for i in range(3)]


def scale(panel, count):
    enter(numbers(panel)[0], str(count))
    press(panel, "Scale")


def adapt(panel, *bounds):
    for box, value in zip(numbers(panel)[1:], bounds, strict=True):
        enter(box, str(value))
    press(panel, "Adapt")


def job_ids(panel, state):
    row = panel.locator(".dp-jobs .dp-row", has=panel.page.locator(f".dp-dot.dp-{state}"))
    return ", ".join(row.locator(".dp-code").all_inner_texts()).split(", ")


def open_the_dashboard(lab, panel, base_url, job):
    press(panel, "Dashboard")
    link = panel.get_by_role("link")
    expect(link).to_have_attribute("href", re.compile(rf"^{base_url}proxy/\d+/status$"))
    with lab.page.expect_popup() as opened:
        link.click()
    # The plots, and the worker in them, come over a websocket.
    opened.value.wait_for_url("**/status*")
    opened.value.goto(opened.value.url.replace("/status", "/workers"))
    opened.value.get_by_text(job).first.wait_for()
    opened.value.close()


def scale_before_the_bar_shows(lab, folder):
    panel = card(lab.run("pool"))
    expect(panel).to_contain_text("Jobs are submitted when there is work")
    output = lab.run("early")
    scale(panel, 1)
    expect(panel).to_contain_text("1 worker · scaled to 1")
    expect(card(output)).to_contain_text("wait_for 0 of 1")
    (folder / "early").touch()
    expect(card(output)).to_contain_text("1 of 1 done")


def steer_a_blocking_map(lab, folder):
    """The cell waits for the file `go`, so all before that happens while the kernel is busy."""
    panel, bar = card(lab.output("pool")), card(lab.run("map"))
    expect(bar).to_contain_text("fit")
    adapt(panel, 5, 4)
    expect(panel.get_by_role("alert")).to_contain_text("cannot exceed")
    adapt(panel, 0, 4)
    expect(panel).to_contain_text("4 workers · adapts from 0 to 4")
    expect(panel.get_by_role("alert")).to_have_count(0)
    expect(numbers(panel)[0]).to_have_value("4")
    expect(bar).to_contain_text("12 of 120 · 1 failed")
    expect(lab.output("map")).to_contain_text("fitting star 3")
    lab.wait_for_kernel("busy")
    lab.photograph(panel=panel, bar=lab.output("map"))

    lab.save_and_reload()
    expect(panel.get_by_role("button", name="Scale")).to_be_visible()
    with lab.narrow():
        for each in (panel, bar):
            expect(each).to_contain_text("12 of 120 · 1 failed")
        for name in ("pool", "map"):
            wait_until(functools.partial(lab.output(name).evaluate, FITS))
        lab.photograph(narrow=lab.page)
    open_the_dashboard(lab, panel, HUB, job_ids(panel, "running")[0])
    scale(panel, 1)
    expect(panel).to_contain_text("scaled to 1")
    (folder / "go").touch()
    expect(panel).to_contain_text("1 worker · scaled to 1")
    expect(panel).to_contain_text("3 done no longer needed")
    expect(bar).to_contain_text("119 of 120")
    scale(panel, 3)
    (folder / "end").touch()
    expect(bar).to_contain_text("120 of 120 · 1 failed done")
    expect(bar.locator(".dp-bar .dp-failed")).to_be_visible()
    assert STILL not in lab.output("map").inner_text()

    report = card(lab.run("report"))
    expect(report.get_by_role("img", name=re.compile(r"Timeline of \d jobs"))).to_be_visible()
    expect(report).to_contain_text(f"ValueError: {MARKUP}")
    lab.photograph(report=report)


def read_the_rate_and_lose_a_job(lab, route):
    panel = card(lab.output("pool"))
    expect(panel).to_contain_text("3 workers")
    bar = card(lab.run("rate"))
    for each in (bar, panel):
        expect(each).to_contain_text(re.compile(r"of 600 (2\.[5-9]|3) items/s · [2-4] min left"))
    route.cancel(job_ids(panel, "running")[0])
    expect(panel).to_contain_text("1 cancelled")
    expect(panel).not_to_contain_text("SIGTERM")
    expect(panel).not_to_contain_text("CANCELLED")
    lab.command("notebook:interrupt-kernel")
    expect(bar).to_contain_text("stopped")
    lab.wait_for_kernel("idle")


def run_the_pool_s_cell_again(lab, route):
    ids = job_ids(card(lab.output("pool")), "running")
    output = lab.run("pool")
    new, old = cards(output, 2)
    expect(old).to_contain_text("scaled to 3")
    expect(new).to_contain_text("0 workers")
    lab.photograph(again=output)
    press(output, "Close")
    expect(old).to_contain_text("closed")
    expect(old.get_by_role("button")).to_have_count(0)
    wait_until(lambda: not route.live(ids))


def read_a_failed_job_s_log(lab):
    panel = card(lab.run("broken"))
    first = panel.locator(".dp-log").first
    first.get_by_text("Log of failed job").click()
    expect(first.locator("pre")).to_have_text(MARKUP)
    before = first.inner_text()
    expect(panel).to_contain_text("0 of 2 refused")
    expect(panel).to_contain_text("ended before their worker connected")
    expect(first.locator("pre")).to_be_visible()
    assert first.inner_text() == before
    lab.wait_for_kernel("idle")
    lab.photograph(failure=panel)


def fill_in_the_form(lab):
    form = card(lab.run("form"))
    form.get_by_label("Backend").select_option("slurm")
    form.get_by_role("combobox", name="Queue").select_option("multi")
    enter(form.get_by_label("Memory per worker"), "600")
    expect(form.get_by_role("alert")).to_contain_text("has no unit")
    enter(form.get_by_label("Memory per worker"), "600MB")
    enter(form.get_by_label("Walltime"), "20min")
    code = 'Cluster(1, backend="slurm", queue="multi", walltime="20min", memory="600MB")'
    expect(form).to_contain_text(code)
    press(form, "Job script")
    expect(form).to_contain_text("--partition=multi")
    lab.photograph(form=form)
    press(form, "Job script")
    press(form, "Start")
    press(form, "Close")
    press(form, "Start")


def steer_a_blocking_gather(lab, folder):
    """Return the ids of the form's two jobs."""
    panel = cards(lab.output("form"), 2)[1]
    expect(panel).to_contain_text("1 worker · scaled to 1")
    lab.run("gather")
    lab.wait_for_kernel("busy")
    scale(panel, 2)
    expect(panel).to_contain_text("2 workers · scaled to 2")
    lab.wait_for_kernel("busy")
    (folder / "gathered").touch()
    printed = lab.run("jobs")
    expect(printed).to_contain_text("ids:")
    return printed.inner_text().split()[1:]


def restart_and_reopen(lab):
    output = lab.output("form")
    assert STILL not in output.inner_text()
    lab.restart_kernel()
    expect(output.get_by_text(STILL).locator("visible=true")).to_have_count(1)
    expect(output.get_by_role("button")).to_have_count(0)
    lab.photograph(restarted=output)

    lab.save_and_reload()
    expect(output.get_by_text("model not found")).to_be_attached()
    expect(card(output)).to_contain_text("slurm · multi")
    assert STILL in output.inner_text()
    expect(card(lab.output("rate"))).to_contain_text("stopped")
    assert "model not found" not in lab.page.locator(".jp-Notebook").inner_text()
    lab.photograph(reopened=output)
