"""Grid Engine: Sun's, Son of Grid Engine, Open Grid Scheduler, Univa's and Altair's."""

from __future__ import annotations

import math
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from drmaapool.backends.answers import Refusals, checked, in_groups, unavailable
from drmaapool.backends.base import Backend
from drmaapool.backends.sge_site import OUTAGE, Site, choose_gpu_resource
from drmaapool.backends.shell import NOT_FOUND
from drmaapool.backends.spelling import (
    Option,
    clock,
    divide_up,
    group_options,
    join_plain,
    mebibytes,
    plain_name,
    ranks_per_node,
    read_clock,
    total_ranks,
    user_name,
    with_address_space,
    words,
)
from drmaapool.backends.values import Evidence, JobInfo, JobRequest, JobStatus, Node, Output, Run
from drmaapool.backends.variables import (
    complete_job_info,
    file_likelihood,
    file_lines,
    natural,
    positive,
    tally,
    this_host,
)
from drmaapool.errors import ConfigError, SubmitError

_DEBIAN_ROOT = "/var/lib/gridengine"
_JOB_VARIABLE = re.compile(
    r"JOB_(ID|NAME|SCRIPT)|N(HOSTS|QUEUES|SLOTS)|PE|PE_HOSTFILE|QUEUE|REQNAME|REQUEST|RESTARTED"
    r"|ENVIRONMENT|ARC|QRSH_.*|SGE_(O_.*|TASK_.*|STD.*_PATH|HGR_.*|CKPT_.*|JOB_SPOOL_DIR|ACCOUNT"
    r"|CWD_PATH|BINDING|RSH_COMMAND)"
)
_REFUSALS = Refusals(
    "Grid Engine",
    queue_full=r"jobs are allowed per (user|cluster)",
    array_too_large=r"job with more than \d+ tasks",
    outage=OUTAGE,
)
_RESERVED = "-t|-sync|-verify|-help|-b|-clear|-w [pv]"
# libdrmaa accepts other options without an error, and ignores some of them.
_DRMAA_FLAGS = {
    *("-A", "-P", "-R", "-V", "-a", "-ac", "-ar", "-binding", "-ckpt", "-cwd", "-h", "-hard"),
    *("-hold_jid", "-js", "-l", "-M", "-m", "-masterq", "-notify", "-p", "-pe", "-q", "-r"),
    *("-shell", "-soft", "-v", "-w", "-wd"),
}
# Tells a job which resource map holds its GPUs, if any does.
_GPU_MAP = "DRMAAPOOL_JOB_GPU_MAP"
_DELETED = r"has (deleted|registered)|does not exist|do not exist|already in deletion"


