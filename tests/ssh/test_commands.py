"""The command line, for a site that is reached with ssh."""

import json
import re
import signal
import sys

import pytest

import drmaapool as package
from drmaapool.cli import main
from tests.cli.running import COMMAND, drmaapool, running
from tests.routes import SGE
from tests.systems import wait_until


def pretend(site, name, version):
    """Have the site's Python report another version of a package."""
    site.write(f"other/{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    site.run("echo 'export PYTHONPATH=~/other' >>~/.profile")


def steps(report):
    return {step["name"]: step["ok"] for step in report["steps"]}


def test_a_mismatch_is_an_error_before_any_job(ssh_site, here):
    pretend(ssh_site, "cloudpickle", "99.0")
    with pytest.raises(
        package.ConfigError,
        match=r"(?s)cloudpickle: 99.0 there.*PYTHONPATH=.*other.*drmaapool sync",
    ):
        package.Pool(1, ssh=ssh_site.alias)
    wait_until(lambda: not ssh_site.leftovers())


def test_a_package_is_checked_once_the_driver_imports_it(ssh_site, here):
    pretend(ssh_site, "pandas", "0.25")
    script = f"""
import drmaapool
with drmaapool.Pool(1, ssh={ssh_site.alias!r}) as pool:
    import pandas
    try:
        pool.map(len, [pandas.DataFrame()])
    except drmaapool.ConfigError as error:
        print(error, len(pool.status().jobs), "jobs")
"""
    with running(sys.executable, "-c", script) as driver:
        said, errors = driver.communicate(timeout=150)
    assert re.search(r"(?s)pandas: 0.25 there.* 0 jobs", said), errors


def test_doctor_checks_the_site_and_the_connection(ssh_site, here):
    pretend(ssh_site, "tqdm", "99.0")
    # As for a user who keeps the same file on both machines.
    ssh_site.write(".config/dask/drmaapool.yaml", f"drmaapool:\n  ssh: {ssh_site.alias}\n")
    result = drmaapool("doctor", "--ssh", ssh_site.alias, "--shared-dir=~/files", "--queue=main")
    assert result.returncode == 0, result.stdout + result.stderr
    for line in (
        "tqdm: 99.0 there",
        "queue = main  (--queue)",
        f"the node reads and writes {ssh_site.home}/files",
        "ok     through ssh",
        "Pools work at rig-slurm.",
    ):
        assert line in result.stdout
    assert "Welcome" not in result.stdout
    wait_until(lambda: not ssh_site.leftovers())


def test_doctor_says_which_step_fails(ssh_site, here, capsys):
    def examine(*flags):
        assert main(["doctor", "--json", "--ssh", ssh_site.alias, *flags]) == 1
        report = json.loads(capsys.readouterr().out)
        return report, [name for name, ok in steps(report).items() if ok is False]

    assert examine("--python=/no/python")[1] == ["packages"]
    pretend(ssh_site, "numpy", "1.0")
    report, failed = examine("--queue=nowhere")
    assert failed == ["packages", "accepted"] and steps(report)["through ssh"] is None
    assert report["differences"][0]["name"] == "numpy" and report["differences"][0]["problem"]
    assert report["site"]["executable"].startswith(ssh_site.python)
    ssh_site.proxy().cut()
    assert examine()[1] == ["ssh"]


def test_an_interrupted_doctor_leaves_nothing_at_the_site(ssh_site, here):
    with running(*COMMAND, "doctor", "--ssh", ssh_site.alias, "--native=--hold") as doctor:
        wait_until(ssh_site.jobs, 120)
        doctor.send_signal(signal.SIGINT)
        assert doctor.wait(60) == 130
    wait_until(lambda: not ssh_site.leftovers())


@pytest.mark.parametrize("ssh_site", [SGE], ids=["sge"], indirect=True)
def test_a_map_is_listed_resized_and_followed(ssh_site, here, monkeypatch):
    (here / "config").mkdir()
    profile = {"ssh": ssh_site.alias, "shared_dir": "~/files"}
    (here / "config/drmaapool.yaml").write_text(
        json.dumps({"drmaapool": {"profiles": {"uni": profile}}})
    )
    monkeypatch.setenv("DASK_CONFIG", str(here / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(here / "state"))
    command = "until [ -e go ]; do sleep 0.1; done; echo {} $(id -un)"

    def run(*words):
        result = drmaapool(*words, "--profile=uni")
        assert result.returncode == 0, result.stderr
        return result.stdout

    with running(*COMMAND, "map", "--profile=uni", "-P1", "--log-dir=logs", command, "a") as driver:
        [job] = wait_until(ssh_site.jobs, 120)
        [pool] = wait_until(
            lambda: [
                each for each in json.loads(run("jobs", "--json"))["pools"] if each["running"]
            ],
            120,
        )
        assert (pool["ssh"], [each["id"] for each in pool["jobs"]]) == (ssh_site.alias, [job])
        assert "the ceiling is now 3" in run("resize", "3", "--timeout=2min")
        with running(*COMMAND, "logs", "--follow") as logs:
            assert "==>" in logs.stdout.readline()
            assert "No pool here is abandoned" in run("clean")
            assert logs.poll() is None
            ssh_site.run("touch go")
            assert driver.communicate(timeout=120)[0] == f"a {ssh_site.user}\n"
            logs.communicate(timeout=60)
            assert logs.returncode == 0
    assert f"no pools in {ssh_site.alias}:{ssh_site.home}/files" in run("jobs")


def test_clean_cancels_what_a_killed_site_left(ssh_site, here, capsys):
    words = ["map", "--ssh", ssh_site.alias, "--native=--hold", "true", "a"]
    with running(*COMMAND, *words):
        [job] = wait_until(ssh_site.jobs, 120)
        records = "cat ~/.drmaapool/*/*.json"
        wait_until(lambda: f'"{job}"' in ssh_site.run(records, check=False).stdout)
        pids = " ".join(map(str, ssh_site.processes()))
        ssh_site.run(f"kill -STOP {pids}; kill -KILL {pids}", check=False)
    wait_until(lambda: not ssh_site.processes())
    assert main(["jobs", "--ssh", ssh_site.alias]) == 0
    assert re.search(f"(?s)on slurm at rig-slurm.*is dead.*{job}", capsys.readouterr().out)
    assert main(["clean", "--ssh", ssh_site.alias]) == 0
    assert f"cancelled {job}" in capsys.readouterr().out
    wait_until(lambda: not ssh_site.leftovers())


def test_run_is_refused(here, capsys):
    (here / "script.py").touch()
    assert main(["run", "--ssh=uni", "script.py"]) == 2
    assert "Run it on uni" in capsys.readouterr().err
