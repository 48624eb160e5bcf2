"""Slurm."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from drmaapool.backends.answers import Refusals, checked, in_groups, unavailable
from drmaapool.backends.base import Backend, psnc_library_paths
from drmaapool.backends.spelling import (
    MEBIBYTE,
    clock,
    divide_up,
    group_options,
    is_shell_safe,
    join_plain,
    mebibytes,
    ranks_per_node,
    read_clock,
    script_tag,
    user_name,
)
from drmaapool.backends.values import Evidence, JobInfo, JobRequest, JobStatus, Node, Output, Run
from drmaapool.backends.variables import complete_job_info, is_launcher_variable, natural, positive
from drmaapool.system.processes import is_ancestor

_CONFIGURATIONS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
)
_MUNGE_SOCKET = "/run/munge/munge.socket.2"

_SETTING = re.compile(
    r"SLURM_(CONF(_SERVER)?|JWT|CLUSTERS|ROOT|HOME|DIR|PATH|VERSION|TIME_FORMAT|MPI_TYPE"
    r"|ACCOUNT|PARTITION|QOS|SACK_.*)"
)
# Slurm passes on variables with its own prefix, whatever --export says.
# Set in a job whose id names its cluster, as in 12_3@gpu.
_ELSEWHERE = "SLURM_DRMAAPOOL_ELSEWHERE"
# Holds the number of a job that we submitted, and which so has inherited nothing.
_OURS = "SLURM_DRMAAPOOL_JOB"
# With any of these variables set, squeue and scancel silently skip jobs.
_FILTERS = {
    "squeue": ("ACCOUNT", "LICENSES", "NAMES", "PARTITION", "QOS"),
    "scancel": (
        *("ACCOUNT", "BATCH", "INTERACTIVE", "NAME", "PARTITION", "QOS", "STATE", "USER"),
        "WCKEY",
    ),
}
# For commands about the job that they run in, which SLURM_CLUSTERS would send elsewhere.
_THIS_CLUSTER = ("/usr/bin/env", "-uSLURM_CLUSTERS")
# srun would apply these options of the job to a step, where they conflict with --ntasks=1.
_STEP_DEFAULTS = (
    *("CPUS_PER_GPU", "CPUS_PER_TASK", "DISTRIBUTION", "GPUS", "GPUS_PER_TASK", "GPU_BIND"),
    *("MEM_PER_CPU", "MEM_PER_GPU", "NTASKS_PER_CORE", "NTASKS_PER_GPU", "NTASKS_PER_NODE"),
    *("NTASKS_PER_SOCKET", "TRES_BIND", "TRES_PER_TASK", "GPUS_PER_NODE", "GPUS_PER_SOCKET"),
)

_STATES = {
    **dict.fromkeys(
        ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"),
        JobStatus("pending"),
    ),
    "EXPEDITING": JobStatus("pending"),
    "REVOKED": JobStatus("running"),  # Another cluster of the federation has started it.
    "SPECIAL_EXIT": JobStatus("failed"),  # It has ended, and is held in the queue.
    **dict.fromkeys(
        ("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT", "RESIZING"),
        JobStatus("running"),
    ),
    "COMPLETED": JobStatus("done"),
    "CANCELLED": JobStatus("cancelled", ended_by="cancel"),
    "PREEMPTED": JobStatus("cancelled", ended_by="cancel"),
    "FAILED": JobStatus("failed"),
    "DEADLINE": JobStatus("failed"),
    "TIMEOUT": JobStatus("failed", ended_by="walltime"),
    "OUT_OF_MEMORY": JobStatus("failed", ended_by="memory"),
    "NODE_FAIL": JobStatus("failed", ended_by="node"),
    "BOOT_FAIL": JobStatus("failed", ended_by="node"),
}
_HOPELESS = re.compile(r"DependencyNeverSatisfied|InvalidAccount")
# For a job with several partitions, such a reason is that of the last one tried.
_HOPELESS_IN_PARTITION = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints"
    r"|InvalidQOS|(Account|QOS)NotAllowed|MaxMemPerLimit|QOSMin.*"
    r"|(QOS|Assoc)Max.*Per(Job|Node)(Limit)?|Job's (account|QOS) not permitted.*"
)
_FINISHED = {name for name, status in _STATES.items() if status.state not in ("pending", "running")}
_ENDED = "Invalid job id specified|already completing or completed"
_REFUSALS = Refusals(
    "Slurm",
    # sbatch names the limit on a line of its own. libdrmaa gives only the generic line.
    queue_full=r"SubmitJob|temporarily (un(available|able)|disabled)|job queue full|MaxJobCount"
    r"|\A[^\n]*job submit limit[^\n]*\Z",
    array_too_large=r"Invalid job array specification",
    outage=r"Unable to contact|Socket timed out|Zero Bytes were|Connection (refused|reset)"
    r"|Communication \w+ failure|in standby mode|Transport endpoint",
)

# sbatch takes a value joined to a short option, and any unambiguous prefix of a long one.
_RESERVED = r"-[aW].*|--(ar(r|ra|ray)?|wr(a|ap)?|wait|test(-\w*)?)"
_LONG_NAMES = {
    "-A": "account",
    "-C": "constraint",
    "-G": "gpus",
    "-J": "job-name",
    "-L": "licenses",
    "-M": "clusters",
    "-N": "nodes",
    "-c": "cpus-per-task",
    "-d": "dependency",
    "-e": "error",
    "-n": "ntasks",
    "-o": "output",
    "-p": "partition",
    "-q": "qos",
    "-t": "time",
    "-w": "nodelist",
    "-x": "exclude",
}
# For each of our options, the user's differently named options that replace it.
_OVERRIDDEN_BY = {
    "mem": ("mem-per-cpu", "mem-per-gpu"),
    "mem-per-cpu": ("mem", "mem-per-gpu"),
    "cpus-per-task": ("cpus-per-gpu",),
    "no-requeue": ("requeue",),
    "ntasks": ("ntasks-per-node", "ntasks-per-gpu", "nodes"),
    "gres": ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"),
    "gpus-per-node": ("gpus", "gpus-per-task", "gpus-per-socket"),
    "gpus-per-task": ("gpus", "gpus-per-node", "gpus-per-socket"),
}
# What slurm-drmaa reads as sbatch does: it cuts a value at "=", takes sizes as bare megabytes
# only, reads 10:30 as hours and minutes, and drops seconds.
_DRMAA_VALUES = {
    **dict.fromkeys(
        ("account", "comment", "constraint", "dependency", "exclude", "licenses", "nodelist"),
        r"[^=]+",
    ),
    **dict.fromkeys(("partition", "qos", "reservation"), r"[^=]+"),
    **dict.fromkeys(
        ("cpus-per-task", "mem", "mem-per-cpu", "mincpus", "ntasks", "ntasks-per-node", "tmp"),
        r"\d+",
    ),
    **dict.fromkeys(("contiguous", "exclusive", "no-requeue", "requeue"), ""),
    "gres": r"gres:gpu(:\w+)*",
    "nodes": r"\d+(-\d+)?",
    "time": r"\d+:\d\d:00",
}


class Slurm(Backend):
    """Slurm, through ``sbatch`` or slurm-drmaa."""

    name = "slurm"
    shell_job_id = (
        "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_JOB_ID:+_$SLURM_ARRAY_TASK_ID}"
        f"${{{_ELSEWHERE}:+@$SLURM_CLUSTER_NAME}}"
    )
    shell_setup = f"export {_OURS}=$SLURM_JOB_ID"
    shell_host = "${SLURMD_NODENAME:-$HOSTNAME}"
    passes_environment = True
    can_exclude_hosts = True
    drmaa_arrays = True

    # Those of the last `status`. `find` has only a script to go by, and searches them too.
    _clusters: frozenset[str] = frozenset()
    # Where the last request was to go. `queues` lists what is on offer there.
    _destination = ""

    def detect(self, environ: Mapping[str, str], run: Run) -> Evidence:
        sbatch = shutil.which("sbatch", path=environ.get("PATH"))
        facts = [f"sbatch is {sbatch}"] if sbatch else []
        named = environ.get("SLURM_CONF")
        for path in (named,) if named else _CONFIGURATIONS:
            if os.path.isfile(path):
                return Evidence(True, (*facts, f"its configuration is {path}"))
        if named:
            return Evidence(False, (*facts, f"SLURM_CONF names {named}, which is missing"))
        if not sbatch:
            return Evidence(False)
        if server := environ.get("SLURM_CONF_SERVER"):
            return Evidence(True, (*facts, f"SLURM_CONF_SERVER is {server}"))
        # A site's own build keeps its configuration anywhere. A distribution's can only fetch it
        # by way of DNS and munge, and a laptop should not wait for DNS.
        packaged = os.path.realpath(sbatch) == "/usr/bin/sbatch"
        if not packaged or os.path.exists(_MUNGE_SOCKET):
            ping = run(["scontrol", "ping"]).stdout.strip()
            if ping.startswith("Slurmctld"):
                return Evidence(True, (*facts, ping.splitlines()[0]))
        return Evidence(False, (*facts, "it has no configuration"))

    def answers(self, run: Run) -> bool:
        return "UP" in run(["scontrol", "ping"]).stdout

    def job_info(self, environ: Mapping[str, str]) -> JobInfo | None:
        number = positive(environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID"))
        if number is None:
            return None
        array = positive(environ.get("SLURM_ARRAY_JOB_ID"))
        index = natural(environ.get("SLURM_ARRAY_TASK_ID")) if array else None
        hosts = expand_hosts(environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", ""))
        counts = expand_counts(environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        if hosts and counts and len(hosts) != len(counts):
            counts = None
        host = environ.get("SLURMD_NODENAME") or None
        cpus = positive(environ.get("SLURM_CPUS_ON_NODE"))
        if hosts and counts and host in hosts:
            cpus = counts[hosts.index(host)]
        start, end = (positive(environ.get(f"SLURM_JOB_{edge}_TIME")) for edge in ("START", "END"))
        # The batch script has SLURM_PROCID and SLURM_NTASKS too, though nothing launched it.
        step_size = positive(environ.get("SLURM_STEP_NUM_TASKS"))
        step_hosts = expand_hosts(environ.get("SLURM_STEP_NODELIST", ""))
        if step_hosts and hosts and not set(step_hosts) <= set(hosts):
            step_size = step_hosts = None  # The step is that of the job that submitted this one.
        if step_size and (inherited := _terminal_variables(environ)) is not None:
            step_size = None
            environ = {name: value for name, value in environ.items() if name not in inherited}
        cluster = environ.get("SLURM_CLUSTER_NAME", "") if environ.get(_ELSEWHERE) else ""
        gpus = natural(environ.get("SLURM_GPUS_ON_NODE"))
        info = JobInfo(
            backend=self.name,
            job_id=_on(cluster, str(number) if index is None else f"{array}_{index}"),
            array_index=index,
            name=environ.get("SLURM_JOB_NAME") or None,
            queue=environ.get("SLURM_JOB_PARTITION") or None,
            host=host,
            hosts=hosts,
            cpus=cpus,
            cpus_per_host=counts,
            memory=_granted_memory(environ, cpus, gpus),
            gpus=gpus,
            walltime=end - start if start and end and end > start else None,
            submit_dir=environ.get("SLURM_SUBMIT_DIR") or None,
            scratch=environ.get("SLURM_TMPDIR") or environ.get("TMPDIR") or None,
            main_address=step_hosts[0] if step_hosts else None,
        )
        return complete_job_info(info, environ, (natural(environ.get("SLURM_PROCID")), step_size))

    def checked_job_info(self, environ: Mapping[str, str], run: Run) -> JobInfo | None:
        # A plain job keeps the array variables of the element that submitted it.
        number, array = environ.get("SLURM_JOB_ID"), environ.get("SLURM_ARRAY_JOB_ID")
        if number and array and number not in (array, environ.get(_OURS)):
            squeue = [*_THIS_CLUSTER, *_unfiltered("squeue")]
            listed = run([*squeue, "-h", "--states=all", "-j", number, "-o", "%i"])
            if number in listed.stdout.split():
                environ = {k: v for k, v in environ.items() if not k.startswith("SLURM_ARRAY_")}
        return self.job_info(environ)

    def job_likelihood(self, environ: Mapping[str, str]) -> int:
        task = positive(environ.get("SLURM_TASK_PID"))
        if task is None:
            return 0
        return 2 if is_ancestor(task) else -1

    def is_job_variable(self, name: str) -> bool:
        if name in ("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SRUN_DEBUG"):
            return True
        return name.startswith(("SLURM_", "SLURMD_")) and not _SETTING.fullmatch(name)

    def can_request_disk(self, options: Mapping[str, str]) -> bool:
        return True

    def job_name(self, name: str) -> str:
        return "".join(c if c.isprintable() else "_" for c in name)[:200] or "j"

    def resolve(self, request: JobRequest, run: Run) -> JobRequest:
        self._destination = _other_clusters(request)
        if "gres" not in self._options(request):
            return request
        version = re.search(r"\d+\.\d+", run(["sbatch", "--version"]).stdout)
        return replace(
            request, options={**request.options, "version": version[0] if version else ""}
        )

    def submit_command(self, request: JobRequest) -> list[str]:
        options = {
            "job-name": self.job_name(request.name),
            "output": "/dev/null",
            "export": "ALL",
            **self._generated(request),
        }
        if request.count > 1:
            options["array"] = f"1-{request.count}"
        ours = _spell(_without_clashes(options, _read_native(request.native)))
        last = _spell(_both_exclusions(request))
        marked = ["/usr/bin/env", f"{_ELSEWHERE}=1"] if _other_clusters(request) else []
        return [*marked, "sbatch", "--parsable", *ours, *request.native, *last, request.script]

    def submitted_ids(self, request: JobRequest, output: Output) -> list[str]:
        found = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;(\S+))?\s*$", output.stdout, re.M)
        if output.status or not found:
            raise _REFUSALS.from_output(output)
        (number, chosen), asked = found[-1], _other_clusters(request)
        cluster = asked and (chosen or asked)
        if request.count == 1:
            return [_on(cluster, number)]
        return [_on(cluster, f"{number}_{index}") for index in range(1, request.count + 1)]

    def limit_can_clear(self, request: JobRequest, refusal: str, run: Run) -> bool:
        if not re.search("job submit limit", refusal) or re.search("Grp|PerAccount", refusal):
            return True  # Other users' jobs count too.
        account = ""
        if "AssocMax" in refusal:
            question = ["sacctmgr", "-nP", "show", "user", user_name(), "format=DefaultAccount"]
            account = (
                self._options(request).get("account")
                or os.environ.get("SBATCH_ACCOUNT")
                or run(question).stdout.strip()
            )
        return any(
            state not in _FINISHED and account.lower() in ("", paying.lower())
            for state, paying in _queue(run, _other_clusters(request), "%T", "%a").values()
        )

    def status(self, ids: Sequence[str], run: Run) -> dict[str, JobStatus]:
        self._clusters = frozenset(_by_cluster(ids))
        listed: dict[str, list[str]] = {}
        for cluster in _by_cluster(ids):
            listed |= _queue(run, cluster, "%T", "%P", "%r")
        return {job: _status(*listed[job]) for job in ids if job in listed}

    def cancel(self, ids: Sequence[str], run: Run) -> None:
        for cluster, jobs in _by_cluster(ids).items():
            for group in in_groups(jobs):
                checked("scancel", run([*_unfiltered("scancel", cluster), *group]), _ENDED)

    def find(self, request: JobRequest, run: Run) -> list[str]:
        tag = script_tag(request.script)
        return [
            job
            for cluster in sorted({_other_clusters(request), *self._clusters})
            for job, (state, comment, command) in _queue(run, cluster, "%T", "%k", "%o").items()
            if (comment == tag or command == request.script) and state not in _FINISHED
        ]

    def time_limit(self, job_id: str, run: Run) -> int | None:
        job, _, cluster = job_id.partition("@")
        output = run([*_unfiltered("squeue", cluster), "-h", "--states=all", "-j", job, "-o", "%l"])
        limit = output.stdout.strip().rpartition("\n")[2]
        seconds = read_clock(limit)
        if output.status or (seconds is None and limit not in ("UNLIMITED", "NOT_SET")):
            raise unavailable("squeue", output)
        return seconds

    def queues(self, run: Run) -> list[str]:
        where = [f"--clusters={self._destination}"] if self._destination else []
        output = checked("sinfo", run(["sinfo", *where, "-h", "-o", "%R"]))
        return list(dict.fromkeys(output.stdout.split()))

    def node_command(self, node: Node, environ: Mapping[str, str], run: Run) -> list[str]:
        unset = [f"-uSLURM_{name}" for name in _STEP_DEFAULTS]
        return [
            # As a variable, since releases before 20.11 overlap anyway and refuse --overlap.
            *(*_THIS_CLUSTER, *unset, "SLURM_OVERLAP=1", "srun", "--nodes=1", "--ntasks=1"),
            *(f"--nodelist={node.host}", f"--cpus-per-task={node.cpus}", "--mem=0"),
            *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--job-name=drmaapool"),
            *_step_gpus(node.gpus, environ),
        ]

    def gpus_per_host(self, environ: Mapping[str, str], run: Run) -> dict[str, int]:
        number = environ.get("SLURM_JOB_ID", "0")
        listed = run([*_THIS_CLUSTER, "scontrol", "--details", "show", "job", number]).stdout
        # An array's own number lists all of its elements.
        details = f"\n{listed}".partition(f"\nJobId={number} ")[2].partition("\nJobId=")[0]
        return {
            host: sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?![^(,])", granted)))
            for hosts, granted in re.findall(r"^\s+Nodes=(\S+) .*GRES=(\S*)", details, re.M)
            for host in expand_hosts(hosts) or ()
        }

    def owns_library(self, drms_info: str, implementation: str) -> bool:
        return "slurm" in f"{drms_info} {implementation}".lower()

    def library_paths(self, environ: Mapping[str, str]) -> list[str]:
        return psnc_library_paths("slurm", "sbatch", environ)

    def native_specification(self, request: JobRequest) -> str | None:
        if any(name.startswith(("SBATCH_", "SLURM_CLUSTERS")) for name in os.environ):
            return None  # These are the user's defaults, and only sbatch reads them.
        options = self._options(request)
        if not is_shell_safe(request.script):
            return None  # The library pastes the path into a script, unquoted.
        if "gres" in options:
            # slurm-drmaa hands this on as it is, and what the controller takes varies by release.
            if request.options.get("version") != "22.05" or "," in options["gres"]:
                return None
            options["gres"] = "gres:" + options["gres"]
        for name, value in options.items():
            if name not in _DRMAA_VALUES or not re.fullmatch(_DRMAA_VALUES[name], value):
                return None
        return join_plain(_spell(options))

    def drmaa_refusal(self, message: str) -> Exception:
        return _REFUSALS.from_message(message.strip())

    def _options(self, request: JobRequest) -> dict[str, str]:
        native = _read_native(request.native)
        ours = _without_clashes(self._generated(request), native)
        return ours | native | _both_exclusions(request)

    def _generated(self, request: JobRequest) -> dict[str, str]:
        per_node = ranks_per_node(request)
        options: dict[str, object] = {
            "comment": script_tag(request.script),
            "no-requeue": "",
            "nodes": request.nodes or (1 if per_node else None),
            "ntasks": request.ranks or request.nodes or 1,
            "ntasks-per-node": per_node if request.nodes else None,
            "cpus-per-task": request.cpus,
            "tmp": request.disk and mebibytes(request.disk),
            "time": request.walltime and clock(divide_up(request.walltime, 60) * 60),
            "partition": request.queue,
            "account": request.account,
            "exclude": ",".join(request.exclude_hosts) or None,
            "exclusive": "" if request.whole_node else None,
        }
        if request.memory == 0:
            options["mem"] = "0"
        elif request.memory and per_node:
            options["mem"] = mebibytes(request.memory * per_node)
        elif request.memory:
            options["mem-per-cpu"] = mebibytes(divide_up(request.memory, request.cpus or 1))
        if request.gpus and per_node:
            gres = f"{request.options.get('gpu_resource', 'gpu')}:{request.gpus * per_node}"
            own = _read_native(request.native).get("gres")
            # By whole names: gpumem, say, is not a GPU.
            if own is None or {"gpu", gres.partition(":")[0]} & set(re.split("[,:/]", own)):
                options["gres"] = gres
            else:  # The user's --gres is for something else, and would replace ours.
                options["gpus-per-node"] = gres.partition(":")[2]
        elif request.gpus:
            options["gpus-per-task"] = request.gpus
        return {name: str(value) for name, value in options.items() if value not in (None, 0)}


def _read_native(native: Sequence[str]) -> dict[str, str]:
    """The user's options by long name."""
    options = {}
    for flag, *values in group_options(native, _RESERVED):
        if flag.startswith("--"):
            name, _, value = flag[2:].partition("=")
        else:
            name, value = _LONG_NAMES.get(flag[:2], flag[:2]), flag[2:]
        options["clusters" if name == "cluster" else name] = " ".join(
            filter(None, (value, *values))
        )
    return options