class GridEngine(Backend):
    """Grid Engine, through its libdrmaa or ``qsub``."""

    name = "sge"
    # SGE_TASK_ID is "undefined" in a plain job, and then the dot goes with it.
    shell_job_id = "$(id=$JOB_ID.${SGE_TASK_ID:-undefined}; echo ${id%.undefined})"
    can_exclude_hosts = True
    drmaa_arrays = True
    path_variables = ("PE_HOSTFILE", "SGE_JOB_SPOOL_DIR")
    common_variables = frozenset(
        ("ARC", "ENVIRONMENT", "JOB_ID", "JOB_NAME", "PE", "QUEUE", "REQUEST", "RESTARTED")
    )

    @cached_property
    def _site(self) -> Site:
        return Site()

    def detect(self, environ: Mapping[str, str], run: Run) -> Evidence:
        root = environ.get("SGE_ROOT")
        cell = os.path.join(root or _DEBIAN_ROOT, environ.get("SGE_CELL") or "default")
        masters = file_lines(os.path.join(cell, "common", "act_qmaster"))
        if not masters:
            return Evidence(False, (f"SGE_ROOT is {root}, but {cell} is no cell",) if root else ())
        fact = f"the cell {cell} has the qmaster {masters[0]}"
        # Debian's packages write a cell whether or not anyone goes on to set up a cluster.
        placeholders = ("none", "localhost", os.uname().nodename.partition(".")[0])
        master = masters[0].partition(".")[0]
        if not root and master in placeholders and (master == "none" or not self.answers(run)):
            return Evidence(False, (fact, "no qmaster answers there"))
        return Evidence(True, (fact,))

    def answers(self, run: Run) -> bool:
        output = run(["qconf", "-sql"])
        # Where qconf is missing, libdrmaa may work all the same.
        return output.status in (0, NOT_FOUND)

    def job_info(self, environ: Mapping[str, str]) -> JobInfo | None:
        number = positive(environ.get("JOB_ID"))
        # Other programs set JOB_ID too.
        if number is None or environ.keys().isdisjoint(("SGE_TASK_ID", "SGE_JOB_SPOOL_DIR")):
            return None
        index = positive(environ.get("SGE_TASK_ID"))
        rows = [[*line.split(), ""] for line in file_lines(environ.get("PE_HOSTFILE"))]
        slots = tally((row[0], positive(row[1])) for row in rows)
        total = positive(environ.get("NSLOTS"))
        if total and sum(slots.values()) != total:
            slots = {}  # The host file was inherited.
        alone = environ.get("NHOSTS", "1") == "1"
        host = this_host(slots, environ) or environ.get("HOSTNAME") or None
        if not slots and alone and host and total:
            slots = {host: total}
        info = JobInfo(
            backend=self.name,
            job_id=f"{number}.{index}" if index else str(number),
            array_index=index,
            name=environ.get("JOB_NAME") or None,
            queue=environ.get("QUEUE") or None,
            host=host,
            hosts=tuple(slots) or ((host,) if host and alone else None),
            cpus=slots.get(host or "", total if alone else None),
            cpus_per_host=tuple(slots.values()) or None,
            gpu_ids=_granted_gpus(environ) or None,
            submit_dir=environ.get("SGE_O_WORKDIR") or None,
            scratch=environ.get("TMPDIR") or None,
        )
        return complete_job_info(info, environ)

    def job_likelihood(self, environ: Mapping[str, str]) -> int:
        return file_likelihood(environ.get("SGE_JOB_SPOOL_DIR"))

    def is_job_variable(self, name: str) -> bool:
        return _JOB_VARIABLE.fullmatch(name) is not None

    def can_request_disk(self, options: Mapping[str, str]) -> bool:
        return bool(options.get("disk_resource"))

    def job_name(self, name: str) -> str:
        name = plain_name(name, 200)
        return f"j{name}" if name.upper() in ("NONE", "ALL", "TEMPLATE") else name

    def resolve(self, request: JobRequest, run: Run) -> JobRequest:
        native = group_options(request.native, _RESERVED)
        options = dict(request.options)
        if (
            _slots(request) > 1
            and not _has(native, "-pe")
            and "parallel_environment" not in options
        ):
            options["parallel_environment"] = self._parallel_environment(request, run)
        if request.memory and "memory_resource" not in options:
            options["memory_resource"] = self._site.memory_resource(run)
        if options.get("memory_resource") in ("h_vmem", "s_vmem", "h_data"):
            request = with_address_space(request)
        if request.gpus and "gpu_resource" not in options:
            options["gpu_resource"] = self._site.gpu_resource(run) or _raise_missing_option(
                "gpu_resource", f"gpus={request.gpus} needs a resource that counts GPUs", "-sc"
            )
        if request.whole_node and (exclusive := self._site.exclusive_resource(run)):
            options["exclusive_resource"] = exclusive
        elif request.whole_node and not (request.queue or _asks_for_place(native)):
            raise ConfigError(
                'workers_per_job="node" needs a host that no other job shares, and `qconf -sc` '
                "showed no EXCL resource. Name the site's `queue` of whole nodes, ask for one in "
                "`native`, or give `workers_per_job` a number."
            )
        for kind, amount in _amounts(request).items():
            name = options.get(f"{kind}_resource")
            if amount and name and (resource := self._site.resource(run, name)):
                options[f"{kind}_counted"] = "slot" if resource.per_slot else "job"
                options[f"{kind}_type"] = resource.type
                options[f"{kind}_names"] = f"{resource.name} {resource.shortcut}"
        return replace(request, options=options)

    def submit_command(self, request: JobRequest) -> list[str]:
        ours: list[Option] = [
            ("-N", self.job_name(request.name)),
            ("-o", "/dev/null"),
            ("-j", "y"),
        ]
        if request.count > 1:
            ours.append(("-t", f"1-{request.count}"))
        return ["qsub", "-terse", "-b", "y", *words(self._options(request, ours)), request.script]

    def submitted_ids(self, request: JobRequest, output: Output) -> list[str]:
        numbers = re.findall(r"^(\d+)(?:\.\d+-\d+:\d+)?\s*$", output.stdout, re.M)
        if output.status or not numbers:
            raise _explained(_REFUSALS.from_output(output))
        if request.count == 1:
            return [numbers[-1]]
        return [f"{numbers[-1]}.{index}" for index in range(1, request.count + 1)]

    def status(self, ids: Sequence[str], run: Run) -> dict[str, JobStatus]:
        if not ids:
            return {}
        listed = _listing(run)
        codes = {job: listed[job][0] for job in ids if job in listed}
        waiting = {_number(job) for job, code in codes.items() if "q" in code or "E" in code}
        details = _details(run, ",".join(sorted(waiting))) if waiting else {}
        statuses = {}
        for job, code in codes.items():
            said = details.get(_number(job), "")
            statuses[job] = _status(code, said)
            unverified = code == "qw" and said and "verify_suitable_queues" not in said
            if unverified and (obstacle := self._site.obstacle(run, _number(job))):
                statuses[job] = JobStatus("pending", obstacle, hopeless=True)
        return statuses

    def cancel(self, ids: Sequence[str], run: Run) -> None:
        for group in in_groups(ids):
            checked("qdel", run(["qdel", *group]), _DELETED)

    def find(self, request: JobRequest, run: Run) -> list[str]:
        listed = _listing(run)
        numbers = sorted({_number(job) for job in listed})
        details = _details(run, ",".join(numbers), strict=True) if numbers else {}
        line = re.compile(rf"^script_file:\s+{re.escape(request.script)}$", re.M)
        return [job for job in listed if line.search(details.get(_number(job), ""))]

    def time_limit(self, job_id: str, run: Run) -> int | None:
        instance = _listing(run).get(job_id, ("", ""))[1]
        details = _details(run, _number(job_id), strict=True).get(_number(job_id), "")
        asked = " ".join(re.findall(r"^hard[ _]resource_list:(.*)", details, re.M))
        limits = re.findall(r"\b[hs]_rt=([^\s,]+)", asked)
        if instance:
            limits += self._site.queue_limits(run, instance)
        return min(filter(None, map(read_clock, limits)), default=None)

    def queues(self, run: Run) -> list[str]:
        return self._site.queues(run)

    def node_command(self, node: Node, environ: Mapping[str, str], run: Run) -> list[str]:
        job, name = self.job_info(environ), environ.get("PE")
        settings = self._site.settings_of(run, name) if name else {}
        controlled = settings.get("control_slaves")
        if job and node.host == job.host:
            # The job's own script may hold the only slot that a task could have.
            spare = node.cpus > 1 or settings.get("job_is_first_task") == "FALSE"
            if controlled != "TRUE" or not spare:
                return []
        elif controlled == "FALSE":
            raise ConfigError(
                f"The parallel environment {name} has control_slaves FALSE, so `qrsh -inherit` "
                f"cannot start a process on {node.host}. Use one that has it TRUE."
            )
        return ["qrsh", "-inherit", "-nostdin", "-noshell", node.host]

    def owns_library(self, drms_info: str, implementation: str) -> bool:
        pattern = r"\b(SGE|GE|UGE|AGE|OGS|OCS|GCS|Grid Engine)\b"
        return re.search(pattern, f"{drms_info} {implementation}") is not None

    def library_paths(self, environ: Mapping[str, str]) -> list[str]:
        root = environ.get("SGE_ROOT") or _DEBIAN_ROOT
        folders = (
            f"{root}/lib/{environ.get('SGE_ARCH') or '*'}",
            f"{root}/drmaa/lib/*",
            "/usr/lib/gridengine-drmaa/lib",
            "/usr/lib64/gridengine",
        )
        return [f"{folder}/libdrmaa.so*" for folder in folders]

    def library_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        # Debian's library pulls in jemalloc, which cannot be loaded late without this room.
        tunables = (environ.get("GLIBC_TUNABLES"), "glibc.rtld.optional_static_tls=16384")
        return {
            "GLIBC_TUNABLES": ":".join(filter(None, tunables)),
            "SGE_ROOT": environ.get("SGE_ROOT") or _DEBIAN_ROOT,
            # Otherwise a job that cannot start vanishes, where qsub's stays in Eqw with the reason.
            "SGE_DRMAA_ALLOW_JOB_ERROR_STATE": "true",
        }

    def drmaa_contact(self) -> str:
        # After qmaster restarts, execd keeps the ended jobs of a DRMAA session listed, and in their
        # slots, for ten minutes. It spares a session whose name begins as qsub's does.
        return f"session=JAPI_SSK.{uuid.uuid4().hex}"

    def native_specification(self, request: JobRequest) -> str | None:
        options = self._options(request, [])
        if any(option[0] not in _DRMAA_FLAGS for option in options):
            return None
        return join_plain(words(options))

    def drmaa_refusal(self, message: str) -> Exception:
        return _explained(_REFUSALS.from_message(message.strip()))

    def _parallel_environment(self, request: JobRequest, run: Run) -> str:
        per_node, cpus = ranks_per_node(request), request.cpus or 1
        if per_node is None:
            # A rank's CPUs must not be split between nodes.
            rules = ["$fill_up", "$round_robin"] if cpus == 1 else [str(cpus)]
            rules.append("$pe_slots")
            need = f"ranks={request.ranks} needs a parallel environment"
        elif (request.nodes or 1) == 1:
            rules = ["$pe_slots", str(_slots(request))]
            need = f"{_slots(request)} CPUs on one node need a parallel environment with $pe_slots"
        else:
            rules = [str(per_node * cpus)]
            need = (
                f"nodes={request.nodes} needs a parallel environment with {rules[0]} slots a node"
            )
        for rule in rules:
            if name := self._site.parallel_environment(run, request.queue, rule):
                return name
        return _raise_missing_option("parallel_environment", need, "-spl")

    def _options(self, request: JobRequest, extra: list[Option]) -> list[Option]:
        native = group_options(request.native, _RESERVED)
        ours = [*extra, ("-shell", "n"), ("-notify",), ("-r", "n")]
        slots = _slots(request)
        if own := next((option for option in reversed(native) if option[0] == "-pe"), None):
            slots = positive(own[-1].partition("-")[0]) or 1
        elif slots > 1:
            ours.append(("-pe", _resolved(request, "parallel_environment"), str(slots)))
        if request.queue:
            ours.append(("-q", request.queue))
        if request.account:
            ours.append(("-A", request.account))
        taken = _hard_resources(native)
        resources = _resources(request, slots, taken)
        # -w e refuses what can never run, and lets a job wait for a full or disabled queue. But it
        # knows no load values, such as mem_free, and refuses every job that names one.
        names = taken | {resource.partition("=")[0] for resource in resources}
        known = {"h", "hostname", request.options.get("gpu_resource")}
        verifiable = all(name in known or name.startswith(("h_", "s_")) for name in names)
        ours.append(("-w", "e" if verifiable else "n"))
        ours = [option for option in ours if not _has(_without_soft(native), option[0])]
        if resources:
            ours.append(("-l", ",".join(resources)))
        if request.gpus:
            ours.append(("-v", f"{_GPU_MAP}={_gpu_map(request.options)}"))
        return ours + _with_exclusions(native, request.exclude_hosts)


