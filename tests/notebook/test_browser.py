"""The panel and the form in JupyterLab, on Slurm. One session, since starting it is dear."""

import shlex

import pytest

from tests.notebook.lab import open_notebook
from tests.notebook.pages import MARKUP
from tests.routes import SLURM, on
from tests.systems import wait_until

CELLS = {
    "pool": """\
import pathlib, time
import drmaapool

def fit(star):
    while star >= 30 and not pathlib.Path("go").exists():
        time.sleep(0.1)
    time.sleep(0.2)
    if star == 7:
        raise ValueError(MARKUP)

pool = drmaapool.Pool(2, backend="slurm", memory="1GB", walltime="30min", idle_timeout="1h")
pool""".replace("MARKUP", repr(MARKUP)),
    "map": "results = pool.map(fit, range(40), chunksize=1, errors='return')",
    "report": "pool.report()",
    "close": "pool.terminate()",
    "form": "from drmaapool.notebook import form\n\nchoice = form(backend='local')\nchoice",
    "jobs": "print('ids:', *[job.id for job in choice.cluster.jobs() if job.state == 'running'])",
}


@on(SLURM)
@pytest.mark.timeout(400)
def test_the_panel_and_the_form(jupyter, route):
    with open_notebook(jupyter, CELLS.values()) as lab:
        use_the_panel(lab, jupyter)
        use_the_form(lab, route)
        assert lab.page.title() != "ran"


def run(lab, name):
    return lab.run(list(CELLS).index(name))


def press(area, name):
    area.get_by_role("button", name=name, exact=True).click()


def enter(field, text):
    field.fill(text)
    field.blur()


def use_the_panel(lab, folder):
    from playwright.sync_api import expect

    panel = run(lab, "pool").locator(".dp-card")
    expect(panel).to_contain_text("Jobs are submitted when there is work")
    count, fewest, most = (panel.locator("input").nth(i) for i in range(3))
    enter(count, "1")
    press(panel, "Scale")
    expect(panel).to_contain_text("1 worker · adapts from 1 to 2")

    enter(fewest, "5")
    press(panel, "Adapt")
    expect(panel.get_by_role("alert")).to_contain_text("cannot exceed")

    press(panel, "Dashboard")
    expect(panel.get_by_role("alert")).to_have_count(0)
    link = panel.get_by_role("link").get_attribute("href")
    assert link.startswith("http://127.0.0.1:")
    assert lab.page.request.get(link).ok

    enter(fewest, "0")
    enter(most, "3")
    press(panel, "Adapt")
    expect(panel).to_contain_text("adapts from 0 to 3")

    # The cell waits for the file `go`, so the panel is seen to move while the kernel is busy.
    run(lab, "map")
    expect(panel).to_contain_text("30 of 40 · 1 failed")
    expect(panel).to_contain_text("3 workers · adapts from 0 to 3")
    lab.photograph(panel=panel)
    (folder / "go").touch()
    expect(panel).to_contain_text("40 of 40 · 1 failed done")

    report = run(lab, "report").locator(".dp-card")
    expect(report.get_by_role("img", name="Timeline of 3 jobs")).to_be_visible()
    run(lab, "close")
    expect(panel).to_contain_text("closed")
    expect(panel.get_by_role("button")).to_have_count(0)
    expect(report).to_contain_text(f"ValueError: {MARKUP}")
    lab.photograph(report=report, closed=panel)


def use_the_form(lab, route):
    from playwright.sync_api import expect

    output = run(lab, "form")
    form, panel = (output.locator(".dp-card").nth(i) for i in range(2))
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

    enter(form.get_by_label("Prologue"), f"echo {shlex.quote(MARKUP)}\nexit 3")
    press(form, "Start")
    expect(panel).to_contain_text("ended before their worker connected")
    panel.get_by_text("Log of failed job").first.click()
    expect(panel.locator("details pre").first).to_be_visible()
    expect(panel.locator("details pre").first).to_have_text(MARKUP)
    lab.photograph(failure=panel)
    press(form, "Close")

    enter(form.get_by_label("Prologue"), "")
    press(form, "Start")
    expect(panel).to_contain_text("1 worker · scaled to 1")
    enter(panel.locator("input").first, "2")
    press(panel, "Scale")
    expect(panel).to_contain_text("2 workers · scaled to 2")
    lab.photograph(started=output)
    printed = run(lab, "jobs")
    expect(printed).to_contain_text("ids:")
    ids = printed.inner_text().split()[1:]
    assert [route.recorded(job)["queue"] for job in ids] == ["multi", "multi"]
    assert route.recorded(ids[0])["walltime"] == 1200

    lab.restart_kernel()
    wait_until(lambda: not route.live(ids))
