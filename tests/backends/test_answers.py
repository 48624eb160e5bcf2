"""What each backend makes of its commands' output."""

import pytest

from drmaapool.backends import ArrayTooLarge, JobStatus, Output, QueueFull, Unavailable
from drmaapool.errors import SubmitError
from tests.backends.replay import CLUSTERS, Player, backend, recorded, request, said, text

TQ = ".tqhead.cluster.test"
DOWN = {
    "slurm": ("slurm/controller_down.txt", "sbatch", "squeue", "scancel"),
    "sge": ("sge/controller_down.txt", "qsub", "qstat -xml", "qdel"),
    "torque": ("torque/server_down.txt", "qsub", "qstat 1", "qdel"),
    "pbs": ("pbs/server_down.txt", "qsub", "qstat 1", "qdel"),
}


def of(path):
    return backend(path.partition("/")[0])


@pytest.mark.parametrize(
    ("path", "command", "count", "pattern"),
    [
        ("slurm/submit.txt", "-n4", 1, "9"),
        ("slurm/submit.txt", "-a 2-6", 3, "5_{}"),
        ("sge/submit.txt", "-terse -pe", 1, "7"),
        ("sge/submit.txt", "-terse -t 2", 3, "5.{}"),
        ("torque/qsub_stdout.txt", "-h hi.sh", 1, "24" + TQ),
        ("torque/qsub_stdout.txt", "-t 1-3", 3, "31[{}]" + TQ),
        ("pbs/qsub_stdout.txt", "-h hi.sh", 1, "40.pbshead"),
        ("pbs/qsub_stdout.txt", "-J 1-3", 3, "46[{}].pbshead"),
    ],
)
def test_ids(path, command, count, pattern):
    output = said("Welcome to cluster 7\n" + recorded(path, command).stdout)
    wanted = [pattern.format(index + 1) for index in range(count)]
    assert of(path).submitted_ids(request(count=count), output) == wanted


def test_torque_with_too_few_nodes_says_how_to_place_ranks():
    torque, wanted = backend("torque"), request(ranks=99)
    assert "nodes=99" in torque.submit_command(wanted)
    refusal = recorded("torque/errors_qsub.txt", "-l nodes=99")
    with pytest.raises(SubmitError, match=r"(?s)feasible nodes.*give `nodes` too"):
        torque.submitted_ids(wanted, refusal)
    assert "give `nodes` too" in str(torque.drmaa_refusal(refusal.text))
    too_long = recorded("torque/errors_qsub.txt", "-q short -l walltime=10:00:00")
    assert "`nodes`" not in str(torque.drmaa_refusal(too_long.text))


@pytest.mark.parametrize(
    ("path", "command", "error", "words"),
    [
        ("slurm/errors.txt", "-p nosuch", SubmitError, "invalid partition specified: nosuch"),
        ("slurm/errors.txt", "--bogus", SubmitError, "unrecognized option"),
        ("slurm/errors.txt", "-a 1-1001", ArrayTooLarge, "array"),
        ("slurm/errors_impossible_resources.txt", "--mem", SubmitError, "can not be satisfied"),
        ("sge/errors.txt", "-q nosuch", SubmitError, 'unknown queue "nosuch"'),
        ("sge/errors.txt", "-w e -pe", SubmitError, "No queue offers"),
        ("sge/errors.txt", "-t 1-80000", ArrayTooLarge, "75000"),
        ("torque/errors_qsub.txt", "-q nosuch", SubmitError, "Unknown queue"),
        ("torque/errors_qsub.txt", "ppn=64", SubmitError, "exceeds queue resource limits"),
        ("pbs/errors_qsub.txt", "-q short", SubmitError, "violates"),
        ("pbs/errors_qsub.txt", "-Y", SubmitError, "invalid option"),
        ("pbs/qsub_stdout.txt", "1-10001", ArrayTooLarge, "size limit"),
    ],
)
def test_refusals(path, command, error, words):
    with pytest.raises(error, match=words):
        of(path).submitted_ids(request(), recorded(path, command))


POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


@pytest.mark.parametrize(
    ("name", "message", "error"),
    [
        ("slurm", f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}", QueueFull),
        ("slurm", f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}", SubmitError),
        ("slurm", f"slurm_submit_batch_job error: {POLICY}", QueueFull),
        ("sge", "job rejected: only 1 jobs are allowed per user (current job count: 4)", QueueFull),
        ("torque", "qsub: Maximum number of jobs already in queue for user", QueueFull),
        ("torque", "Requested array size too large, limit is 5", ArrayTooLarge),
        ("pbs", "qsub: would exceed queue workq's per-user limit", QueueFull),
    ],
)
def test_limits_by_either_route(name, message, error):
    assert type(backend(name).drmaa_refusal(message)) is error
    with pytest.raises(error):
        backend(name).submitted_ids(request(), Output(1, "", message))