def _explained(error: Exception) -> Exception:
    if "no suitable queues" not in str(error):
        return error
    return SubmitError(
        f"{error}\nNo queue offers these CPUs, memory, GPUs and walltime together, even when empty."
    )


def _granted_gpus(environ: Mapping[str, str]) -> tuple[str, ...]:
    """The devices of a resource map. The site names them: ``1``, ``gpu1`` or a UUID."""
    granted = [name.removeprefix("SGE_HGR_") for name in environ if name.startswith("SGE_HGR_")]
    likely = (name for name in granted if not name.startswith("TASK_"))
    names = environ.get(f"SGE_HGR_{environ.get(_GPU_MAP) or choose_gpu_resource(likely)}", "")
    return tuple(dict.fromkeys(re.findall(r"(?:GPU|MIG)-\w+-\S+|(?<![.\d])\d+(?!\S)", names)))


def _gpu_map(options: Mapping[str, str]) -> str:
    # Univa's SGE_HGR_ variable of any other consumable holds an amount, which looks like a device.
    if options.get("gpu_type", "RSMAP") != "RSMAP":
        return "NONE"
    return options.get("gpu_names", options.get("gpu_resource", "NONE")).partition(" ")[0]


def _raise_missing_option(option: str, need: str, question: str) -> str:
    raise ConfigError(
        f"On Grid Engine, {need}, and `qconf {question}` showed none. "
        f"Name it with backend_options={{{option!r}: ...}}."
    )