def _both_exclusions(request: JobRequest) -> dict[str, str]:
    """The user's excluded nodes and ours as one option, since only the last counts."""
    own = _read_native(request.native).get("exclude")
    if not own or not request.exclude_hosts or "/" in own:  # With a slash, it names a file.
        return {}
    return {"exclude": ",".join((own, *request.exclude_hosts))}


def _without_clashes(ours: Mapping[str, str], native: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in ours.items()
        if native.keys().isdisjoint((name, *_OVERRIDDEN_BY.get(name, ())))
    }


def _spell(options: Mapping[str, str]) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]


def _step_gpus(count: int | None, environ: Mapping[str, str]) -> list[str]:
    """Ask for a node's GPUs. A step would inherit the job's request, for a task or all nodes."""
    if count is None or not any(name.startswith("SLURM_GPUS") for name in environ):
        return []
    return [f"--gpus={count}" if count else "--gres=none"]


def _other_clusters(request: JobRequest) -> str:
    """The clusters that a job may go to, unless squeue and scancel look just there anyway."""
    usual = os.environ.get("SLURM_CLUSTERS", "")
    named = _read_native(request.native).get("clusters") or os.environ.get("SBATCH_CLUSTERS")
    return named or (usual if "," in usual or usual == "all" else "")


def _on(cluster: str, job: str) -> str:
    """A job's id. Clusters number their jobs separately."""
    return f"{job}@{cluster}" if cluster else job


