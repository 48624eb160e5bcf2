"""Sites' published rules, and what the manuals say of settings that the rig lacks."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from drmaapool import ConfigError, SubmitError, job_info
from drmaapool.backends import ArrayTooLarge, JobStatus, Output, QueueFull, portable_environment
from drmaapool.backends.spelling import user_name
from drmaapool.config.options import load_options
from drmaapool.jobs.folder import Folder
from drmaapool.jobs.template import JobTemplate, shape_of
from tests.backends.replay import CLUSTERS, GB, Player, backend, command_line, request, said
from tests.backends.test_spelling import site as grid_engine
from tests.jobs.test_ledger import Desk

SITES = yaml.safe_load(Path(__file__).with_name("sites.yaml").read_text())


def template_for(folder, **given):
    options = load_options(given, for_pool=True)
    private = Folder(str(folder), "pool")
    template = JobTemplate(options, backend(options.backend), "pool", private, "logs", {}, {})
    return template, shape_of(options.needs)


@pytest.mark.parametrize("site", SITES, ids=lambda site: site["site"])
def test_a_short_profile_gives_the_request_that_the_guide_asks_for(site, tmp_path):
    template, shape = template_for(tmp_path, **site["profile"])
    complexes = [
        f"{name} {name} MEMORY <= YES {'YES' if unit == 'slot' else 'JOB'} 0 0"
        for name, unit in site.get("counted", {}).items()
    ]
    system = backend(site["profile"]["backend"])
    resolved = system.resolve(template.request(shape, 1), Player(grid_engine(*complexes)))
    line = " ".join(system.submit_command(resolved)[:-1]) + " "
    assert [part for part in site["request"] if f" {part} " not in line] == []
    assert [part for part in site.get("never", ()) if part in line] == []


def test_the_sites_cover_every_batch_system():
    assert {site["profile"]["backend"] for site in SITES} == set(CLUSTERS)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("slurm", "--exclusive --mem=0"),
        ("sge", "exclusive=true"),
        ("pbs", "select=1:ncpus=1 place=exclhost"),
        ("torque", "-n"),
        ("lsf", "-x"),
    ],
)
def test_a_whole_node_is_not_limited_to_one_workers_memory(name, words):
    answers = grid_engine("exclusive excl BOOL EXCL YES YES 0 0")
    line = command_line(name, answers, whole_node=True, memory=0)
    assert set(words.split()) <= set(line.split())
    assert "mem" not in line.replace("--mem=0", "")


@pytest.mark.parametrize(
    ("row", "status"),
    [
        ("PENDING|a,b|PartitionTimeLimit", JobStatus("pending", "PartitionTimeLimit")),
        ("PENDING|a,b|InvalidAccount", JobStatus("pending", "InvalidAccount", hopeless=True)),
        ("EXPEDITING|a|None", JobStatus("pending")),
        ("SPECIAL_EXIT|a|JobHeldUser", JobStatus("failed", "SPECIAL_EXIT (JobHeldUser)")),
        ("REVOKED|a|None", JobStatus("running", "REVOKED")),
        *(
            (f"PENDING|a|{why}", JobStatus("failed", why, ended_by="node"))
            for why in ("launch failed requeued held", "user env retrieval failed requeued held")
        ),
    ],
)
def test_slurm_states(row, status):
    run = Player({"squeue": said(f"JOBID|STATE|PARTITION|REASON\n1|{row}\n")})
    assert backend("slurm").status(["1"], run) == {"1": status}


def test_slurms_full_queue_is_waited_for_even_when_sbatch_is_still_retrying():
    message = "sbatch: error: Slurm job queue full, sleeping and retrying"
    with pytest.raises(QueueFull):
        backend("slurm").submitted_ids(request(), Output(124, "", message))


def test_slurm_memory_by_the_gpu():
    environ = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_GPU": "1024", "SLURM_GPUS_ON_NODE": "2"}
    assert job_info(environ).memory == 2 * GB
    assert portable_environment(environ, backend("slurm")) == {}


def test_a_users_settings_are_not_taken_for_a_jobs_variables():
    environ = {"PBS_ACCOUNT": "P1", "SLURM_SACK_SOCKET": "/run/sack"}
    assert portable_environment(environ, backend("pbs")) == environ


@pytest.mark.parametrize(
    ("name", "refusal", "can_clear"),
    [
        ("slurm", "QOSMaxSubmitJobPerUserLimit (job submit limit)", False),
        ("slurm", "AssocGrpSubmitJobsLimit (job submit limit)", True),
        ("slurm", "Slurm job queue full", True),
        ("pbs", "qsub: would exceed queue workq's per-user limit", False),
        ("pbs", "qsub: would exceed queue workq's limit", True),
        ("torque", "Maximum number of jobs already in queue for user", False),
        ("lsf", f"User <{user_name()}>: Pending job threshold reached", False),
        ("lsf", "Pending job threshold reached", True),
    ],
)
def test_only_a_shared_limit_can_clear_while_the_user_has_no_job(name, refusal, can_clear):
    empty = {
        "squeue": said("JOBID|STATE|ACCOUNT\n1|COMPLETED|a\n"),
        "qstat": said(""),
        "bjobs": Output(255, "", "No unfinished job found"),
    }
    assert backend(name).limit_can_clear(request(), refusal, Player(empty)) == can_clear


def test_a_qstat_with_a_cache_is_bypassed_and_its_errors_are_read_on_either_stream():
    listing = "qstat: Unknown Job Id 7.h\nJob Id: 8.h\n    job_state = R\n"
    run = Player({"QSCACHE_BYPASS=true qstat": Output(153, listing, "")})
    assert backend("pbs").status(["7.h", "8.h"], run) == {"8.h": JobStatus("running")}


def test_pbs_jobs_that_must_not_rerun_go_in_one_by_one():
    refusal = Output(2, "", "qsub:  cannot submit non-rerunable Array Job")
    with pytest.raises(ArrayTooLarge):
        backend("pbs").submitted_ids(request(count=2), refusal)


def test_pbs_without_select():
    refusal = Output(32, "", 'qsub: Error: The system doesn\'t support the use of "-l select".')
    with pytest.raises(SubmitError, match="'resource_style': 'job-wide'"):
        backend("pbs").submitted_ids(request(), refusal)
    wide = {"resource_style": "job-wide"}
    native = ("-l", "ncpus=48", "-l", "mem=190GB")
    line = command_line("pbs", cpus=2, memory=GB, native=native, options=wide)
    assert "-l ncpus=48 -l mem=190GB -v" in line and "select" not in line
    line = command_line("pbs", ranks=4, nodes=2, cpus=2, memory=GB, options=wide)
    assert "-l ncpus=8 -l mem=4096mb -v" in line
    with pytest.raises(ConfigError, match="'select' or 'job-wide'"):
        command_line("pbs", options={"resource_style": "flat"})


@pytest.mark.parametrize(
    ("variable", "names", "ids"),
    [
        ("SGE_HGR_gpu", "gpu0 gpu3", ("0", "3")),
        ("SGE_HGR_gpu_card", "1", ("1",)),
        ("SGE_HGR_GPU", "GPU-8f1-a2", ("GPU-8f1-a2",)),
        ("SGE_HGR_gpu_mem", "4", None),
        ("SGE_HGR_gpu", "0.500000", None),
    ],
)
def test_grid_engines_resource_maps(variable, names, ids):
    assert job_info({"JOB_ID": "1", "SGE_TASK_ID": "undefined", variable: names}).gpu_ids == ids


@pytest.mark.parametrize(
    ("resource", "granted", "ids"),
    [
        ("tesla tsl RSMAP", {"tesla": "card2 card3", "gpu_ram": "8"}, ("2", "3")),
        ("gpu gpu RSMAP", {"gpu_type": "a100", "gpu": "1"}, ("1",)),
        ("gpu gpu INT", {"gpu": "2"}, None),
    ],
)
def test_only_the_resource_map_that_was_asked_for_names_devices(resource, granted, ids):
    answers = grid_engine(f"{resource} <= YES HOST 0 0")
    line = command_line("sge", answers, gpus=2, options={"gpu_resource": resource.split()[1]})
    environ = {"JOB_ID": "1", "SGE_TASK_ID": "undefined"}
    environ |= {f"SGE_HGR_{name}": value for name, value in granted.items()}
    environ |= re.findall(r"-v (\w+)=(\w+)", line)
    assert job_info(environ).gpu_ids == ids


def test_grid_engine_does_not_fill_a_host_that_it_shares():
    with pytest.raises(ConfigError, match="no EXCL resource"):
        command_line("sge", grid_engine(), whole_node=True, native=("-P", "physics"))
    assert "-q whole.q" in command_line("sge", grid_engine(), whole_node=True, queue="whole.q")


def test_grid_engine_gpus_by_the_host_and_in_whole_units():
    by_host = grid_engine("gpu gpu RSMAP <= YES HOST 0 0")
    assert "gpu=1 " in command_line("sge", by_host, cpus=4, gpus=1)
    assert "gpu=2 " in command_line("sge", by_host, ranks=6, nodes=3, gpus=1)
    by_slot = grid_engine("gpu gpu RSMAP <= YES YES 0 0")
    assert "gpu=1 " in command_line("sge", by_slot, cpus=2, gpus=2)
    with pytest.raises(ConfigError, match="multiple of `cpus`"):
        command_line("sge", by_slot, cpus=4, gpus=1)


@pytest.mark.parametrize("limit", ["90.0/host", "01:30:00", "1:30:00/host"])
def test_lsf_limits(limit):
    assert backend("lsf").time_limit("1", Player({"bjobs": said(f"1|0|{limit}\n")})) == 5400


@pytest.mark.parametrize("test", ["mem>100", "mem=100"])
def test_an_lsf_selection_reserves_nothing(test):
    native = tuple(shlex.split(f"-R select[{test}]"))
    assert "rusage[mem=1024MB]" in command_line("lsf", memory=GB, native=native)


def test_lsfs_job_id_on_standard_error():
    output = Output(0, "", "Job <7> is submitted to queue <q>.\n")
    assert backend("lsf").submitted_ids(request(), output) == ["7"]


def test_a_job_that_is_never_listed_is_given_up_after_a_minute():
    desk = Desk(1)
    (job,) = desk.submit()
    for seconds, waited_for in ((1, True), (50, True), (10, False)):
        desk.wait(seconds)
        desk.answer({})
        assert (job in desk.ledger.open) == waited_for


def test_slurms_gpus_on_each_node_are_those_of_this_array_element():
    listing = (
        "JobId=7 ArrayJobId=7\n     Nodes=a[1-2] Mem=1 GRES=gpu:a100:2(IDX:0,2),gpu:t4:1(IDX:3)\n"
        "     Nodes=b Mem=1 GRES=\n\nJobId=8 ArrayJobId=7\n     Nodes=b Mem=1 GRES=gpu:1(IDX:0)\n"
    )
    found = backend("slurm").gpus_per_host({"SLURM_JOB_ID": "7"}, Player({"": said(listing)}))
    assert found == {"a1": 3, "a2": 3, "b": 0}