def _resolved(request: JobRequest, option: str) -> str:
    if option not in request.options:
        raise ConfigError(f"This request needs backend_options={{{option!r}: ...}}.")
    return request.options[option]


def _has(options: Sequence[Option], flag: str) -> bool:
    return any(option[0] == flag for option in options)


def _asks_for_place(native: Sequence[Option]) -> bool:
    return any(_has(_without_soft(native), flag) for flag in ("-q", "-pe", "-l"))


def _slots(request: JobRequest) -> int:
    return (request.cpus or 1) * total_ranks(request)


def _amounts(request: JobRequest) -> dict[str, int]:
    """What the whole job needs of each resource that a site names for itself."""
    return {
        "memory": (request.memory or 0) * total_ranks(request),
        "gpu": (request.gpus or 0) * total_ranks(request),
        "disk": (request.disk or 0) * (request.nodes or 1)
        if request.options.get("disk_resource")
        else 0,
    }


def _without_soft(native: Sequence[Option]) -> list[Option]:
    """The options without the queues and resources after ``-soft``, which are not binding."""
    options, hard = [], True
    for option in native:
        if option[0] in ("-hard", "-soft"):
            hard = option[0] == "-hard"
        elif hard or option[0] not in ("-l", "-q"):
            options.append(option)
    return options