def _by_cluster(ids: Sequence[str]) -> dict[str, list[str]]:
    jobs: dict[str, list[str]] = {}
    for job, _, cluster in (job_id.partition("@") for job_id in ids):
        jobs.setdefault(cluster, []).append(job)
    return jobs


def _unfiltered(command: str, clusters: str = "") -> list[str]:
    unset = [f"-u{command.upper()}_{name}" for name in _FILTERS[command]]
    return ["/usr/bin/env", *unset, command, *([f"--clusters={clusters}"] if clusters else [])]


def _queue(run: Run, clusters: str, *fields: str) -> dict[str, list[str]]:
    """The given fields of each of this user's jobs, on the usual cluster or on those named."""
    output = run(
        [
            *_unfiltered("squeue", clusters),
            *("--all", "--array", "--states=all", f"--user={os.getuid()}"),
            "--format=" + "|".join(("%i", *fields)),
        ]
    )
    # The header tells an empty queue from a command that printed nothing.
    header = re.search(r"(CLUSTER: \S+\n)?JOBID\|", output.stdout)
    if output.status or not header:
        raise unavailable("squeue", output)
    jobs, cluster = {}, clusters
    for line in filter(None, output.stdout[header.start() :].splitlines()):
        job, *values = line.split("|", len(fields))
        if line.startswith("CLUSTER: "):
            cluster = clusters and line.split()[1]
        elif len(values) == len(fields) and job[:1].isdigit():
            for element in expand_hosts(re.sub(r"%\d+", "", job)) or (job,):
                jobs[_on(cluster, element)] = values
        elif job != "JOBID":
            raise unavailable("squeue", output)
    return jobs


