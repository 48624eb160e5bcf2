"""``drmaapool run``."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.cli.running import drmaapool
from tests.routes import LOCAL, SGE, SLURM, on
from tests.scripts import write_script
from tests.sources.projects import MODULE, write
from tests.systems import command, wait_until

pytestmark = pytest.mark.usefixtures("nodes_on_this_machine")

WAIT_FOR_GO = """
import json, os, sys, time, drmaapool
open("started", "w").close()
while not os.path.exists("go"):
    time.sleep(0.05)
job = drmaapool.job_info()
print(json.dumps([job.job_id, job.cpus, sys.argv[1:], os.environ["GREETING"]]))
"""
# Each driver's first items are quick and the rest never end, so the map needs three drivers.
THREE_LEGS = """
import json, os, sys, time, drmaapool

def square(n):
    if n // 4 >= int(os.environ["LEG"]):
        time.sleep(3600)
    with open("calls", "a") as file:
        print(n, file=file)
    return n * n

with open("drivers", "a") as file:
    print(drmaapool.job_info().job_id, file=file)
leg = len(open("drivers").readlines())
with drmaapool.Pool(1, backend=sys.argv[1], env={"LEG": leg}) as pool:
    pool.apply(int)
    with open("workers", "a") as file:
        print(*(job.id for job in pool.cluster.jobs()), file=file)
    print(json.dumps(pool.map(square, range(12), chunksize=1, checkpoint="squares")))
"""
AS_UNDER_PYTHON = """
import atexit, pickle, sys

def f(x: int): ...

facts = sys.argv, sys.path[0], __file__, f.__annotations__
atexit.register(lambda: print(facts, pickle.dumps(f)))
1 / 0
"""
# It prints what it and a worker have, and in its first job waits for the walltime.
VERSIONS = """
import importlib, os, sys, time
sys.path.append(os.path.join(os.path.dirname(__file__), "my-lib"))
import tools, far, drmaapool
with open("generated.py", "w") as file:
    file.write("VERSION = 'generated'")
import generated

def late():
    import deleted
    return deleted.version()

plugin = importlib.import_module("plugins." + "one")
print("script", "old", tools.version(), far.version(), plugin.version(), generated.VERSION)
if sys.argv[1] == "resubmit" and not os.path.exists("started"):
    open("started", "w").close()
    time.sleep(600)
if sys.argv[1] == "pool":
    with drmaapool.Pool(1, backend="local") as pool:
        print("worker", pool.apply(tools.version), pool.apply(late))
raise ValueError("old".upper())
"""
PACKAGE_MAIN = """
import sys, drmaapool
from . import tools

def late():
    from .tools import version
    return version()

with drmaapool.Pool(1, backend="local") as pool:
    print(sys.argv[1:], tools.version(), pool.apply(late))
