"""IBM Spectrum LSF 10.1, through its commands. Written from the manuals, and never run on LSF."""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

from drmaapool.backends.answers import Refusals, checked, in_groups, unavailable
from drmaapool.backends.base import Backend
from drmaapool.backends.spelling import (
    Option,
    divide_up,
    group_options,
    mebibytes,
    plain_name,
    ranks_per_node,
    read_clock,
    script_tag,
    total_ranks,
    user_name,
    words,
)
from drmaapool.backends.values import Evidence, JobInfo, JobRequest, JobStatus, Node, Output, Run
from drmaapool.backends.variables import (
    complete_job_info,
    file_likelihood,
    file_lines,
    positive,
    tally,
    this_host,
)

# Otherwise a command retries for ever when the user's job limit is reached or LSF is down.
_ONE_TRY = ("/usr/bin/env", "LSB_NTRIES=1")
# With BSUB_QUIET, bsub would not print the job's id.
_BSUB = (_ONE_TRY[0], "-uBSUB_QUIET", *_ONE_TRY[1:], "bsub")
_JOB_VARIABLE = re.compile(
    r"LSB_(JOB(ID|INDEX|NAME|FILENAME|PID|RES_|EXIT_|GROUP|_STARTER|_EXECUSER).*|DJOB_.*|SUB_.*"
    r"|BATCH_JID|HOSTS|MCPU_HOSTS|QUEUE|MAX_NUM_PROCESSORS|OUTPUTFILE|ERRORFILE|OUTDIR|INTERACTIVE"
    r"|RESTART.*|TRAPSIGS|CHKFILENAME|EXEC_.*|AFFINITY_HOSTFILE|RANK_HOSTFILE|BIND_.*|ACCT_FILE"
    r"|EFFECTIVE_RSRCREQ|PROJECT_NAME|REMOTE(JID|INDEX)|CG_MEMLIMIT)"
    r"|LS_(SUBCWD|EXECCWD|JOBPID|EXEC_T)|LSF_(JOB_TIMESTAMP_VALUE|PM_(JOB|TASK)ID)|__LSF_JOB_TMPDIR__"
)
_REFUSALS = Refusals(
    "LSF",
    queue_full=r"Pending (job|slot)s? threshold reached",
    array_too_large=r"Job array index too large",
    outage=r"LSF is down|not responding|Cannot connect to LSF|LSF is processing your request"
    r"|Failed in an LSF library call|Timeout on",
)
_RESERVED = r"-J.*|-K|-I\w*|-h|-V|-pack"
_JOINED = r"-[RPq].|-[MWn]\d"
_OVERRIDDEN_BY = {"-o": ("-oo",), "-rn": ("-r",), "-n": ("-nnodes",)}
_GONE = r"is not found|No (matching |unfinished )?job found"
_STATES = {
    **dict.fromkeys(("PEND", "WAIT", "PROV"), JobStatus("pending")),
    "PSUSP": JobStatus("pending", "held"),
    "RUN": JobStatus("running"),
    **dict.fromkeys(("USUSP", "SSUSP"), JobStatus("running", "suspended")),
    "DONE": JobStatus("done"),
    "EXIT": JobStatus("failed"),
    "ZOMBI": JobStatus("failed", "its host is unreachable", ended_by="node"),
}
_EXITS = (
    (r"TERM_RUNLIMIT|run time limit", JobStatus("failed", ended_by="walltime")),
    (r"TERM_(MEMLIMIT|SWAP)|memory usage limit", JobStatus("failed", ended_by="memory")),
    (
        r"TERM_(FORCE_)?(OWNER|ADMIN)|TERM_PREEMPT|killed by",
        JobStatus("cancelled", ended_by="cancel"),
    ),
)