@pytest.mark.parametrize("name", DOWN)
def test_an_outage(name):
    path, submit, status, cancel = DOWN[name]
    with pytest.raises(Unavailable):
        backend(name).submitted_ids(request(), recorded(path, submit))
    with pytest.raises(Unavailable):
        backend(name).status(["1"], Player({"": recorded(path, status)}))
    with pytest.raises(Unavailable):
        backend(name).cancel(["1"], Player({"": recorded(path, cancel)}))


@pytest.mark.parametrize("name", CLUSTERS)
@pytest.mark.parametrize(
    "output",
    [said(""), said("<html>x|y|z</html>"), Output(124, "", "no answer"), Output(-9, "", "")],
)
def test_nonsense_is_not_a_refusal_nor_a_job_gone(name, output):
    with pytest.raises(Unavailable):
        backend(name).submitted_ids(request(), output)
    with pytest.raises(Unavailable):
        backend(name).status(["1"], Player({"": output}))


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("sge/cancel.txt", "qdel 19 20 999999"),
        ("torque/errors_qstat_qdel.txt", "qdel 99999"),
        ("torque/errors_qstat_qdel.txt", f"qdel 1{TQ}"),
        ("pbs/errors_qstat_qdel.txt", "qdel 1.pbshead"),
        ("pbs/errors_qstat_qdel.txt", "qdel '6[1].pbshead'"),
    ],
)
def test_cancelling_an_ended_job_is_no_error(path, command):
    run = Player({"qdel": recorded(path, command)})
    of(path).cancel(["1", "2"], run)
    assert sorted(" ".join(run.commands).replace("qdel", "").split()) == ["1", "2"]


def test_openpbs_deletes_one_job_or_range_at_a_time_from_the_last():
    run = Player({"qdel": said("")})
    backend("pbs").cancel(["4.h", "5.h", *(f"6[{n}].h" for n in (3, 1, 2, 7, 9, 10))], run)
    names = ("6[9-10].h", "6[7].h", "6[1-3].h", "5.h", "4.h")
    assert run.commands == [f"qdel {name}" for name in names]


def test_of_many_openpbs_jobs_only_those_that_wait_are_deleted_together():
    states = {5: "R", 6: "R", 8: "Q", 9: "H", 10: "Q", 11: "Q", 12: "Q"}
    listing = "".join(f"Job Id: {n}.h\n    job_state = {s}\n\n" for n, s in states.items())
    gone = "qstat: Unknown Job Id 7.h\nqstat: Unknown Job Id 13.h\n"
    run = Player({"qstat": Output(153, listing, gone), "qdel": said("")})
    backend("pbs").cancel(sorted(f"{n}.h" for n in range(5, 14)), run)
    assert run.commands[1:] == ["qdel 8.h 9.h 10.h 11.h 12.h", "qdel 6.h", "qdel 5.h"]


def test_slurm_status():
    rows = [row.split("|") for row in recorded("slurm/squeue.txt", "%A").stdout.splitlines()]
    table = "".join(f"{row[0]}|{row[4]}|main|{row[6]}\n" for row in rows)
    table += "8|OUT_OF_MEMORY|main|None\n9|NEW|main|None\n"
    run = Player({"squeue": said(f"JOBID|STATE|PARTITION|REASON\n{table}")})
    ids = ["5_2", "22", "26", "31_4", "31_5", "36", "37", "8", "9", "404"]
    assert backend("slurm").status(ids, run) == {
        "5_2": JobStatus("done"),
        "22": JobStatus("failed", "FAILED (NonZeroExitCode)"),
        "26": JobStatus("running"),
        "31_4": JobStatus("pending", "JobArrayTaskLimit"),
        "36": JobStatus("pending", "DependencyNeverSatisfied", hopeless=True),
        "37": JobStatus("pending", "PartitionTimeLimit", hopeless=True),
        "8": JobStatus("failed", "OUT_OF_MEMORY", ended_by="memory"),
        "9": JobStatus("unknown", "NEW"),
    }
    assert len(run.commands) == 1


def grid_engine(**more):
    details = text("sge/qstat_j_pending.txt") + text("sge/qstat_j_error.txt")
    return Player({"-xml": said(text("sge/qstat_g_d.xml")), "qstat -j": said(details), **more})


def test_grid_engine_status():
    ids = ["18", "19", "21", "23.2", "23.3", "23.5", "24.19", "404"]
    statuses = backend("sge").status(ids, grid_engine())
    assert {job: (status.state, status.hopeless) for job, status in statuses.items()} == {
        "18": ("running", False),
        "19": ("pending", False),
        "21": ("pending", True),
        "23.2": ("running", False),
        "23.3": ("pending", False),
        "24.19": ("pending", False),
    }
    assert "offers only hc:gpu=2" in statuses["19"].reason
    assert "can't open output file" in statuses["21"].reason
    assert backend("sge").status(ids, Player({"qstat": said(text("sge/qstat_empty.xml"))})) == {}