"""


@pytest.fixture
def run(route, here):
    def run(text, *flags, arguments=(), timeout=200):
        words = ["--backend", route.backend, *(["--via", route.via] if route.via else []), *flags]
        words += [write_script(here, text).name, *arguments]
        return subprocess.run(
            [sys.executable, "-m", "drmaapool", "run", *words],
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    yield run
    for job_id in route.live(jobs_of(here)):
        route.cancel(job_id)


def jobs_of(folder):
    files = folder.glob("drmaapool-logs/run-*.json")
    return [job for file in files for job in json.loads(file.read_text())["jobs"]]


def announced(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return re.fullmatch(r"job: (\S+)\nlog: (.+)\n", result.stdout).groups()


def log_ending(path, pattern):
    def text():
        with open(path) as file:
            return file.read()

    wait_until(lambda: re.search(pattern, text()), timeout=200)
    return text()


@on(LOCAL, SGE, SLURM)
def test_the_job_outlives_the_command(route, here, run):
    arguments = ["--cpus", "a b", "$HOME", "it's"]
    result = run(WAIT_FOR_GO, "--cpus", "2", "--env", "GREETING=hi", arguments=arguments)
    job_id, log = announced(result)
    wait_until((here / "started").exists, timeout=200)
    (here / "go").touch()
    assert json.dumps([job_id, 2, arguments, "hi"]) in log_ending(log, "exited with status 0")
    wait_until(lambda: not route.is_live(job_id))
    assert os.listdir(here / "shared") == []


@on(LOCAL, SLURM)
@pytest.mark.parametrize(
    ("ending", "status"), [("raise SystemExit(3)", 3), ("os.kill(os.getpid(), 9)", 137)]
)
def test_a_script_that_fails_is_not_resubmitted(here, run, ending, status):
    script = f"import os; print('trying'); {ending}"
    result = run(script, "--follow", "--resubmit", "2", "--walltime", "10min")
    assert (result.returncode, result.stdout.count("trying")) == (status, 1), result.stdout
    assert len(jobs_of(here)) == 1


@on(SGE, SLURM)
def test_a_cancelled_job_is_not_resubmitted(route, here, run):
    job_id, _ = announced(run(WAIT_FOR_GO, "--resubmit", "2", "--walltime", "10min"))
    wait_until((here / "started").exists, timeout=200)
    route.cancel(job_id)
    wait_until(lambda: not route.is_live(job_id))
    assert jobs_of(here) == [job_id]
    assert os.listdir(here / "shared") == []


@on(SGE, SLURM)
def test_clean_removes_the_folder_of_a_job_that_never_started(route, here, run):
    def left_after_clean():
        assert command(sys.executable, "-m", "drmaapool", "clean").returncode == 0
        return os.listdir(here / "shared")

    job_id, log = announced(run("", f"--native={route.hold}"))
    assert len(left_after_clean()) == 1
    route.cancel(job_id)
    wait_until(lambda: not route.is_live(job_id))
    assert left_after_clean() == []
    assert os.path.exists(log)


@on(LOCAL)
@pytest.mark.compat
def test_resubmissions_are_used_up(here, run):
    result = run("import time; time.sleep(600)", "-f", "--resubmit", "1", "--walltime", "4s")
    assert result.returncode == 124
    assert "--resubmit is used up" in result.stdout
    assert "Traceback" not in result.stdout
    assert len(jobs_of(here)) == 2
    assert os.listdir(here / "shared") == []


@on(LOCAL)
@pytest.mark.compat
def test_a_script_that_may_be_resubmitted_runs_as_under_python(here, run):
    result = run(AS_UNDER_PYTHON, "-f", "--resubmit", "1", "--walltime", "10min", arguments=["a"])
    (script,) = here.glob("*.py")
    plain = command(sys.executable, "-u", str(script), "a")
    assert result.returncode == plain.returncode == 1
    assert "ZeroDivisionError" in plain.stderr
    assert plain.stderr + plain.stdout in result.stdout


@pytest.fixture
def edit_project(here):
    """Write the modules of `VERSIONS`, and return what edits them and the script."""
    names = ["tools.py", "deleted.py", "generated.py", "plugins/one.py", "my-lib/far.py"]
    write(here, dict.fromkeys(names, MODULE))

    def edit():
        for path in (here / name for name in [*names, "script.py"]):
            path.write_text(path.read_text().replace("old", "edited"))
        (here / "deleted.py").unlink()

    return edit


@on(SLURM)
def test_a_queued_script_runs_as_it_was_submitted(route, run, edit_project):
    job_id, log = announced(run(VERSIONS, f"--native={route.hold}", arguments=["pool"]))
    edit_project()
    command("scontrol", "release", job_id)
    text = log_ending(log, "exited with status")
    assert "script old old old old generated\nworker old old\n" in text
    assert 'raise ValueError("old".upper())' in text


@on(LOCAL)
@pytest.mark.compat
def test_a_resubmitted_script_runs_as_it_was_submitted(route, here, run, edit_project):
    flags = "--resubmit", "20", "--walltime", "4s"
    _, log = announced(run(VERSIONS, *flags, arguments=["resubmit"]))
    wait_until((here / "started").exists)
    edit_project()
    text = log_ending(log, "exited with status")
    assert text.count("script old old old old generated\n") >= 2
    assert "edited" not in text
    wait_until(lambda: not route.live(jobs_of(here)))


@on(SLURM)
def test_a_queued_module_runs_as_it_was_submitted(route, here):
    write(here, {"pkg/__init__.py": "", "pkg/tools.py": MODULE, "pkg/__main__.py": PACKAGE_MAIN})
    flags = "--backend=slurm", f"--native={route.hold}"
    job_id, log = announced(drmaapool("run", *flags, "-m", "pkg", "--cpus", "-m"))
    try:
        assert "script:  -m pkg --cpus -m" in drmaapool("jobs").stdout
        write(here, {"pkg/tools.py": MODULE.replace("old", "edited"), "pkg/__main__.py": ""})
        command("scontrol", "release", job_id)
        assert "['--cpus', '-m'] old old\n" in log_ending(log, "exited with status 0")
    finally:
        route.cancel(job_id)


@pytest.mark.compat
def test_a_module_runs_as_under_python(here):
    text = (
        "import sys; print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__.name)"
    )
    write(here, {"pkg/__init__.py": "", "pkg/facts.py": text})
    result = drmaapool("run", "--backend=local", "-f", "-m", "pkg.facts", "a")
    assert result.returncode == 0, result.stdout + result.stderr
    assert command(sys.executable, "-m", "pkg.facts", "a").stdout in result.stdout


@pytest.mark.parametrize(
    ("name", "missing"),
    [("pkg", "pkg.__main__"), ("pkg.typo.a", "pkg.typo"), ("bare.inner.typo", "bare.inner.typo")],
)
def test_a_module_that_its_package_lacks_is_refused_without_an_import(here, name, missing):
    write(here, {"pkg/__init__.py": "open('imported', 'w')", "bare/inner/a.py": ""})
    result = drmaapool("run", "--backend=local", "-m", name)
    assert (result.returncode, f"no module {missing!r}" in result.stderr) == (2, True)
    assert sorted(path.name for path in here.iterdir()) == ["bare", "pkg"]


def test_a_package_that_extends_its_path_is_searched_in_the_job(here):
    extend = "import os; __path__.append(os.path.abspath('more'))"
    write(here, {"pkg/__init__.py": extend, "more/extra.py": "print('found', 1 + 1)"})
    assert "found 2" in drmaapool("run", "--backend=local", "-f", "-m", "pkg.extra").stdout
    result = drmaapool("run", "--backend=local", "-f", "-m", "pkg")
    assert (result.returncode, "No module named pkg.__main__" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "Name the module"), (["a.py"], "leave out -m"), (["absent.a"], "no module 'absent'")],
)
def test_what_is_no_module_is_refused(here, words, message):
    result = drmaapool("run", "--backend=local", "-m", *words)
    assert (result.returncode, message in result.stderr) == (2, True)
    assert list(here.iterdir()) == []


@on(SLURM)
def test_following_ends_when_the_prologue_fails(run):
    result = run("", "--follow", "--prologue", "no-such-module load")
    assert result.returncode == 1
    assert "no-such-module: command not found" in result.stdout
    assert "without the script's exit status" in result.stderr


@on(SLURM)
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--queue", "nowhere"], "Queues on offer"),
        (["-f", "--queue", "short", "--walltime", "2h"], "can never run"),
        (["--resubmit", "many"], "whole number"),
        (["missing.py"], "no file 'missing.py'"),
        (["--backend", "allocation"], "names the batch system"),
    ],
)
def test_a_refusal_leaves_nothing(route, here, run, flags, message):
    result = run("", *flags)
    assert result.returncode != 0
    assert message in result.stderr
    assert not list(here.glob("shared/*"))
    wait_until(lambda: not route.live(jobs_of(here)))


@on(SLURM)
def test_nodes_for_an_allocation(run):
    script = "import drmaapool; print('granted', drmaapool.job_info().cpus_per_host)"
    result = run(script, "-f", "--nodes", "3", "--cpus", "2", "--queue", "multi")
    assert "granted (2, 2, 2)" in result.stdout, result.stderr


@on(SLURM, SGE)
@pytest.mark.slow
def test_a_checkpointed_map_outlasts_two_walltimes(route, here, run):
    flags = ("--follow", "--resubmit", "4", "--queue", route.short_queue)
    result = run(THREE_LEGS, *flags, arguments=[route.backend], timeout=450)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.dumps([n * n for n in range(12)]) in result.stdout
    assert (here / "drivers").read_text().split() == jobs_of(here)
    assert len(jobs_of(here)) >= 3
    assert (here / "calls").read_text().split() == [str(n) for n in range(12)]
    wait_until(lambda: not route.live((here / "workers").read_text().split()))
