"""pdb and Ctrl-C, as typed in a terminal."""

import contextlib
import os
import sys

import pexpect
import pytest

from tests.scripts import write_script

SCRIPT = """
    import sys, time
    import drmaapool

    def analyse(x):
        double = 2 * x
        print("running", x, flush=True)
        if x == 2:
            {at_two}
        return double

    with drmaapool.Pool(200, backend="slurm", gpus=8, retries={retries}, progress=True) as pool:
        print("results", list(pool.{method}(analyse, range(4), errors={errors!r})))
"""


@contextlib.contextmanager
def terminal(script, *flags, backend="inline"):
    variables = {**os.environ, "DRMAAPOOL_BACKEND": backend, "TERM": "dumb"}
    words = [*flags, str(script)]
    with pexpect.spawn(sys.executable, words, env=variables, encoding="utf-8", timeout=60) as child:
        yield child


def script_with(folder, at_two, method="map", errors="return", retries=2):
    return write_script(folder, SCRIPT.format(**locals()))


def ask(child, command):
    child.expect_exact("(Pdb) ")
    child.sendline(command)


@pytest.mark.parametrize("method", ["map", "imap"])
def test_a_breakpoint_stops_in_the_call_and_can_change_it(here, method):
    with terminal(script_with(here, "breakpoint()", method)) as child:
        ask(child, "p double + 1000")
        child.expect_exact("1004")
        ask(child, "double = -1")
        ask(child, "continue")
        child.expect_exact("results [0, 2, -1, 6]")


def test_quitting_the_debugger_ends_the_script(here):
    with terminal(script_with(here, "breakpoint()")) as child:
        ask(child, "quit")
        if child.expect_exact(["anyway?", pexpect.EOF]) == 0:
            child.sendline("y")
            child.expect(pexpect.EOF)
        assert "running 2" not in child.before and "running 3" not in child.before


def test_ctrl_c_stops_the_call_where_it_is(here):
    with terminal(script_with(here, "print('asleep', flush=True); time.sleep(600)")) as child:
        child.expect_exact("asleep")
        child.sendintr()
        child.expect(pexpect.EOF)
        assert "in analyse" in child.before and "KeyboardInterrupt" in child.before
        assert "running 3" not in child.before


def test_post_mortem_starts_in_the_failed_call(here):
    script = script_with(here, "1 / 0", errors="raise", retries=0)
    with terminal(script, "-m", "pdb", "-c", "continue") as child:
        ask(child, "p (x, double)")
        child.expect_exact("(2, 4)")


def test_a_failure_of_a_worker_is_debugged_in_the_driver(here):
    text = """
        import pdb
        import drmaapool

        def load(path):
            global MODEL
            MODEL = path.upper()

        def analyse(x):
            name = f"{MODEL}-{x}"
            return 1 / x

        with drmaapool.Pool(1, load, ["model"]) as pool:
            pool.map(analyse, [1, 0], errors="return")
        try:
            pool.report().failures[0].rerun()
        except ZeroDivisionError as error:
            pdb.post_mortem(error.__traceback__)
    """
    with terminal(write_script(here, text), backend="local") as child:
        ask(child, "p name")
        child.expect_exact("'MODEL-0'")