def test_grid_engine_checks_an_unverified_job_once():
    sge, run = backend("sge"), grid_engine(qalter=recorded("sge/errors.txt", "-w v -l gpu=99"))
    for _ in range(2):
        status = sge.status(["19"], run)["19"]
        assert status.hopeless and "offers only" in status.reason
    assert run.commands.count("qalter -w v 19") == 1


@pytest.mark.parametrize(
    "why",
    [
        'in PE "smp" because it only offers 0 slots',
        'in queue "all.q@vm" because job requests unknown resource (mem_free)',
    ],
)
def test_grid_engines_check_cannot_judge_a_load_value(why):
    verdict = Output(1, f"Job 19 cannot run {why}\nverification: no suitable queues\n", "")
    assert not backend("sge").status(["19"], grid_engine(qalter=verdict))["19"].hopeless


@pytest.mark.parametrize(("name", "server"), [("torque", TQ), ("pbs", ".pbshead")])
@pytest.mark.parametrize(
    ("recording", "job", "state", "reason"),
    [
        ("running", "5", "running", ""),
        ("queued", "7", "pending", "Not Running: Not enough"),
        ("held", "8", "pending", "held"),
        ("finished_exit3", "2", "failed", "exit status 3"),
        ("deleted_while_held", "4", "cancelled", "deleted"),
        ("subjob_finished", "6[1]", "done", ""),
        ("subjob_running", "6[2]", "running", ""),
        ("subjob_queued", "6[4]", "pending", ""),
    ],
)
def test_torque_and_pbs_status(name, server, recording, job, state, reason):
    run = Player({"qstat": recorded(f"{name}/qstat_f_{recording}.txt")})
    status = backend(name).status([job + server], run)[job + server]
    assert (status.state, status.hopeless) == (state, False)
    assert status.reason.startswith(reason)


@pytest.mark.parametrize("name", ["torque", "pbs"])
def test_torque_and_pbs_limit_and_forgotten_job(name):
    running = Player({"qstat": recorded(f"{name}/qstat_f_running.txt")})
    assert backend(name).time_limit("5", running) == 1800
    unknown = Player({"qstat": recorded(f"{name}/errors_qstat_qdel.txt", "qstat -f 99999")})
    assert backend(name).status(["99999"], unknown) == {}


def test_pbs_turns_to_its_history_only_for_a_finished_job():
    finished = Output(35, "", "qstat: 2.pbshead Job has finished, use -x or -H")
    run = Player({"-x": recorded("pbs/qstat_f_finished_exit3.txt"), "qstat": finished})
    assert backend("pbs").status(["2.pbshead"], run)["2.pbshead"].state == "failed"


def test_a_pbs_element_waits_for_its_arrays_reason():
    parent = "Job Id: 6[].pbshead\n" + recorded("pbs/errors_qsub.txt", "-f 25.pbshead").stdout
    run = Player({"qstat": said(parent + recorded("pbs/qstat_f_subjob_queued.txt").stdout)})
    reason = "Can Never Run: Insufficient amount of resource: ncpus (R: 64 A: 16 T: 16)"
    status = backend("pbs").status(["6[4].pbshead"], run)
    assert status == {"6[4].pbshead": JobStatus("pending", reason, hopeless=True)}


def test_a_torque_array_that_is_still_being_created():
    run = Player(
        {
            "qstat": said(f"Job Id: 6[1]{TQ}\n    job_state = H\n"),
            "qdel": Output(153, "", f"qdel: nonexistent job id: 6[2]{TQ}"),
        }
    )
    assert backend("torque").status([f"6[2]{TQ}"], run)[f"6[2]{TQ}"].state == "pending"
    with pytest.raises(Unavailable):
        backend("torque").cancel([f"6[2]{TQ}"], run)


@pytest.mark.parametrize(("name", "server"), [("torque", TQ), ("pbs", ".pbshead")])
def test_the_ids_in_a_table_are_made_whole(name, server):
    run = Player({"-u": recorded(f"{name}/status_tables.txt", "qstat -u us2")})
    with pytest.raises(Unavailable):
        backend(name).find(request(), run)
    assert f" 5{server} 6[]{server} " in run.commands[1]


def test_lsf_status():
    table = (
        "1|0|EXIT|TERM_MEMLIMIT: job killed after reaching LSF memory usage limit|-\n"
        "2|1|PEND|-|Dependency condition invalid or never satisfied;\n2|2|UNKWN|-|-\n"
    )
    run = Player({"bjobs": Output(255, table, "Job <3> is not found")})
    statuses = backend("lsf").status(["1", "2[1]", "2[2]", "3"], run)
    assert statuses.keys() == {"1", "2[1]", "2[2]"}
    assert statuses["1"].ended_by == "memory" and statuses["2[1]"].hopeless
    assert statuses["2[2]"].state == "unknown"
