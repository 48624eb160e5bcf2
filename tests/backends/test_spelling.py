import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drmaapool.backends import Unavailable
from drmaapool.backends.values import Node
from drmaapool.errors import ConfigError
from tests.backends.replay import (
    CLUSTERS,
    GB,
    MB,
    Player,
    backend,
    command_line,
    recorded,
    request,
    said,
    specification,
    text,
)

quick = settings(derandomize=True, deadline=None, max_examples=50, database=None)


@pytest.fixture(autouse=True)
def no_sbatch_defaults(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SBATCH_")]:
        monkeypatch.delenv(name)


def site(*complexes, pe_list="mpi smp two"):
    """A default Grid Engine with a gpu resource, and these lines of ``qconf -sc`` changed."""
    names = [line.split()[0] for line in complexes]
    lines = [line for line in text("sge/qconf_sc.txt").splitlines() if line.split()[0] not in names]
    return {
        "qconf -sc": said("\n".join((*lines, *complexes))),
        "qconf -spl": said("mpi\nother\nsmp\ntwo\n"),
        "qconf -sql": said("all.q\n"),
        "qconf -sq ": said(f"qname all.q\npe_list {pe_list}\n"),
        "qconf -sp mpi": said("allocation_rule $fill_up\n"),
        "qconf -sp two": said("allocation_rule 2\n"),
        "qconf -sp": said("allocation_rule $pe_slots\n"),
    }


SITE = {**site(), "sbatch --version": said("slurm-wlm 22.05.8\n")}
EVERYTHING = {
    "cpus": 4,
    "memory": 2 * GB,
    "gpus": 2,
    "walltime": 5400,
    "queue": "q",
    "account": "a",
}
SPELLED = {
    "slurm": "--cpus-per-task=4 --mem=2048 gpu:2 --time=01:30:00 --partition=q --account=a",
    "sge": "-pe~smp~4 h_rt=01:30:00,h_vmem=512M,gpu=0.5 -q~q -A~a -notify -r~n",
    "torque": "nodes=1:ppn=4:gpus=2 mem=2048mb walltime=01:30:00 -q~q -A~a -r~n",
    "pbs": "select=1:ncpus=4:mem=2048mb:ngpus=2 walltime=01:30:00 -q~q -A~a -r~n",
    "lsf": "-n~4 span[hosts=1] rusage[mem=2048MB] -M~2048MB -W~1:30 -q~q -P~a -rn"
    " -gpu~num=2/host:j_exclusive=yes",
}
SPELLED_RANKS = {
    "slurm": "--nodes=3 --ntasks=6 --ntasks-per-node=2 --mem=2048",
    "sge": "-pe~two~6 h_vmem=1024M",
    "torque": "nodes=3:ppn=2 mem=6144mb",
    "pbs": "select=3:ncpus=2:mpiprocs=2:ompthreads=1:mem=2048mb place=scatter",
    "lsf": "-n~6 span[ptile=2] rusage[mem=2048MB]",
}


def missing(wanted, line):
    return [part for part in wanted.split() if f"{part.replace('~', ' ')} " not in f"{line} "]


@pytest.mark.parametrize("name", CLUSTERS)
def test_every_need_is_spelled_for_both_routes(name):
    line = command_line(name, SITE, **EVERYTHING)
    assert not missing(SPELLED[name], line)
    assert "/dev/null" in line and line.endswith(" /shared/job.sh")
    if name != "lsf":
        assert not missing(SPELLED[name], specification(name, SITE, **EVERYTHING))


@pytest.mark.parametrize("name", CLUSTERS)
def test_ranks(name):
    assert not missing(SPELLED_RANKS[name], command_line(name, SITE, ranks=6, nodes=3, memory=GB))


@pytest.mark.parametrize("name", CLUSTERS)
def test_sizes_and_times_are_rounded_up_and_no_further(name):
    @quick
    @given(st.integers(1, 2**44), st.integers(1, 400 * 86400), st.integers(1, 128))
    def check(memory, walltime, cpus):
        needs = {"memory": memory, "walltime": walltime, "cpus": cpus}
        shares = cpus if name == "sge" else 1
        for line in (command_line(name, SITE, **needs), specification(name, SITE, **needs)):
            if line is None and name == "lsf":
                continue
            megabytes = re.search(r"mem=(\d+)(M|mb|MB)?\b", line)[1]
            assert 0 <= int(megabytes) * MB * shares - memory < MB * shares
            fields = re.search(r"(?:time=|h_rt=|-W )(\d+):([0-5]\d)(?::([0-5]\d))?", line).groups(0)
            seconds = sum(int(n) * unit for n, unit in zip(fields, (3600, 60, 1), strict=True))
            assert 0 <= seconds - walltime < (60 if name in ("slurm", "lsf") else 1)

    check()


@quick
@given(st.integers(1, 16), st.integers(2, 256))
def test_grid_engine_shares_gpus_between_slots(gpus, cpus):
    share = float(re.search(r"gpu=(\S+)", command_line("sge", SITE, gpus=gpus, cpus=cpus))[1])
    assert gpus <= share * cpus < gpus + 1e-9


@pytest.mark.parametrize("name", CLUSTERS)
@quick
@given(st.text(max_size=300))
def test_any_name_is_made_legal(name, wanted):
    legal = backend(name).job_name(wanted)
    assert 0 < len(legal) <= 200 and legal.isprintable()
    assert name == "slurm" or re.fullmatch(r"[A-Za-z][\w.-]*", legal, re.ASCII)


@pytest.mark.parametrize(
    ("name", "native", "present", "absent"),
    [
        ("slurm", "--mem-per-cpu=1G -t 5 -c2", "--mem-per-cpu=1G -t~5", "--mem=|--time|--cpus"),
        ("slurm", "--gpus 1 -pother", "--mem=2048", "--gres|--partition"),
        ("slurm", "--gres=scratch:9", "--gpus-per-node=2 --gres=scratch:9", "gres=gpu"),
        ("slurm", "--gres=gpumem:9g", "--gpus-per-node=2 --gres=gpumem:9g", "gres=gpu:"),
        ("slurm", "--gres=tmp:1,gpu:a100:1", "--gres=tmp:1,gpu:a100:1", "gpu:2|per-node"),
        ("sge", "-soft -q b", "-q~q -soft~-q~b", "-soft.*-q q"),
        ("sge", "-l h_rt=5 -pe x 2 -q b", "h_vmem=1024M,gpu=1 h_rt=5", "01:30:00|smp|-q q"),
        ("sge", "-soft -l h_rt=5", "-l~h_rt=01:30:00,h_vmem=512M,gpu=0.5", "-soft.*h_vmem"),
        ("torque", "-lwalltime=5,pmem=1gb", "walltime=5 pmem=1gb", "01:30:00| mem="),
        ("torque", "-l nodes=1:big:ppn=2", "nodes=1:big:ppn=2:gpus=2", "ppn=4"),
        ("pbs", "-l select=1:ncpus=3", "select=1:ncpus=3:mem=2048mb:ngpus=2", "ncpus=4"),
        ("pbs", "-l mem=1gb -v A=1", "select=1:ncpus=4:mem=1gb:ngpus=2", " mem=|-v.*-v"),
        ("lsf", "-W 5 -R rusage[mem=1GB]", "-W~5 span[hosts=1]", r"1:30|mem=2048"),
        ("lsf", "-M9 -Rrusage[mem=9] -W5 -qb", "-M~9 rusage[mem=9] -W~5", "2048|1:30|-q q"),
        ("lsf", "-n2 -Rspan[ptile=1] -Pb", "-n~2 span[ptile=1] -P~b", "-n 4|hosts=1|-P a"),
    ],
)
def test_native_replaces_what_clashes(name, native, present, absent):
    line = command_line(name, SITE, **EVERYTHING, native=tuple(native.split()))
    assert not missing(present, line)
    assert not re.search(absent, line)


@pytest.mark.parametrize(
    ("name", "native"),
    [
        ("slurm", ("--array=1-3",)),
        *(("slurm", (word,)) for word in ("-a1-3", "--arr=1-3")),
        ("sge", ("-sync", "y")),
        ("torque", ("-t1-3",)),
        ("pbs", ("-W", "block=true")),
        ("torque", ("-l", "select=1:ncpus=4")),
        ("pbs", ("-J", "1-2")),
        ("lsf", ("stray",)),
    ],
)
def test_native_that_would_mislead_is_refused(name, native):
    with pytest.raises(ConfigError, match="native="):
        command_line(name, native=native)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *(("slurm", {"native": (n,)}) for n in ("--", "--mem=4G", "--time=10:30", "--nice=5")),
        ("slurm", {"native": ("--comment=a=b",)}),
        ("slurm", {"gpus": 1}),
        ("slurm", {"script": "/a b/job.sh"}),
        ("sge", {"account": "a b"}),
        ("sge", {"native": ("-tc", "2")}),
        ("torque", {"native": ("-V",)}),
        ("pbs", {"native": ("-P", "project")}),
        ("pbs", {"native": ("-l", "scratch=1gb")}),
        ("pbs", {"script": "/it's/job.sh"}),
    ],
)
def test_what_libdrmaa_would_mangle_goes_by_command(name, fields):
    assert specification(name) is not None
    assert specification(name, **fields) is None