class Lsf(Backend):
    """LSF, through ``bsub``."""

    name = "lsf"
    # LSB_JOBINDEX is 0 in a plain job.
    shell_job_id = "$(id=$LSB_JOBID[${LSB_JOBINDEX:-0}]; printf %s \"${id%'[0]'}\")"
    passes_environment = True
    can_exclude_hosts = True
    path_variables = ("LSB_DJOB_HOSTFILE",)

    def detect(self, environ: Mapping[str, str], run: Run) -> Evidence:
        bsub = shutil.which("bsub", path=environ.get("PATH"))
        if not bsub:
            return Evidence(False)
        # Slurm has a bsub look-alike, which has no such file.
        path = os.path.join(environ.get("LSF_ENVDIR") or "/etc", "lsf.conf")
        if os.path.isfile(path):
            return Evidence(True, (f"bsub is {bsub}", f"its configuration is {path}"))
        return Evidence(False, (f"bsub is {bsub}", f"there is no {path}"))

    def answers(self, run: Run) -> bool:
        return run([*_ONE_TRY, "bqueues", "-w"]).status == 0

    def job_info(self, environ: Mapping[str, str]) -> JobInfo | None:
        number = positive(environ.get("LSB_JOBID"))
        if number is None:
            return None
        index = positive(environ.get("LSB_JOBINDEX"))
        pairs = environ.get("LSB_MCPU_HOSTS", "").split()
        listed = (
            file_lines(environ.get("LSB_DJOB_HOSTFILE")) or environ.get("LSB_HOSTS", "").split()
        )
        slots = tally(zip(pairs[::2], map(positive, [*pairs[1::2], ""]), strict=False))
        slots = slots or tally((host, 1) for host in listed)
        host = this_host(slots, environ)
        info = JobInfo(
            backend=self.name,
            job_id=f"{number}[{index}]" if index else str(number),
            array_index=index,
            name=environ.get("LSB_JOBNAME") or None,
            queue=environ.get("LSB_QUEUE") or None,
            host=host,
            hosts=tuple(slots) or None,
            cpus=slots.get(host or ""),
            cpus_per_host=tuple(slots.values()) or None,
            submit_dir=environ.get("LS_SUBCWD") or None,
            scratch=environ.get("__LSF_JOB_TMPDIR__") or environ.get("TMPDIR") or None,
        )
        return complete_job_info(info, environ)

    def job_likelihood(self, environ: Mapping[str, str]) -> int:
        # The file is in the shared home folder, so only its absence is evidence.
        return min(0, file_likelihood(environ.get("LSB_DJOB_HOSTFILE")))

    def is_job_variable(self, name: str) -> bool:
        return _JOB_VARIABLE.fullmatch(name) is not None

    def can_request_disk(self, options: Mapping[str, str]) -> bool:
        return bool(options.get("disk_resource"))

    def job_name(self, name: str) -> str:
        return plain_name(name, 200)

    def resolve(self, request: JobRequest, run: Run) -> JobRequest:
        group_options(request.native, _RESERVED)
        if not (request.memory or request.disk) or (request.cpus or 1) * (request.ranks or 1) == 1:
            return request
        # Without an answer, the whole amount is reserved, which is never too little.
        settings = run([*_ONE_TRY, "bparams", "-a"]).stdout
        if re.search(r"RESOURCE_RESERVE_PER_(TASK|SLOT)\s*=\s*[Yy]", settings):
            return replace(request, options={**request.options, "reserved_per": "task"})
        return request

    def submit_command(self, request: JobRequest) -> list[str]:
        native = group_options(request.native, _RESERVED, _JOINED)
        flags = {option[0] for option in native}
        own = " ".join(words(option for option in native if option[0] == "-R"))
        ours = [
            option
            for option in self._generated(request, own)
            if option[0] == "-R"
            or flags.isdisjoint((option[0], *_OVERRIDDEN_BY.get(option[0], ())))
        ]
        # LSF hands the command to a shell.
        return [*_BSUB, *words(ours + native), shlex.quote(request.script)]

    def submitted_ids(self, request: JobRequest, output: Output) -> list[str]:
        # BSUB_STDERR sends this line to the other stream.
        job = re.search(r"^Job <(\d+)> is submitted", output.text, re.M)
        if not job:
            raise _REFUSALS.from_output(output)
        if request.count == 1:
            return [job[1]]
        return [f"{job[1]}[{index}]" for index in range(1, request.count + 1)]

    def limit_can_clear(self, request: JobRequest, refusal: str, run: Run) -> bool:
        return f"User <{user_name()}>" not in refusal or bool(_jobs(run, (), "stat"))

    def status(self, ids: Sequence[str], run: Run) -> dict[str, JobStatus]:
        listed = {}
        for group in in_groups(list(dict.fromkeys(job.partition("[")[0] for job in ids))):
            listed.update(_jobs(run, group, "stat", "exit_reason", "pend_reason"))
        return {job: _status(*listed[job]) for job in ids if job in listed}

    def cancel(self, ids: Sequence[str], run: Run) -> None:
        harmless = rf"is being (terminated|signaled)|already finished|in progress|{_GONE}"
        for group in in_groups(ids):
            checked("bkill", run([*_ONE_TRY, "bkill", *group]), harmless)

    def find(self, request: JobRequest, run: Run) -> list[str]:
        tag = script_tag(request.script)
        return [job for job, (text,) in _jobs(run, (), "job_description").items() if text == tag]

    def time_limit(self, job_id: str, run: Run) -> int | None:
        (limit,) = _jobs(run, (job_id,), "runtimelimit").get(job_id, ("",))
        if clock := re.match(r"\d+:\d+:\d+", limit):  # With LSB_HMS_TIME_FORMAT.
            return read_clock(clock[0])
        minutes = re.match(r"\d+(\.\d+)?", limit)
        return math.floor(float(minutes[0]) * 60) if minutes else None

    def queues(self, run: Run) -> list[str]:
        output = checked("bqueues", run([*_ONE_TRY, "bqueues", "-w"]))
        return re.findall(r"^(\S+)", output.stdout, re.M)[1:]

    def node_command(self, node: Node, environ: Mapping[str, str], run: Run) -> list[str]:
        return ["blaunch", "-n", "-no-shell", node.host]

    def _generated(self, request: JobRequest, own_requirements: str) -> list[Option]:
        name = self.job_name(request.name)
        options: list[Option] = [
            ("-J", f"{name}[1-{request.count}]" if request.count > 1 else name),
            ("-Jd", script_tag(request.script)),
            ("-o", "/dev/null"),  # Without it, the output is mailed.
            ("-rn",),
        ]
        cpus, per_node = request.cpus or 1, ranks_per_node(request)
        ranks = total_ranks(request)
        if per_node is None and (request.memory or request.gpus):
            per_node = 1  # Both are asked for by the host, so the spread has to be known.
        if request.cpus or ranks > 1:
            options.append(("-n", str(cpus * ranks)))
        if cpus * ranks > 1 and "span[" not in own_requirements:
            span = f"ptile={cpus * per_node}" if per_node else f"block={cpus}"
            options.append(("-R", "span[hosts=1]" if per_node == ranks else f"span[{span}]"))
        per_node = per_node or 1
        memory = (request.memory or 0) * per_node
        shares = cpus * per_node if request.options.get("reserved_per") == "task" else 1
        amounts = {
            request.options.get("memory_resource", "mem"): memory,
            request.options.get("disk_resource"): request.disk,
        }
        own_usage = " ".join(re.findall(r"rusage\s*\[(.*?)\]", own_requirements))
        usage = [
            f"{resource}={mebibytes(divide_up(amount, shares))}MB"
            for resource, amount in amounts.items()
            if resource and amount and not re.search(rf"\b{resource}\s*=", own_usage)
        ]
        if usage:
            options.append(("-R", f"rusage[{':'.join(usage)}]"))
        if memory:
            options.append(("-M", f"{mebibytes(memory)}MB"))
        if request.gpus:
            # By default other jobs may share the devices, and a site may count them by the task.
            options.append(("-gpu", f"num={request.gpus * per_node}/host:j_exclusive=yes"))
        if request.whole_node:
            options.append(("-x",))
        if request.walltime:
            minutes = divide_up(request.walltime, 60)
            options.append(("-W", f"{minutes // 60}:{minutes % 60:02}"))
        if request.queue:
            options.append(("-q", request.queue))
        if request.account:
            options.append(("-P", request.account))
        if request.exclude_hosts:
            tests = " && ".join(f"hname!='{host}'" for host in request.exclude_hosts)
            options.append(("-R", f"select[{tests}]"))
        return options


