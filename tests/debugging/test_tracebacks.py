"""A worker's traceback shows the lines that ran."""

import sys

from tests.notebook.conftest import jupyter  # noqa: F401
from tests.notebook.kernels import kernel
from tests.routes import SLURM
from tests.scripts import run_script, write_script


def test_a_script_that_was_edited_or_removed_shows_its_own_lines(here):
    text = """
        import os, pathlib, sys
        import drmaapool

        def parse(text):
            return {}[text]

        def analyse(text):
            try:
                parse(text)
            except KeyError as error:
                if text == "group":
                    raise ExceptionGroup("several", [error]) from None
                raise ValueError("no such sample") from error

        def show(item):
            print(pool.map(analyse, [item], errors="return")[0].__cause__, end="\\n=====")

        script = pathlib.Path(__file__)
        original = script.read_text()
        script.write_text("edited()\\n" * 50)
        with drmaapool.Pool(1, backend="local", maxtasksperchild=1) as pool:
            show("edited")
            show("group" if sys.version_info >= (3, 11) else "")
            script.unlink()
            show("removed")
            script.write_text(original)
            show("same")
    """
    edited, group, removed, same, _ = run_script(here, text).stdout.split("=====")
    for shown in (edited, removed, same):
        assert "line 6, in parse\n    return {}[text]\n" in shown
        assert "direct cause" in shown and "edited()" not in shown
        assert 'in analyse\n    raise ValueError("no such sample") from error\n' in shown
    if sys.version_info >= (3, 11):
        assert "in parse\n    |     return {}[text]\n" in group and "edited()" not in group
        assert "^^^" in same


def test_a_notebook_shows_its_cells_and_debugs_a_failure(jupyter):  # noqa: F811
    SLURM.require()
    script = """
        import drmaapool
        with drmaapool.Pool(1, backend="local") as once:
            text = str(once.map(lambda x: {}, [0], errors="return")[0].__cause__)
    """
    with kernel() as notebook:

        def error_of(cell):
            (error,) = (out for out in notebook.finish(notebook.start(cell)) if "ename" in out)
            return "\n".join(error["traceback"])

        def debug(*commands):
            """What ``%debug`` prints, given these answers to its prompts."""
            request = notebook.start("%debug")
            for command in (*commands, "quit"):
                notebook.answer(command)
            return "".join(output.get("text", "") for output in notebook.finish(request))

        notebook.run("def invert(x):\n    double = 2 * x\n    return 1 / double")
        notebook.run("class Model:\n    def fit(self):\n        return invert(0)")
        notebook.run("import drmaapool; pool = drmaapool.Pool(1, backend='slurm')")
        shown = error_of("pool.map(lambda model: model.fit(), [Model()])")
        assert "Cell In[2], line 3, in fit\n    return invert(0)\n" in shown
        assert "Cell In[1], line 3, in invert\n    return 1 / double\n" in shown
        notebook.run("pool.terminate()")

        error_of("pool.report().failures[0].rerun()")
        assert "'rerun 0'" in debug("p f'rerun {double}'")
        error_of("drmaapool.Pool(backend='inline').map(invert, [1, 0.0])")
        assert "'inline 0.0'" in debug("p f'inline {double}'")

        for expression in ("1 / x", "x.missing"):
            write_script(jupyter, script.format(expression))
            notebook.run("%run script.py")
            assert f"lambda x: {expression}," in notebook.value("text")