def test_slurm_drmaa_gets_the_one_form_that_it_reads(monkeypatch):
    assert "--constraint=fast --qos=x" in specification("slurm", native=("-Cfast", "-q", "x"))
    monkeypatch.setenv("SBATCH_ACCOUNT", "mine")
    assert specification("slurm") is None


@pytest.mark.parametrize("name", CLUSTERS)
def test_disk(name):
    assert backend(name).can_request_disk({}) == (name == "slurm")
    assert ("3072" in command_line(name, disk=3 * GB)) == (name == "slurm")
    assert backend(name).can_request_disk({"disk_resource": "scratch"})
    line = command_line(name, disk=3 * GB, options={"disk_resource": "scratch"})
    assert re.search("(--tmp|scratch)=3072", line)


@pytest.mark.parametrize("name", CLUSTERS)
def test_excluded_hosts_go_where_they_are_promised(name):
    line = command_line(name, exclude_hosts=("bad1", "bad2"))
    assert ("bad1" in line and "bad2" in line) == backend(name).can_exclude_hosts


@pytest.mark.parametrize("spell", [command_line, specification])
def test_slurm_avoids_the_users_nodes_and_the_bad_ones(spell):
    line = spell("slurm", native=("--exclude=n[1-2]",), exclude_hosts=("bad",))
    assert re.findall(r"--exclude=(\S+)", line)[-1] == "n[1-2],bad"