def _jobs(run: Run, ids: Sequence[str], *fields: str) -> dict[str, list[str]]:
    """The given fields of these jobs, or with no ids, of the user's unfinished ones."""
    layout = f"jobid jobindex {' '.join(fields)} delimiter='|'"
    output = run([*_ONE_TRY, "bjobs", "-noheader", *(("-a",) if ids else ()), "-o", layout, *ids])
    jobs = {}
    for line in filter(str.strip, output.stdout.splitlines()):
        row = re.fullmatch(r"(\d+)\|(\d+|-)\|(.*)", line.strip())
        values = row[3].split("|", len(fields) - 1) if row else []
        if row and len(values) == len(fields):
            job = row[1] if row[2] in ("0", "-") else f"{row[1]}[{row[2]}]"
            jobs[job] = ["" if value == "-" else value for value in values]
        elif not re.search(_GONE, line):
            raise unavailable("bjobs", output)
    gone = re.findall(r"Job <(\d+)\S* is not found", output.text)
    # A job that the output does not mention may still be alive.
    accounted = {*gone, *(job.partition("[")[0] for job in jobs)}
    silent = not accounted.issuperset(job.partition("[")[0] for job in ids)
    if silent or ((output.status or not jobs) and not re.search(_GONE, output.text)):
        raise unavailable("bjobs", output)
    return jobs


def _status(state: str, exit_reason: str, pend_reason: str) -> JobStatus:
    status = _STATES.get(state, JobStatus("unknown", state))
    if status.state == "pending":
        hopeless = "never satisfied" in pend_reason
        return replace(status, reason=pend_reason or status.reason, hopeless=hopeless)
    if state == "EXIT":
        status = next((end for sign, end in _EXITS if re.search(sign, exit_reason)), status)
        return replace(status, reason=exit_reason)
    return status
