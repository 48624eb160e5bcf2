"""What calls print, log and warn, as the driver shows it."""

import contextlib
import ctypes
import fcntl
import logging
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import time
import warnings
from pathlib import Path

import pytest

import drmaapool
from tests.dask_clusters import scheduler_by_command, worker_by_command
from tests.pool import functions as f
from tests.routes import SLURM, on
from tests.scripts import run_script, write_script
from tests.systems import wait_until


@pytest.fixture(scope="module")
def shown():
    """A pool that shows everything. Its two workers write to one log."""
    options = {"backend": "local", "workers_per_job": 2, "idle_timeout": "1h"}
    with drmaapool.Pool(2, output="driver", **options) as pool:
        yield pool


def printf(text):
    ctypes.CDLL(None).printf(b"%s", text.encode())


def in_every_way(item):
    print("python", item)
    print("error", item, file=sys.stderr)
    printf(f"c {item}\n")
    subprocess.run(f"echo child {item}; echo child error {item} > /dev/stderr", shell=True)
    logging.getLogger("mine").error("logged %s", item)
    print("unfinished", item, end="")


@pytest.mark.compat
def test_all_output_is_on_its_stream_before_the_result_and_in_the_log(shown, capsys):
    shown.map(in_every_way, [1])
    shown.apply(in_every_way, [2])
    out, err = capsys.readouterr()
    assert out == "".join(f"python {n}\nc {n}\nchild {n}\nunfinished {n}\n" for n in (1, 2))
    assert err == "".join(f"error {n}\nchild error {n}\nlogged {n}\n" for n in (1, 2))
    log = "".join(shown.cluster.get_logs().values())
    assert "child error 2\nlogged 2\nunfinished 2" in log
    assert "\0" not in log


def test_a_line_is_shown_while_its_call_runs(shown, capsys, here):
    def call(path):
        print("begun")
        f.wait_for(path)

    result = shown.apply_async(call, [here / "go"])
    wait_until(lambda: capsys.readouterr().out == "begun\n")
    (here / "go").touch()
    result.get()


def test_lines_stay_whole_and_plain(shown, capsys):
    def call(item):
        for _ in range(20):
            os.write(1, f"{item}é".encode()[:-1])
            time.sleep(0.002)
            os.write(1, "é".encode()[-1:])
        os.write(1, b"\n10%%\r\x1b[31m%d\x1b[0m\x07 done \xff\r\n" % item)

    shown.map(call, range(8), chunksize=1)
    expected = [line for n in range(8) for line in (f"{n}é" * 20, f"{n} done \ufffd")]
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(expected)


def test_repeats_of_other_calls_are_folded_and_a_calls_own_are_not(shown, capsys):
    shown.map(lambda _: print("loading"), range(1000))
    first, *counts = capsys.readouterr().out.splitlines()
    assert first == "loading"
    assert sum(int(re.fullmatch(r"loading \[(\d+) more times?\]", c)[1]) for c in counts) == 999
    shown.apply(print, ["0 0\n0 0"])
    assert capsys.readouterr().out == "0 0\n0 0\n"


def test_repeats_are_folded_when_each_call_has_a_new_runner(capsys):
    with drmaapool.Pool(1, backend="local", output="driver", maxtasksperchild=1) as pool:
        pool.map(print, ["loading"] * 2, chunksize=1)
    assert capsys.readouterr().out == "loading\nloading [1 more time]\n"


def fail_one(write, every):
    def call(item):
        if item % every == 0 or item == 30_001:
            write(f"item {item}\n")
        if item in (30_001, 40_001) and item % every:
            raise ValueError(item)

    return call


@pytest.mark.parametrize(
    ("write", "every"),
    [(lambda text: print(text, end=""), 10_000), (lambda text: os.write(1, text.encode()), 2)],
    ids=["python-seldom", "descriptor-often"],
)
def test_an_error_holds_its_own_items_output_among_instant_items(pool, write, every):
    results = pool.map(fail_one(write, every), range(50_000), errors="return")
    assert [at for at, result in enumerate(results) if result] == [30_001, 40_001]
    assert (results[30_001].output, results[40_001].output) == ("item 30001\n", "")
    assert str(results[30_001].__cause__).endswith("Its output ends:\n    item 30001")
    assert {each.output for each in pool.report().failures[-2:]} == {"item 30001\n", ""}


def test_the_output_is_the_end_in_order_and_an_errors_own_is_kept(pool):
    def call():
        for number in range(1000):
            print(number, file=sys.stderr if number % 2 else sys.stdout)
        subprocess.run("echo own; exit 1", shell=True, check=True, capture_output=True)

    with pytest.raises(subprocess.CalledProcessError) as raised:
        pool.apply(call)
    assert raised.value.output == b"own\n"
    assert pool.report().failures[-1].output.split() == list(map(str, range(970, 1000)))


def test_a_result_that_cannot_be_sent_and_a_failed_initializer_hold_their_output(pool):
    results = pool.map(lambda item: print(item) or (_ for _ in ()), range(9), errors="return")
    assert [error.output for error in results] == [f"{item}\n" for item in range(9)]
    with drmaapool.Pool(1, lambda: print("setting up") or 1 / 0, backend="local") as broken:
        with pytest.raises(ZeroDivisionError) as raised:
            broken.map(abs, [1])
        assert raised.value.output == "setting up\n"


