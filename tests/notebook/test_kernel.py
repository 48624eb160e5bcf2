"""Pools in a real kernel: shown, interrupted, redefined, dropped and restarted."""

import re
from pathlib import Path

import pytest

from tests.notebook.kernels import kernel
from tests.notebook.pages import Page
from tests.routes import LOCAL, SGE, SLURM, on
from tests.scripts import run_script
from tests.systems import wait_until

WIDGET = "application/vnd.jupyter.widget-view+json"
EXAMPLE = Path(__file__).parents[2] / "examples" / "variable_stars.ipynb"

PRELUDE = """
    import os, pathlib, threading, time, drmaapool

    def stall(name):
        pathlib.Path(name).touch()
        time.sleep(600)

    def job_id(_):
        return drmaapool.job_info().job_id
"""


def shown(outputs):
    (output,) = (output for output in outputs if "data" in output)
    return output["data"]


def test_the_example_runs(jupyter, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("DRMAAPOOL_BACKEND", "local")
    book = nbclient.execute(nbformat.read(EXAMPLE, as_version=4), cwd=str(jupyter), timeout=150)
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    assert [output for output in outputs if output.get("name") == "stderr"] == []
    printed = "".join(output.get("text", "") for output in outputs)
    first, second = map(int, re.findall(r"(\d+) of 40 periods", printed))
    assert first < second == 40
    assert WIDGET in outputs[1]["data"]
    report = Page(outputs[-1]["data"]["text/html"])
    assert "80 items done" in report.text
    assert "svg" in report.tags


@on(LOCAL, SLURM)
def test_a_pool_outlives_interrupts_and_runs_new_definitions(jupyter, route):
    helpers = "[p.pid for p in __import__('psutil').Process().children()]"
    with kernel() as k:
        k.run(PRELUDE)
        k.run(f"pool = drmaapool.Pool(1, **{route.options})\npool")
        before = k.value("pool.map(job_id, [0])"), k.value(helpers)
        for name, cell in {
            "map": "pool.map(stall, ['map'] * 9)",
            "imap": "for _ in pool.imap_unordered(stall, ['imap'] * 9): pass",
            "apply": "pool.apply(stall, ['apply'])",
        }.items():
            request = k.start(cell)
            wait_until((jupyter / name).exists)
            k.manager.interrupt_kernel()
            errors = [output["ename"] for output in k.finish(request) if "ename" in output]
            assert errors == ["KeyboardInterrupt"]
            # The only worker is free again, so the stalled call was really stopped.
            assert (k.value("pool.map(job_id, [0])"), k.value(helpers)) == before

        k.run("OFFSET = 0\ndef inner(x): return x + OFFSET\ndef outer(x): return inner(x)")
        for change, result in [
            ("", 1),
            ("def outer(x): return 2 * inner(x)", 2),
            ("def inner(x): return 10 * x + OFFSET", 20),
            ("OFFSET = 5", 30),
        ]:
            k.run(change)
            assert k.value("pool.map(outer, [1]), pool.apply(outer, [1])") == ([result], result)


def test_an_interrupt_stops_an_executor_s_map(jupyter):
    with kernel() as k:
        k.run(PRELUDE)
        k.run("executor = drmaapool.Executor(1, backend='local', progress=False)")
        request = k.start("list(executor.map(stall, ['busy'] * 9))")
        wait_until((jupyter / "busy").exists)
        k.manager.interrupt_kernel()
        assert [output["ename"] for output in k.finish(request)] == ["KeyboardInterrupt"]
        assert k.value("executor.submit(abs, -1).result(100)") == 1


def test_an_interrupt_while_the_pool_starts_leaves_it_usable(jupyter):
    with kernel() as k:
        k.run(PRELUDE)
        k.run("""
            import glob, signal

            def interrupt_once_the_scheduler_has_keys():
                while not glob.glob("shared/*/key.pem"):
                    time.sleep(0.001)
                os.killpg(0, signal.SIGINT)

            pool = drmaapool.Pool(1, backend="local", progress=False)
            threading.Thread(target=interrupt_once_the_scheduler_has_keys).start()
        """)
        (error,) = k.finish(k.start("pool.map(stall, ['first'])"))
        assert error["ename"] == "KeyboardInterrupt"
        assert k.value("pool.map_async(abs, [-1]).get(100)") == [1]


@pytest.mark.parametrize(
    ("route", "ending"),
    [(LOCAL, "restart"), (LOCAL, "kill"), (SLURM, "restart"), (SLURM, "kill"), (SGE, "shutdown")],
    ids=lambda value: getattr(value, "name", value),
    indirect=["route"],
)
def test_no_job_outlives_the_kernel(jupyter, route, ending):
    with kernel() as k:
        k.run(PRELUDE)
        k.run(f"pool = drmaapool.Pool(1, **{route.options})\npool")
        ids = k.value("pool.map(job_id, [0])")
        if route.hold:
            k.run(f"held = drmaapool.Cluster(2, native={route.hold!r}, **{route.options})\nheld")
            ids += wait_until(lambda: k.value("[job.id for job in held.jobs()]"))
        k.start("pool.map(stall, ['busy'])")
        wait_until((jupyter / "busy").exists)
        try:
            assert route.live(ids) == ids
            if ending == "restart":
                k.manager.restart_kernel()
            else:
                k.manager.shutdown_kernel(now=ending == "kill")
            wait_until(lambda: not route.live(ids))
            wait_until(lambda: not list((jupyter / "shared").iterdir()))
        finally:
            for job_id in route.live(ids):
                route.cancel(job_id)


def test_a_panel_lets_its_pool_go_and_then_stops(jupyter):
    threads = "sum(thread.name == 'drmaapool-panel' for thread in threading.enumerate())"
    with kernel() as k:
        k.run(PRELUDE)
        k.run("import gc, weakref; pool = drmaapool.Pool(1, backend='local')")
        picture, widget = (output["data"] for output in k.run("display(pool)"))
        assert "A still picture" in Page(picture["text/html"]).text
        assert WIDGET in widget
        assert k.value("'drmaapool.cluster.scheduler' in __import__('sys').modules") is False
        ids = k.value("pool.map(job_id, [0], progress=False)")
        k.run("display(pool.cluster)")
        assert k.value(threads) == 1

        k.run("gone = weakref.ref(pool); del pool; gc.collect();")
        assert k.value("gone() is None")
        wait_until(lambda: not LOCAL.live(ids))
        wait_until(lambda: k.value(threads) == 0)

        closed = shown(k.run("with drmaapool.Pool(1, backend='local') as pool: pass\npool"))
        assert WIDGET not in closed
        assert "closed" in Page(closed["text/html"]).text


def test_a_click_acts_while_a_cell_runs_and_fires_none_of_ipython_s_events(jupyter):
    """This fails when a private name of ipykernel changes, on which the buttons only go off."""
    with kernel() as k:
        k.run(PRELUDE)
        k.run("pool = drmaapool.Pool(2, backend='local', prologue='sleep 600')\npool")
        k.run("from drmaapool.notebook.panel import panel_of")
        button = k.value("panel_of(pool._status_source())._buttons[0].model_id")
        request = k.start("""
            events = []
            get_ipython().events.register("pre_execute", lambda: events.append("fired"))
            pathlib.Path("busy").touch()
            while not pool.status().min_workers:
                time.sleep(0.05)
            print(events)
        """)
        wait_until((jupyter / "busy").exists)
        k.click(button)
        assert "".join(output["text"] for output in k.finish(request)) == "[]\n"


def test_a_click_that_had_to_wait_for_a_cell_does_nothing(jupyter):
    with kernel() as k:
        k.run(PRELUDE)
        k.run("""
            from drmaapool.notebook.panel import panel_of

            # The pool finds no such thread, as in ipykernel 6.
            own = get_ipython().kernel
            thread, own.shell_channel_thread = getattr(own, "shell_channel_thread", None), None
            pool = drmaapool.Pool(2, backend="local")
            own.shell_channel_thread = thread
            display(pool)
            panel = panel_of(pool._status_source())
            scale = panel._buttons[0]
        """)
        button = k.value("scale.model_id")
        request = k.start("""
            while not scale.disabled:
                time.sleep(0.05)
            stall("busy")
        """)
        wait_until((jupyter / "busy").exists)
        k.click(button)
        k.manager.interrupt_kernel()
        k.finish(request)
        assert "Scale was pressed while a cell ran" in k.value("panel._notice.value")
        assert k.value("pool.status().min_workers") == 0

        k.run("scale.observe(lambda _: pathlib.Path(f'disabled-{scale.disabled}').touch())")
        wait_until((jupyter / "disabled-False").exists)
        k.click(button)
        wait_until(lambda: k.value("pool.status().min_workers") == 1)


def test_without_ipywidgets_there_is_plain_html_and_a_text_bar(jupyter):
    with kernel() as k:
        k.run("import sys; sys.modules['ipywidgets'] = None")
        k.run(PRELUDE)
        k.run("pool = drmaapool.Pool(1, backend='local')")
        (job,) = k.value("pool.map(job_id, [0], progress=False)")
        data = shown(k.run("pool"))
        assert set(data) == {"text/html", "text/plain"}
        assert "1 running" in Page(data["text/html"]).text
        assert job in Page(data["text/html"]).text

        k.run("from tests.pool.functions import wait_for")
        first = k.start("result = pool.map_async(wait_for, ['go'], progress=True)")
        last = k.start("result.get(); pool.terminate()")
        for cell, message in k.messages_until_end(last):
            if text := message["content"].get("text"):
                assert cell == first, text
                (jupyter / "go").touch()


def test_a_pool_works_in_a_kernel_of_another_build(jupyter):
    script = """
        import IPython, ipykernel, drmaapool

        IPython.InteractiveShell.instance().kernel = object()
        with drmaapool.Pool(1, backend="inline") as pool:
            print(pool.map(abs, [-1]))
    """
    assert run_script(jupyter, script).stdout == "[1]\n"