def _hard_resources(native: Sequence[Option]) -> set[str]:
    lists = [" ".join(values) for flag, *values in _without_soft(native) if flag == "-l"]
    return {item.partition("=")[0] for text in lists for item in re.split(r"[,\s]", text)}


def _resources(request: JobRequest, slots: int, taken: set[str]) -> list[str]:
    resources = []
    if request.walltime and "h_rt" not in taken:
        resources.append(f"h_rt={clock(request.walltime)}")
    for kind, amount in _amounts(request).items():
        if not amount:
            continue
        name = _resolved(request, f"{kind}_resource")
        if taken & {name, *request.options.get(f"{kind}_names", "").split()}:
            continue
        # What is not counted by the slot is asked of a host.
        per_slot = request.options.get(f"{kind}_counted", "slot") == "slot"
        shares = slots if per_slot else request.nodes or 1
        if kind != "gpu":
            # A lower-case m would be a million.
            resources.append(f"{name}={mebibytes(divide_up(amount, shares))}M")
        elif amount % shares and request.options.get("gpu_type") == "RSMAP":
            raise ConfigError(
                f"This site grants whole units of {name} for each slot, so {slots} slots cannot "
                f"have {amount}. Make `gpus` a multiple of `cpus`, or ask for them in `native`."
            )
        elif amount % shares:
            # One GPU for four slots is a quarter each. Even an INT resource counts in fractions.
            share = amount / shares
            share = share if share * shares >= amount else math.nextafter(share, math.inf)
            resources.append(f"{name}={share}")
        else:
            resources.append(f"{name}={amount // shares}")
    if (exclusive := request.options.get("exclusive_resource")) and exclusive not in taken:
        resources.append(f"{exclusive}=true")
    if request.exclude_hosts and not taken & {"h", "hostname"}:
        resources.append(f"h=!({'|'.join(request.exclude_hosts)})")
    return resources


