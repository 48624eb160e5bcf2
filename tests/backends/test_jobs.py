"""Each backend's commands, against its real batch system and against its stand-in."""

import json
import os
import sys
from pathlib import Path

import pytest

import drmaapool
from drmaapool.backends import ArrayTooLarge, QueueFull, Unavailable, portable_environment
from drmaapool.backends.shell import run_command
from drmaapool.errors import SubmitError
from tests import standins
from tests.backends.replay import GB, backend, request
from tests.systems import require, wait_until

REAL = ("slurm", "sge", "torque", "pbs")
STAND_INS = tuple(f"{name}-standin" for name in standins.SYSTEMS)
SCRIPT = """#!/bin/bash
export PYTHONPATH={root}
{python} -c 'import json, drmaapool.backends as b; print(json.dumps(vars(b.job_info())))' \\
    > {folder}/draft.$$ && mv {folder}/draft.$$ "{folder}/{job_id}.json"
exec sleep 170
"""


class System:
    def __init__(self, name, folder, variables):
        self.backend, self.folder = backend(name), folder
        self.environ = portable_environment({**os.environ, **variables}, self.backend)
        self.ids = []
        self.script = folder / "job.sh"
        root = Path(drmaapool.__file__).parents[1]
        job_id = self.backend.shell_job_id
        self.script.write_text(
            SCRIPT.format(root=root, python=sys.executable, folder=folder, job_id=job_id)
        )
        self.script.chmod(0o700)

    def run(self, argv):
        return run_command(argv, self.environ)

    def submit(self, **fields):
        self.request = self.backend.resolve(request(script=str(self.script), **fields), self.run)
        output = self.run(self.backend.submit_command(self.request))
        ids = self.backend.submitted_ids(self.request, output)
        self.ids += ids
        return ids

    def status(self):
        return self.backend.status(self.ids, self.run)

    def live(self):
        return [job for job, s in self.status().items() if s.state in ("pending", "running")]

    def cancel(self):
        try:
            self.backend.cancel(self.ids, self.run)
        except Unavailable:
            return False
        return True


@pytest.fixture
def system(request, tmp_path):
    name, _, stand_in = request.param.partition("-")
    if not stand_in:
        require(name)
    system = System(name, tmp_path, standins.install(name, tmp_path) if stand_in else {})
    yield system
    if stand_in:
        standins.stop(tmp_path)
    else:
        wait_until(system.cancel)


@pytest.mark.parametrize("system", REAL + STAND_INS, indirect=True)
def test_the_life_of_jobs(system):
    needs = {"name": "1 é/x", "cpus": 2, "memory": GB, "walltime": 180}
    ids = system.submit(count=2, **needs) + system.submit(**needs)
    for job, index in zip(ids, (1, 2, None), strict=True):
        path = system.folder / f"{job}.json"
        wait_until(path.exists, timeout=120)
        info = json.loads(path.read_text())
        assert (info["backend"], info["job_id"]) == (system.backend.name, job)
        assert (info["array_index"], info["cpus"]) == (index, 2)
    wait_until(lambda: [s.state for s in system.status().values()] == ["running"] * 3)
    assert sorted(system.backend.find(system.request, system.run)) == sorted(ids)
    assert system.backend.find(request(), system.run) == []
    assert system.backend.time_limit(ids[0], system.run) == 180
    assert info["queue"] in system.backend.queues(system.run)
    assert system.cancel()
    wait_until(lambda: not system.live(), timeout=120)
    assert system.cancel()


@pytest.mark.parametrize(
    "system", ["torque", "pbs", "torque-standin", "pbs-standin"], indirect=True
)
def test_scattered_elements_of_an_array_are_cancelled_and_no_others(system):
    ids = system.submit(count=8, native=("-h",))
    wait_until(lambda: system.live() == ids and "created" not in system.status()[ids[-1]].reason)
    system.backend.cancel([ids[n] for n in (0, 1, 3, 5, 7)], system.run)
    wait_until(lambda: system.live() == [ids[n] for n in (2, 4, 6)])


@pytest.mark.parametrize("system", REAL + STAND_INS, indirect=True)
def test_an_unknown_queue_is_refused(system):
    with pytest.raises(SubmitError, match=r"(?i)queue|partition"):
        system.submit(queue="nosuch")


@pytest.mark.parametrize("system", REAL + STAND_INS, indirect=True)
def test_a_request_that_can_never_run(system):
    try:
        (job, _) = system.submit(cpus=999, count=2)
    except SubmitError as refusal:
        assert "refused" in str(refusal)
    else:
        wait_until(lambda: system.status()[job].hopeless)
        assert system.status()[job].reason


@pytest.mark.parametrize("system", ["sge"], indirect=True)
def test_grid_engine_takes_a_load_value_and_a_shared_gpu(system):
    (job,) = system.submit(cpus=4, gpus=1, native=("-h",))
    assert "gpu=0.25" in system.run(["qstat", "-j", job]).stdout
    (job,) = system.submit(memory=GB, options={"memory_resource": "mem_free"}, native=("-h",))
    assert "mem_free=1024M" in system.run(["qstat", "-j", job]).stdout


@pytest.mark.parametrize("system", ["slurm"], indirect=True)
def test_the_users_squeue_filters_hide_nothing(system):
    system.environ |= {"SQUEUE_STATES": "R", "SQUEUE_NAMES": "other", "SCANCEL_NAME": "other"}
    system.environ["SCANCEL_USER"] = "nobody"
    assert system.submit(native=("--hold",)) == system.live()
    assert system.cancel()
    wait_until(lambda: not system.live())


@pytest.mark.parametrize("system", STAND_INS, indirect=True)
def test_limits_outages_and_no_history(system):
    standins.configure(system.folder, paused=True, max_array=2, max_jobs=2)
    with pytest.raises(ArrayTooLarge):
        system.submit(count=3)
    assert system.submit(count=2) == system.live()
    with pytest.raises(QueueFull):
        system.submit()
    standins.configure(system.folder, paused=True, down=True)
    with pytest.raises(Unavailable):
        system.status()
    assert not system.cancel()
    standins.configure(system.folder, paused=True, history=False)
    assert system.cancel()
    wait_until(lambda: system.status() == {})


@pytest.mark.parametrize("system", ["torque-standin", "pbs-standin"], indirect=True)
def test_a_job_that_reaches_its_walltime(system):
    (job,) = system.submit(walltime=1)
    wait_until(lambda: not system.live())
    assert system.status()[job].ended_by == "walltime"
