import shlex

import cloudpickle
import pytest

from drmaapool.backends import Output, choose_backend, detect, sge
from drmaapool.errors import ConfigError
from tests.backends.replay import CLUSTERS, environment, recorded, said

DOWN = Output(1, "", "no contact")


class Machine:
    """A login node with only what a test puts on it."""

    def __init__(self, folder):
        self.folder = folder
        places = ("PATH", "SGE_ROOT", "PBS_SERVER_HOME", "LSF_ENVDIR")
        self.environ = {
            **dict.fromkeys(places, str(folder)),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PBS_CONF_FILE": str(folder / "pbs.conf"),
        }
        self.log = folder / "log"
        self.log.touch()

    def command(self, name, output=DOWN):
        (self.folder / name).write_text(
            f'#!/bin/sh\necho {name} "$@" >> {self.log}\n'
            f"printf %s {shlex.quote(output.stdout)}\nexit {output.status}\n"
        )
        (self.folder / name).chmod(0o700)

    def install(self, system, up=True):
        self.command("qsub")
        if system == "slurm":
            (self.folder / "slurm.conf").touch()
            self.command("sbatch")
            self.command("scontrol", said(f"Slurmctld(primary) at a is {'UP' if up else 'DOWN'}"))
        elif system == "sge":
            (self.folder / "default/common").mkdir(parents=True)
            (self.folder / "default/common/act_qmaster").write_text("localhost\n")
            self.command("qconf", said("all.q") if up else DOWN)
        elif system == "lsf":
            (self.folder / "lsf.conf").touch()
            self.command("bsub")
        else:
            self.command("qstat", recorded(f"{system}/version.txt", "qstat --version"))

    def chosen(self):
        return choose_backend(None, self.environ).name


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("system", CLUSTERS)
def test_a_system_is_found_even_while_it_is_down(machine, system):
    machine.install(system, up=False)
    assert machine.chosen() == system
    assert [name for name, evidence in detect(machine.environ).items() if evidence.found] == [
        system
    ]
    assert "sub" not in machine.log.read_text()


def test_commands_and_stale_variables_alone_are_no_cluster(machine, tmp_path):
    for name in ("qsub", "qstat", "sbatch", "bsub"):
        machine.command(name)
    machine.environ = {**environment("sge/env_plain.txt", tmp_path), **machine.environ}
    assert machine.chosen() == "local"


def test_slurms_look_alikes(machine):
    machine.install("slurm")
    machine.command("qstat", Output(2, "Unknown option: version", ""))
    machine.command("bsub")
    assert machine.chosen() == "slurm"


def test_slurm_with_its_configuration_elsewhere(machine):
    machine.install("slurm", up=False)
    del machine.environ["SLURM_CONF"]
    assert machine.chosen() == "slurm"


def test_grid_engine_without_commands(machine):
    machine.install("sge")
    machine.environ["PATH"] = str(machine.folder / "nothing")
    assert machine.chosen() == "sge"


@pytest.mark.parametrize(("up", "chosen"), [(False, "local"), (True, "sge")])
def test_debians_default_cell(machine, monkeypatch, up, chosen):
    monkeypatch.setattr(sge, "_DEBIAN_ROOT", machine.environ.pop("SGE_ROOT"))
    machine.install("sge", up)
    assert machine.chosen() == chosen


def test_a_retired_system_loses_to_one_that_answers(machine):
    machine.install("sge", up=False)
    machine.install("slurm")
    assert machine.chosen() == "slurm"


def test_two_live_systems(machine):
    machine.install("sge")
    machine.install("slurm")
    with pytest.raises(ConfigError, match=r"(?s)slurm.conf.*qmaster.*backend='slurm' or"):
        machine.chosen()
    machine.environ["SLURM_JOB_ID"] = "4"
    assert machine.chosen() == "slurm"


@pytest.mark.parametrize("name", [*CLUSTERS, "local"])
def test_a_named_backend_costs_no_probe_and_can_be_pickled(machine, name):
    machine.install("torque")
    backend = choose_backend(name, machine.environ)
    assert cloudpickle.loads(cloudpickle.dumps(backend)).name == name
    assert choose_backend(backend, machine.environ) is backend
    assert machine.log.read_text() == ""


@pytest.mark.parametrize(
    ("typed", "meant"), [("slrum", "slurm"), ("SGE", "sge"), ("pbspro", "pbs")]
)
def test_did_you_mean(typed, meant):
    with pytest.raises(ConfigError, match=f"Did you mean '{meant}'"):
        choose_backend(typed, {})


@pytest.mark.parametrize(
    ("drms_info", "implementation", "owner"),
    [
        ("SGE 8.1.9", "SGE 8.1.9", "sge"),
        ("SLURM", "DRMAA for Slurm 1.2.0-dev.158e2fb", "slurm"),
        ("Torque", "DRMAA for PBS Pro v. 1.0.19", "torque"),
        ("Torque/PBS", "torque v. 6.1.3 (by DSP Team)", "torque"),
        ("PBS Professional", "DRMAA for PBS Pro v. 1.0.19", "pbs"),
    ],
)
def test_a_library_has_one_owner(drms_info, implementation, owner):
    owners = [n for n in CLUSTERS if choose_backend(n, {}).owns_library(drms_info, implementation)]
    assert owners == [owner]


def test_torques_own_library_is_not_trusted():
    torque = choose_backend("torque", {})
    assert "drop" in torque.library_fault(["drmaa_job_name", "drmaa_remote_command"])
    assert torque.library_fault(["drmaa_native_specification"]) is None