def _with_exclusions(native: list[Option], hosts: Sequence[str]) -> list[Option]:
    """Add the hosts to avoid to the user's own ``-l h=``, since only one such request counts."""
    if not hosts:
        return native
    binding = _without_soft(native)
    own, both = r"(?<![^,\s])(h|hostname)=([^,\s]+)", rf"\1=(\2)&!({'|'.join(hosts)})"
    return [
        tuple(re.sub(own, both, word) for word in option)
        if option[0] == "-l" and option in binding
        else option
        for option in native
    ]


def _number(job_id: str) -> str:
    return job_id.partition(".")[0]


def _listing(run: Run) -> dict[str, tuple[str, str]]:
    """The state code and queue instance of each of this user's jobs."""
    from xml.etree import ElementTree

    # The user and the states are given because a site's sge_qstat file may set others.
    output = run(["qstat", "-xml", "-g", "d", "-s", "prs", "-u", user_name()])
    try:
        root = ElementTree.fromstring(output.stdout[max(0, output.stdout.find("<?xml")) :])
    except ElementTree.ParseError:
        raise unavailable("qstat", output) from None
    if output.status or root.tag != "job_info":
        raise unavailable("qstat", output)
    jobs = {}
    for job in root.iter("job_list"):
        number, task = job.findtext("JB_job_number"), job.findtext("tasks")
        if natural(number) is None or (task and natural(task) is None):
            raise unavailable("qstat", output)
        jobs[f"{number}.{task}" if task else f"{number}"] = (
            job.findtext("state") or "",
            job.findtext("queue_name") or "",
        )
    return jobs


def _details(run: Run, numbers: str, strict: bool = False) -> dict[str, str]:
    """What ``qstat -j`` says of each job."""
    output = run(["qstat", "-j", numbers])
    if strict and output.status and "do not exist" not in output.text:
        raise unavailable("qstat", output)
    parts = re.split(r"^job_number:\s+(\d+)$", output.stdout, flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def _status(code: str, details: str) -> JobStatus:
    if "E" in code:
        error = re.search(r"^error reason\s+\d+:\s+(.*)", details, re.M)
        return JobStatus("pending", f"{code}: {error[1]}" if error else code, hopeless=True)
    if "d" in code:
        return JobStatus("running", "being deleted", ended_by="cancel")
    if "q" in code:
        info = re.search(r"^scheduling info:\s+(.*(?:\n[ \t]+.*){0,2})", details, re.M)
        reason = re.sub(r"\n\s+", "; ", info[1]) if info and "turned off" not in info[1] else ""
        return JobStatus("pending", "held" if "h" in code else reason)
    if re.fullmatch(r"[hR]*[sST]+[rt]?", code):
        return JobStatus("running", "suspended")
    if re.fullmatch(r"[hR]*[rt]", code):
        return JobStatus("running")
    return JobStatus("unknown", code)