def _status(state: str, partitions: str, reason: str) -> JobStatus:
    status = _STATES.get(state, JobStatus("unknown"))
    reason = "" if reason == "None" else reason
    if status.state == "pending":
        if re.search("requeued.held", reason):  # Its launch failed, and nothing will release it.
            return JobStatus("failed", reason, ended_by="node")
        refused = "," not in partitions and _HOPELESS_IN_PARTITION.fullmatch(reason)
        return replace(status, reason=reason, hopeless=bool(refused or _HOPELESS.fullmatch(reason)))
    if state in ("RUNNING", "COMPLETED"):
        return status
    return replace(status, reason=f"{state} ({reason})" if reason else state)


def _terminal_variables(environ: Mapping[str, str]) -> set[str] | None:
    """Under the shell of ``srun --pty``, the launcher's variables that came from it; else ``None``.

    Only task 0 has the terminal, so what is typed there runs once.
    """
    task = positive(environ.get("SLURM_TASK_PID"))
    if "SLURM_PTY_PORT" not in environ or task in (None, os.getpid()):
        return None
    try:
        if not os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/"):
            return None
        with open(f"/proc/{task}/environ", "rb") as file:
            shell = set(os.fsdecode(file.read()).split("\0"))
    except OSError:
        return None
    names = set(filter(is_launcher_variable, environ))
    return names if all(f"{name}={environ[name]}" in shell for name in names) else set()


