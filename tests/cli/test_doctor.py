"""``drmaapool doctor`` passes where pools work, and names the cause where they do not."""

import json
import os
import shlex
import sys

import pytest

from drmaapool.config.options import load_options
from drmaapool.pool.record.runs import recent_runs
from tests.cli.running import drmaapool, flags
from tests.routes import LOCAL, SGE, SLURM, on
from tests.systems import command


def examine(route, *arguments):
    result = drmaapool("doctor", "--json", *flags(route), *arguments)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report


def failure(route, *arguments):
    """The step that fails, after all before it have passed."""
    steps = examine(route, *arguments)["steps"]
    verdicts = [step["ok"] for step in steps]
    at = verdicts.index(False)
    assert verdicts == [True] * at + [False] + [None] * (len(steps) - at - 1)
    return steps[at]


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return path


def test_it_passes_on_each_batch_system(here, route, monkeypatch):
    monkeypatch.setenv("DRMAAPOOL_WALLTIME", "5min")
    records = recent_runs()
    report = examine(route, "--prologue=echo hello", "--env=TOKEN=secret")
    assert [step for step in report["steps"] if not step["ok"]] == []
    assert report["backend"]["name"] == route.backend
    assert report["settings"]["walltime"] == {"value": "5min", "source": "DRMAAPOOL_WALLTIME"}
    assert report["settings"]["backend"]["source"] == "--backend"
    assert "secret" not in json.dumps(report)
    if route is not LOCAL:
        assert report["batch_systems"][route.backend]["found"]
        assert route.queue in report["backend"]["queues"]
        assert report["route"]["via"] == route.via
    if route.via == "drmaa":
        assert report["route"]["libraries"][-1]["usable"]
    assert {run.name for run in recent_runs()} <= {run.name for run in records}
    assert route.live([report["steps"][1]["detail"].removeprefix("job ")]) == []
    assert [path.name for path in here.rglob("*")] == ["shared"]


@on(SGE, SLURM)
def test_a_wrong_queue(here, route):
    step = failure(route, "--queue=nowhere")
    assert step["name"] == "accepted"
    assert "nowhere" in step["detail"]
    assert route.queue in step["detail"]
    assert "`queue`" in step["fix"]


@on(SLURM)
def test_a_broken_prologue(here, route):
    result = drmaapool("doctor", *flags(route), "--prologue=no-such-module load python")
    assert result.returncode == 1
    before, _, after = result.stdout.partition("FAILED prologue")
    assert "ok     shared folder" in before
    assert "no-such-module: command not found" in after
    assert "line 1 of the prologue" in after
    assert "Fix: Correct `prologue`" in after


@on(SGE)
def test_a_missing_interpreter(here, route):
    step = failure(route, "--python=/no/such/python")
    assert step["name"] == "python"
    assert "/no/such/python: No such file" in step["detail"]
    assert sys.executable in step["fix"]


def test_an_interpreter_without_the_packages(here):
    bare = program(here / "bare", f'exec {shlex.quote(sys.executable)} -S "$@"')
    step = failure(LOCAL, f"--python={bare}")
    assert step["name"] == "python"
    assert "distributed: missing in the job" in step["detail"]


@on(SLURM)
def test_a_blocked_port(here, route):
    firewall = (
        "ip link set lo up && nft add table inet f"
        " && nft 'add chain inet f out { type filter hook output priority 0; }'"
        " && nft add rule inet f out meta l4proto tcp drop"
    )
    if (trial := command("unshare", "-Urn", "sh", "-c", firewall)).returncode:
        give_up = pytest.fail if os.environ.get("DRMAAPOOL_TEST_REQUIRE") else pytest.skip
        give_up(f"no firewall can be made in a network namespace: {trial.stderr}")
    inside = ["unshare", "-Urn", "sh", "-c", f'{firewall} && exec "$0" "$@"', sys.executable]
    walled_in = program(here / "walled-in", f'exec {shlex.join(inside)} "$@"')
    step = failure(route, f"--python={walled_in}")
    assert step["name"] == "connected"
    assert "Cannot connect" in step["detail"]
    assert "tls://127.0.0.1:" in step["detail"]
    assert "`port`" in step["fix"]


@on(SLURM)
def test_a_job_that_waits_too_long(here, route):
    step = failure(route, f"--native={route.hold}", "--timeout=6")
    assert step["name"] == "started"
    assert "Held" in step["detail"]
    assert "--timeout" in step["fix"]


def test_a_bad_setting_is_a_failed_step(here, monkeypatch):
    monkeypatch.setenv("DRMAAPOOL_MEMORY", "4096")
    step = failure(LOCAL)
    assert step["name"] == "settings"
    assert "DRMAAPOOL_MEMORY" in step["detail"]


@on(SLURM)
def test_the_printed_profile_gives_the_same_options(here, route, monkeypatch):
    given = {"account": "0123", "walltime": "12:00:00", "memory": "1.5G", "port": "9000-9100"}
    given |= {"native": "--comment 'a: b'", "prologue": "echo '#' {}", "env": "A=no"}
    words = [f"--{name}={value}" for name, value in given.items()]
    text = drmaapool("doctor", "--print-profile", *flags(route), *words).stdout
    expected = load_options({**given, **route.options, "profile": None}, for_pool=True)
    (here / "drmaapool.yaml").write_text(text)
    monkeypatch.setenv("DASK_CONFIG", str(here / "drmaapool.yaml"))
    loaded = load_options({}, for_pool=True)
    assert vars(loaded) == vars(expected) | {"profile": "site", "sources": loaded.sources}
    assert route.short_queue in text
    (here / "drmaapool.yaml").write_text(text.replace("      # ", "      "))
    assert load_options({}, for_pool=True).processes == 32


@on(SLURM)
def test_a_batch_system_that_does_not_answer(here, route, monkeypatch):
    (here / "bin").mkdir()
    outage = "Batch job submission failed: Unable to contact slurm controller (connect failure)"
    program(here / "bin/sbatch", f"echo 'sbatch: error: {outage}' >&2; exit 1")
    monkeypatch.setenv("PATH", str(here / "bin"), prepend=os.pathsep)
    step = failure(route, "--via=commands", "--timeout=5")
    assert step["name"] == "accepted"
    assert "own commands work on this host" in step["fix"]