@pytest.mark.parametrize(
    ("named", "real", "version"),
    [("pbs", "torque", "Version: 6.1.3"), ("torque", "pbs", "pbs_version = 23.06.06")],
)
def test_torque_and_pbs_are_not_taken_for_each_other(named, real, version):
    answers = {"qstat --version": said(version)}
    assert command_line(real, answers)
    with pytest.raises(ConfigError, match=f"Use backend='{real}'"):
        command_line(named, answers)


def test_a_pbs_array_must_be_rerunnable():
    assert "-J 1-2" in command_line("pbs", count=2)
    assert "-r y" in command_line("pbs", count=2)
    assert "-r n" not in command_line("pbs", count=2)


def test_lsf_memory_reserved_by_the_task():
    answers = {"bparams": said("\tRESOURCE_RESERVE_PER_TASK = Y\n")}
    assert "rusage[mem=512MB] -M 2048MB" in command_line("lsf", answers, cpus=4, memory=2 * GB)


@pytest.mark.parametrize(
    ("complex_", "spelled"),
    [
        ("h_vmem h_vmem MEMORY <= YES JOB 0 0", "-w~e h_vmem=2048M"),
        ("mem_free mf MEMORY <= YES YES 0 0", "-w~n mem_free=512M"),
        ("tmem tmem MEMORY <= FORCED NO 0 0", "-w~n tmem=2048M"),
    ],
)
def test_grid_engine_memory_resource(complex_, spelled):
    assert not missing(spelled, command_line("sge", site(complex_), cpus=4, memory=2 * GB))


def test_grid_engine_takes_a_parallel_environment_that_the_queue_offers():
    assert "-pe other 4" in command_line("sge", site(pe_list="mpi,[n1=other]"), cpus=4)
    assert "-pe mpi 4" in command_line("sge", site(), ranks=4)
    with pytest.raises(ConfigError, match="parallel_environment"):
        command_line("sge", site(pe_list="mpi"), cpus=4)


def test_grid_engine_asks_its_site_once():
    sge, run = backend("sge"), Player(site())
    sge.resolve(request(**EVERYTHING), run)
    sge.resolve(request(**EVERYTHING), run)
    assert len(run.commands) == len(set(run.commands))
    assert {command.split()[0] for command in run.commands} == {"qconf"}


def test_grid_engine_without_qconf():
    assert "h_vmem=1024M" in command_line("sge", memory=GB)
    with pytest.raises(ConfigError, match="gpu_resource"):
        command_line("sge", gpus=1)
    options = {"parallel_environment": "omp", "memory_resource": "vf"}
    assert not missing("-pe~omp~2 vf=512M", command_line("sge", cpus=2, memory=GB, options=options))


def test_an_outage_is_not_a_site_without_parallel_environments():
    with pytest.raises(Unavailable):
        command_line("sge", {"qconf": recorded("sge/controller_down.txt", "qstat")}, cpus=2)


@pytest.mark.parametrize("name", ["torque", "pbs"])
def test_pbsdsh_is_given_a_nodes_first_line_in_the_node_file(name, tmp_path):
    (tmp_path / "hosts").write_text("a\na\nb\nb\n")
    environ = {"PBS_NODEFILE": str(tmp_path / "hosts")}
    words = backend(name).node_command(Node("b", 2, None, None), environ, Player({}))
    assert words == ["pbsdsh", "-n", "2", "--"]