def _granted_memory(environ: Mapping[str, str], cpus: int | None, gpus: int | None) -> int | None:
    for unit, count in (("NODE", 1), ("CPU", cpus), ("GPU", gpus)):
        if count and (each := positive(environ.get(f"SLURM_MEM_PER_{unit}"))):
            return each * count * MEBIBYTE
    return None


_MOST_HOSTS = 1_000_000
_HOST = r"(?:[^\s,\[\]]|\[\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*\])+"


def expand_hosts(text: str) -> tuple[str, ...] | None:
    """Expand a list such as ``n[01-03,7],gpu[1-2]``."""
    if not re.fullmatch(f"{_HOST}(?:,{_HOST})*", text) or text == "(null)":
        return None
    hosts: list[str] = []
    for pattern in re.findall(_HOST, text):
        choices, size = [], 1
        for position, part in enumerate(re.split(r"[\[\]]", pattern)):
            choice = _expand_ranges(part) if position % 2 else [part]
            size *= len(choice)
            if not 0 < size <= _MOST_HOSTS - len(hosts):
                return None
            choices.append(choice)
        hosts += map("".join, itertools.product(*choices))
    return tuple(dict.fromkeys(hosts))


def _expand_ranges(text: str) -> list[str]:
    numbers: list[str] = []
    for span in text.split(","):
        first, _, last = span.partition("-")
        values = range(int(first), int(last or first) + 1)
        if not 0 < len(values) <= _MOST_HOSTS - len(numbers):
            return []
        numbers += (str(value).zfill(len(first)) for value in values)
    return numbers


def expand_counts(text: str) -> tuple[int, ...] | None:
    """Expand a list such as ``3,1(x2)``."""
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,9})(?:\(x(\d{1,6})\))?", part)
        if not match:
            return None
        counts += [int(match[1])] * int(match[2] or 1)
    return tuple(counts) or None
