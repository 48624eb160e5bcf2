"""What a user sees while a map runs."""

import contextlib
import fcntl
import json
import logging
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import time

import drmaapool
from drmaapool.pool import progress, steering
from tests.pool import functions as f
from tests.routes import SLURM, on
from tests.scripts import run_script, write_script
from tests.systems import wait_until


def test_a_terminal_gets_a_bar_with_rate_time_left_and_jobs(here):
    script = """
        import drmaapool, sys, time
        from tests.pool.functions import wait_for

        def analyse(item):
            wait_for("go") if item == 3 else time.sleep(1)

        with drmaapool.Pool(1, backend="local") as pool:
            pool.map(analyse, range(5))
            print("next", file=sys.stderr)
    """
    terminal, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 140, 0, 0))
    shown = b""
    wanted = rb"analyse: +60%.* 3/5 \[\d+:\d+, [\d.]+ items/s, \d+ s left, jobs: 1 running, 0 q"
    with subprocess.Popen([sys.executable, write_script(here, script)], stderr=theirs) as driver:
        os.close(theirs)
        try:
            while not re.search(wanted, shown):
                shown += os.read(terminal, 4096)
        finally:
            (here / "go").touch()
        with contextlib.suppress(OSError):
            while data := os.read(terminal, 4096):
                shown += data
    os.close(terminal)
    assert driver.returncode == 0
    assert re.search(rb" 5/5 .*\r\nnext\r\n$", shown)


def test_a_pipe_gets_a_bar_only_on_request(here):
    script = """
        import drmaapool, sys, time
        with drmaapool.Pool(1, backend="local") as pool:
            pool.map(time.sleep, [3])
            print("asked", file=sys.stderr)
            pool.map(time.sleep, [0.5], progress=True)
    """
    unasked, asked = run_script(here, script).stderr.split("asked")
    assert unasked == ""
    assert " 1/1 " in asked


@on(SLURM)
def test_the_queues_reason_is_in_the_bar_and_the_log(route, here, capsys):
    shown = []
    with drmaapool.Pool(1, native=route.hold, log_dir="logs", **route.options) as pool:
        pool.map_async(abs, [1], progress=True)
        wait_until(lambda: shown.append(capsys.readouterr().err) or "JobHeldUser" in shown[-1])
    assert "jobs: 0 running, 1 queued (JobHeldUser" in shown[-1]
    assert re.search("Waiting for workers.*JobHeldUser", (here / "logs/driver.log").read_text())


def test_the_logger_gets_a_count_now_and_then(pool, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_EVERY", 0.2)
    caplog.set_level(logging.INFO, "drmaapool")
    result = pool.map_async(f.wait_for, [tmp_path, tmp_path / "go"])
    wait_until(lambda: re.search("wait_for: 1 of 2 items.*; jobs: 2 running", caplog.text))
    result.cancel()


def test_a_program_that_logs_gets_its_own_lines_and_none_of_dasks_chatter(here):
    script = """
        import drmaapool, logging
        logging.basicConfig(level=logging.INFO)
        with drmaapool.Pool(1, backend="local") as pool:
            logging.info("got %s", pool.map(abs, [-1]))
    """
    shown = run_script(here, script).stderr
    assert "got [1]" in shown
    assert "distributed" not in shown


def test_what_other_dask_clusters_log_is_still_shown(here):
    script = """
        import asyncio, drmaapool, logging
        from tests.dask_clusters import local_cluster

        async def beside_a_cluster_on_this_loop():
            async with drmaapool.Cluster(backend="local", asynchronous=True):
                logging.getLogger("distributed.core").warning("from the same loop")

        with drmaapool.Pool(1, backend="local") as pool:
            pool.map(abs, [-1])
            with local_cluster(0, processes=False, silence_logs=logging.INFO):
                logging.getLogger("distributed.client").warning("from the script")
            asyncio.run(beside_a_cluster_on_this_loop())
    """
    shown = run_script(here, script).stderr
    assert "from the script" in shown and "from the same loop" in shown
    assert shown.count("Scheduler at:") == shown.count("Closing scheduler") == 1
    assert "tls://" not in shown


def test_a_map_that_has_ended_is_no_longer_listed(here):
    def listed():
        paths = here.glob(f"private/*/{steering.PROGRESS_FILE}")
        return [each["function"] for path in paths for each in json.loads(path.read_text())["maps"]]

    with drmaapool.Pool(1, backend="local", shared_dir=here / "private") as pool:
        pool.map(abs, [1])
        result = pool.map_async(time.sleep, [600])
        wait_until(lambda: listed() == ["sleep"])
        result.cancel()
        wait_until(lambda: not listed(), timeout=20)