def test_a_crash_and_a_timeout_hold_their_items_output(shown):
    def call(item):
        printf(f"item {item}\n")
        if item == 20:
            os._exit(3)
        time.sleep(600 * (item == 30))

    results = shown.map(call, range(40), errors="return", item_timeout=2)
    assert (type(results[20]), type(results[30])) == (drmaapool.ItemCrashed, drmaapool.ItemTimeout)
    for item in 20, 30:
        assert results[item].output == f"item {item}\n"
        assert str(results[item].__cause__).endswith(f"\n    item {item}")
        assert f"item {item}" not in str(results[item])


def test_a_crashs_stack_is_not_pushed_out_by_the_list_of_extension_modules(shown):
    def call(_):
        sys.modules.update({f"library.compiled_part_{n}": sys.modules["math"] for n in range(300)})
        f.segfault()

    (error,) = shown.map(call, [0], errors="return")
    assert "in segfault" in error.output
    assert "in segfault" in str(error) and "runner.py" not in str(error)


def test_titles_and_links_are_dropped_from_output_and_from_a_quoted_log(shown):
    text = "\x1b]0;title\x07\x1b]8;;file:///a\x1b\\link\x1b]8;;\x1b\\\x1b(B\x1b[2J"
    assert shown.map(lambda _: print(text) or 1 / 0, [0], errors="return")[0].output == "link\n"
    with drmaapool.Pool(1, backend="local") as pool:
        pool.apply(print, [text])
        with pytest.raises(drmaapool.ItemCrashed, match=r"\n    link$"):
            pool.apply(os._exit, [3])


def test_a_pipe_gets_only_warnings_and_errors_once_each(here):
    script = """
        import drmaapool, logging, time, warnings

        class Console(logging.Handler):
            def emit(self, record):
                print(record.getMessage())

        def call(item):
            logging.basicConfig(format="%(created)f %(message)s", level="INFO")
            own = logging.getLogger("own")
            own.handlers, own.propagate = [Console()], False
            own.error("no such planet")
            print("chatter")
            logging.info("chatter")
            logging.error("no such star")
            warnings.warn("too faint")
            time.sleep(0.05)

        with drmaapool.Pool(2, backend="local", maxtasksperchild=4) as pool:
            pool.map(call, range(6))
            pool.map(call, range(6))
    """
    result = run_script(here, script)
    assert result.stdout == ""
    assert "chatter" not in result.stderr
    assert result.stderr.count("no such planet") == 1
    assert result.stderr.count("no such star") == result.stderr.count("UserWarning: too faint") == 1


def test_a_flood_is_cut_and_is_whole_in_the_log_and_does_not_grow_the_driver(here):
    script = """
        import drmaapool, psutil, resource, sys, warnings

        def flood(end):
            for number in range(200):
                sys.stdout.write(f"{number:099}{end}" * 10_000)
            warnings.warn(f"after the flood of {end!r}")

        with drmaapool.Pool(1, backend="local", output="driver") as pool:
            pool.map(abs, [1])
            peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            before = peak()
            pool.map(flood, ["\\n"])
            pool.apply(flood, [" "])
            pool.map(print, ["heard again"])
            assert peak() - before < 20e6
    """
    result = run_script(here, script)
    assert len(result.stdout) < 2e6
    assert result.stdout.endswith(" ...\nheard again\n")
    assert result.stderr.count("UserWarning: after the flood") == 2
    (log,) = set(re.findall(r"too much output.* is in (\S+)", result.stderr))
    assert 400e6 < Path(log).stat().st_size < 400e6 + 10_000
    os.remove(log)


def screen(data):
    """The lines that a terminal shows in the end."""
    lines = []
    for line in data.decode().split("\n"):
        visible = ""
        for part in line.split("\r"):
            visible = part + visible[len(part) :]
        lines.append(visible.rstrip())
    return lines


@on(SLURM)
def test_a_terminal_shows_prints_above_the_bar(route, here):
    script = f"""
        import drmaapool, os
        from tests.pool.functions import wait_for

        def analyse(item):
            wait_for({str(here / "go")!r})
            os.system(f"echo star {{item}}")

        with drmaapool.Pool(2, **{route.options!r}) as pool:
            pool.map(analyse, range(4), progress=True)
            print("next")
    """
    terminal, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 140, 0, 0))
    words, data = [sys.executable, write_script(here, script)], b""
    with subprocess.Popen(words, stdout=theirs, stderr=theirs) as driver:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while more := os.read(terminal, 4096):
                data += more
                if b" 0/4 " in data:
                    (here / "go").touch()
    os.close(terminal)
    assert driver.returncode == 0, data
    *stars, bar, after, _ = screen(data)
    assert after == "next"
    assert sorted(stars) == [f"star {item}" for item in range(4)]
    assert re.match(r"analyse: 100%.* 4/4 ", bar)


def test_a_dask_cluster_of_the_users_shows_each_line_once(here, capfd):
    def call(item):
        os.system(f"echo star {item}")
        warnings.warn("too faint", stacklevel=1)
        return 1 / item

    # The worker's standard output is a file of its own, and its standard error is the driver's.
    with (
        open("worker.out", "w") as file,
        scheduler_by_command(here) as address,
        worker_by_command(address, stdout=file),
        drmaapool.Executor(cluster=address, output="driver") as executor,
    ):
        error = executor.submit(call, 0).exception()
        out, err = capfd.readouterr()
    assert error.output.startswith("star 0\n")
    assert out == (here / "worker.out").read_text() == "star 0\n"
    assert err.count("UserWarning: too faint") == 1


def test_a_wrong_value_is_refused():
    with pytest.raises(drmaapool.ConfigError, match='must be "driver" or "log"'):
        drmaapool.Pool(backend="local", output="out.txt")
