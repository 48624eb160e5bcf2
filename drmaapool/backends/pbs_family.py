"""The code that Torque and PBS share."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from drmaapool.backends.answers import Refusals, checked, in_groups, only_says, unavailable
from drmaapool.backends.base import Backend, psnc_library_paths
from drmaapool.backends.shell import NOT_FOUND
from drmaapool.backends.spelling import (
    Option,
    clock,
    group_options,
    is_shell_safe,
    join_plain,
    mebibytes,
    plain_name,
    read_clock,
    script_tag,
    user_name,
    with_address_space,
    words,
)
from drmaapool.backends.values import Evidence, JobInfo, JobRequest, JobStatus, Node, Output, Run
from drmaapool.backends.variables import file_likelihood, file_lines, natural, tally
from drmaapool.errors import ConfigError

Attributes = dict[str, str]
"""One job's attributes, by lower-case name."""

_ID = r"(\d+)(?:\[(\d*)\])?(\.\S+)?"
_VERSIONS = {"torque": r"^[Vv]ersion: \d\S*", "pbs": r"^pbs_version = \S+"}
_SETTING = re.compile(
    r"PBS_(DEFAULT|SERVER.*|CONF.*|EXEC|HOME|ROOT|DPREFIX|PRIMARY|SECONDARY|.*_PORT|AUTH_METHOD"
    r"|ENCRYPT_METHOD|LEAF_NAME|CLIENTRETRY|DRMAA_CONF|SCP|RCP|RSHCOMMAND|TMPDIR"
    r"|ACCOUNT(_.*)?)"
)
# NCAR's qstat answers from a cache that lacks new jobs, unless this is set.
_QSTAT = ("/usr/bin/env", "QSCACHE_BYPASS=true", "qstat")
_REFUSALS = Refusals(
    "",
    queue_full=r"Maximum number of jobs|would exceed .*limit|has reached .*limit",
    array_too_large=r"array size too large|Array job exceeds|max(imum)?[ _]array[ _]size"
    r"|non-rerunable Array",
    outage=r"cannot connect to|Connection (refused|reset|timed out)|End of File|Premature end"
    r"|Communication failure|Unable to communicate|No free connections|Time ?out",
)
_GONE = r"Unknown Job Id|[Jj]ob has finished"
_ENDED = rf"{_GONE}|nonexistent job id|Request invalid for (state of job|finished array subjob)"

# What PSNC's libdrmaa parses. It takes resources from a fixed list.
_DRMAA_FLAGS = ("-A", "-M", "-W", "-a", "-h", "-l", "-m", "-p", "-q", "-r", "-v")
_DRMAA_RESOURCES = {
    *("select", "place", "nodes", "ncpus", "procs", "mem", "vmem", "pmem", "pvmem", "walltime"),
    *("cput", "pcput", "file", "nice", "arch", "host", "software"),
}


class PbsFamily(Backend):
    """The ``qsub``, ``qstat`` and ``qdel`` of both. A subclass spells the resources."""

    shell_job_id = "$PBS_JOBID"
    common_variables = frozenset(("ENVIRONMENT", "NCPUS"))
    path_variables = ("PBS_NODEFILE", "PBS_GPUFILE")

    _title: ClassVar[str]
    _kind: ClassVar[str]
    _array_flag: ClassVar[str]
    _arrays_must_rerun: ClassVar[bool]
    _exclusive_flag: ClassVar[str | None] = None
    _exit_causes: ClassVar[Mapping[int, JobStatus]]
    _version: str | None = None

    def detect(self, environ: Mapping[str, str], run: Run) -> Evidence:
        if qstat := shutil.which("qstat", path=environ.get("PATH")):
            # Never `qsub -help`: both systems take it for options, and submit a job.
            said = run(["qstat", "--version"]).text
            if version := re.search(_VERSIONS[self._kind], said, re.M):
                return Evidence(True, (f"{qstat} --version says {version[0]!r}",))
            return Evidence(False, (f"{qstat} is not {self._title}'s",))
        path = self._configuration(environ)
        if os.path.isfile(path):
            return Evidence(True, (f"its configuration is {path}",))
        return Evidence(False)

    def answers(self, run: Run) -> bool:
        return run(["qstat", "-B"]).status in (0, NOT_FOUND)

    def job_likelihood(self, environ: Mapping[str, str]) -> int:
        return file_likelihood(environ.get("PBS_NODEFILE"))

    def is_job_variable(self, name: str) -> bool:
        if name.startswith("PBS_"):
            return not _SETTING.fullmatch(name)
        return name in self.common_variables

    def can_request_disk(self, options: Mapping[str, str]) -> bool:
        return bool(options.get("disk_resource"))

    def job_name(self, name: str) -> str:
        return plain_name(name, 200)

    def resolve(self, request: JobRequest, run: Run) -> JobRequest:
        self._options(request, [])  # Refuses what cannot be spelled.
        if self._version is None:
            self._version = run(["qstat", "--version"]).text
        # Other tools call both systems PBS, and Torque takes PBS's requests and ignores them.
        for name, pattern in _VERSIONS.items():
            version = re.search(pattern, self._version, re.M)
            if version and name != self._kind:
                raise ConfigError(
                    f"This is not {self._title}: `qstat --version` says {version[0]!r}. "
                    f"Use backend={name!r}, or leave `backend` out."
                )
        is_virtual = request.options.get("memory_resource") in ("vmem", "pvmem")
        return with_address_space(request) if is_virtual else request

    def submit_command(self, request: JobRequest) -> list[str]:
        ours: list[Option] = [
            ("-N", self.job_name(request.name)),
            ("-o", "/dev/null"),
            ("-j", "oe"),
        ]
        if request.count > 1:
            ours.append((self._array_flag, f"1-{request.count}"))
        rerun = request.count > 1 and self._arrays_must_rerun
        ours.append(("-r", "y" if rerun else "n"))
        return ["qsub", *words(self._options(request, ours)), request.script]

    def submitted_ids(self, request: JobRequest, output: Output) -> list[str]:
        found = re.findall(rf"^{_ID}\s*$", output.stdout, re.M)
        if output.status or not found:
            raise self._explained(replace(_REFUSALS, system=self._title).from_output(output))
        number, _, server = found[-1]
        if request.count == 1:
            return [f"{number}{server}"]
        return [f"{number}[{index}]{server}" for index in range(1, request.count + 1)]

    def status(self, ids: Sequence[str], run: Run) -> dict[str, JobStatus]:
        records = self._records(list(dict.fromkeys(map(_parent, ids))), run)
        # Torque makes an array's elements one by one after qsub returns, and holds them meanwhile.
        last = {_number(job): job for job in sorted(records, key=_index)}
        statuses = {}
        for job in ids:
            newest = last.get(_number(job))
            if record := records.get(_short(job)):
                statuses[job] = self._status(record, records.get(_short(_parent(job)), record))
            elif newest and _index(job) > _index(newest) and records[newest]["job_state"] == "H":
                statuses[job] = JobStatus("pending", "the array is still being created")
        return statuses

    def cancel(self, ids: Sequence[str], run: Run) -> None:
        for group in self._qdel_groups(ids, run):
            output = checked("qdel", run(["qdel", *group]), _ENDED)
            # An element that Torque has yet to create is "nonexistent" too, and would run later.
            missed = re.findall(r"nonexistent job id: (\d+\[\d+\]\S*)", output.text)
            if any(s.state in ("pending", "running") for s in self.status(missed, run).values()):
                raise unavailable("qdel", output)

    def find(self, request: JobRequest, run: Run) -> list[str]:
        tag = script_tag(request.script)
        return [
            record["id"]
            for record in self._records(_own_ids(run), run).values()
            if tag in record.get("variable_list", "")
            and "[]" not in record["id"]
            and self._status(record, record).state in ("pending", "running", "unknown")
        ]

    def limit_can_clear(self, request: JobRequest, refusal: str, run: Run) -> bool:
        return "user" not in refusal.lower() or bool(_own_ids(run))

    def time_limit(self, job_id: str, run: Run) -> int | None:
        record = self._records([job_id], run).get(_short(job_id), {})
        return read_clock(record.get("resource_list.walltime", "")) or None

    def queues(self, run: Run) -> list[str]:
        output = checked("qstat", run(["qstat", "-Q", "-f"]))
        return re.findall(r"^Queue: (\S+)", output.stdout, re.M)

    def node_command(self, node: Node, environ: Mapping[str, str], run: Run) -> list[str]:
        # Both know a node by its line in the node file. Only Torque's pbsdsh also takes a name.
        hosts = file_lines(environ.get("PBS_NODEFILE"))
        if node.host not in hosts:
            return super().node_command(node, environ, run)
        return ["pbsdsh", "-n", str(hosts.index(node.host)), "--"]

    def library_paths(self, environ: Mapping[str, str]) -> list[str]:
        return psnc_library_paths("pbs", "qsub", environ)

    def native_specification(self, request: JobRequest) -> str | None:
        options = self._options(request, [("-r", "n")])
        if not is_shell_safe(request.script):
            return None  # The library pastes the path into a script, unquoted.
        for flag, *values in options:
            if flag not in _DRMAA_FLAGS or len(values) != (0 if flag == "-h" else 1):
                return None
            if flag == "-l" and not _read_resources(values[0]).keys() <= _DRMAA_RESOURCES:
                return None
        return join_plain(words(options))

    def drmaa_refusal(self, message: str) -> Exception:
        return self._explained(replace(_REFUSALS, system=self._title).from_message(message.strip()))

    def _explained(self, error: Exception) -> Exception:
        """Add the next step to a refusal, where one is known."""
        return error

    def _configuration(self, environ: Mapping[str, str]) -> str:
        """The file that a client reads to find its server."""
        raise NotImplementedError

    def _resources(self, request: JobRequest, native: dict[str, str]) -> dict[str, str]:
        """The ``-l`` list for the request's amounts, with the user's own merged in."""
        raise NotImplementedError

    def _records(self, ids: Sequence[str], run: Run) -> dict[str, Attributes]:
        """The jobs and their array elements, by id without the server."""
        return query(ids, run)[0]

    def _qdel_groups(self, ids: Sequence[str], run: Run) -> Iterator[Sequence[str]]:
        """The arguments of each ``qdel`` that it takes to delete these jobs."""
        return in_groups(ids)

    def _options(self, request: JobRequest, extra: list[Option]) -> list[Option]:
        reserved = rf"{self._array_flag}.*|-I.*|-z|-help|--|-W.*\bblock=(?i:[ty1]).*"
        native = group_options(request.native, reserved, joined="-[AMNWlmqrv].")
        ours = [*extra, ("-m", "n")]
        if request.whole_node and self._exclusive_flag:
            ours.append((self._exclusive_flag,))
        if request.queue:
            ours.append(("-q", request.queue))
        if request.account:
            ours.append(("-A", request.account))
        flags = {option[0] for option in native}
        own = _read_resources(",".join(_values(native, "-l")))
        resources = self._resources(request, own)
        if request.walltime:
            resources.setdefault("walltime", clock(request.walltime))
        # Only the last -v counts, so ours and the user's must be one.
        variables = [f"DRMAAPOOL_JOB_TAG={script_tag(request.script)}", *_values(native, "-v")]
        return [
            *(option for option in ours if option[0] not in flags),
            *(("-l", f"{name}={value}" if value else name) for name, value in resources.items()),
            ("-v", ",".join(variables)),
            *(option for option in native if option[0] not in ("-l", "-v")),
        ]

    def _status(self, record: Attributes, parent: Attributes) -> JobStatus:
        state, comment = record.get("job_state", ""), record.get("comment", "")
        if state == "Q" and record is not parent:
            # A waiting element shows neither its array's hold nor the reason for the wait.
            state = "H" if parent.get("job_state") == "H" else state
            comment = parent.get("comment", comment)
        if state in ("Q", "H", "W", "T"):
            if comment.startswith(("Job Array Began", "Job run at", "Job started")):
                comment = ""
            hopeless = re.search("Can Never Run|too many failed attempts", comment) is not None
            return JobStatus("pending", comment or ("held" if state == "H" else ""), hopeless)
        if state in ("R", "E", "B"):
            return JobStatus("running")
        if state in ("S", "U"):
            return JobStatus("running", "suspended")
        if state not in ("C", "F", "X"):
            return JobStatus("unknown", state)
        # An element that never ran may show an exit status copied from its array.
        if "exec_host" not in record or not re.fullmatch(r"-?\d+", record.get("exit_status", "")):
            return JobStatus("cancelled", "deleted before it started", ended_by="cancel")
        code = int(record["exit_status"])
        if code == 271:
            return JobStatus("cancelled", "deleted (exit status 271)", ended_by="cancel")
        if code in self._exit_causes:
            return self._exit_causes[code]
        return JobStatus("failed", f"exit status {code}") if code else JobStatus("done")

    def _common_info(self, environ: Mapping[str, str]) -> JobInfo | None:
        job = re.fullmatch(_ID, environ.get("PBS_JOBID", ""))
        if not job:
            return None
        return JobInfo(
            backend=self.name,
            job_id=job[0],
            # The index variables can be inherited, and PBS_TASKNUM is something else.
            array_index=natural(job[2]),
            name=environ.get("PBS_JOBNAME") or None,
            queue=environ.get("PBS_QUEUE") or None,
            submit_dir=environ.get("PBS_O_WORKDIR") or None,
            scratch=environ.get("TMPDIR") or None,
        )


def is_torque_job(environ: Mapping[str, str]) -> bool:
    """Tell the two systems' jobs apart, even when one was submitted from the other."""
    if "PBS_GPUFILE" in environ and "PBS_JOBDIR" in environ:
        return environ["PBS_GPUFILE"].endswith(f"/{environ.get('PBS_JOBID')}gpu")
    return "PBS_JOBDIR" not in environ and not environ.keys().isdisjoint(
        ("PBS_VERSION", "PBS_NP", "PBS_NUM_PPN", "PBS_O_SERVER", "PBS_ARRAYID")
    )


def node_file_counts(environ: Mapping[str, str]) -> dict[str, int]:
    """How many lines each host has in the job's node file."""
    return tally((host, 1) for host in file_lines(environ.get("PBS_NODEFILE")))


def size(amount: int) -> str:
    return f"{mebibytes(amount)}mb"


def fill_chunks(chunks: str, amounts: Mapping[str, str]) -> str:
    """Add to each of ``1:a=2+1:b=3`` the ``amounts`` that it does not name."""
    filled = []
    for chunk in chunks.split("+"):
        named = {part.partition("=")[0] for part in chunk.split(":")}
        filled.append(chunk + "".join(f":{n}={v}" for n, v in amounts.items() if n not in named))
    return "+".join(filled)


def read_records(text: str) -> dict[str, Attributes]:
    """Read ``qstat -f``. The XML and JSON forms break on several ids and on odd variables."""
    records: dict[str, Attributes] = {}
    record: Attributes = {}
    for line in text.replace("\n\t", "").splitlines():
        if job := re.fullmatch(rf"Job Id: ?({_ID})\s*", line):
            record = records[_short(job[1])] = {"id": job[1]}
        elif attribute := re.fullmatch(r"    (\S+) = (.*)", line):
            record.setdefault(attribute[1].lower(), attribute[2].strip())
    return records


def query(ids: Sequence[str], run: Run, *flags: str) -> tuple[dict[str, Attributes], list[str]]:
    """Ask about jobs. Returns their records, and the ids that only the history has."""
    records: dict[str, Attributes] = {}
    finished = []
    for group in in_groups(ids):
        # Without -t, an array's id makes Torque list every job on the server.
        output = run([*_QSTAT, *flags, "-f", "-t", *group])
        listed = read_records(output.stdout)
        # A site's wrapper may print its errors among the records.
        errors = [*output.stderr.splitlines(), *re.findall(r"^qstat: .*", output.stdout, re.M)]
        gone = {
            job[1]: line
            for line in errors
            if re.search(_GONE, line) and (job := re.search(r"\s(\d+)", line))
        }
        # A job that the output does not mention may still be alive.
        accounted = {*gone, *map(_number, listed)}
        if (
            (output.status and not only_says("\n".join(errors), _GONE))
            or not accounted.issuperset(map(_number, group))
            or not all("job_state" in record for record in listed.values())
        ):
            raise unavailable("qstat", output)
        records.update(listed)
        finished += [job for job in group if "finished" in gone.get(_number(job), "")]
    return records, finished


def _own_ids(run: Run) -> list[str]:
    table = run([*_QSTAT, "-u", user_name()])
    own = _table_ids(table.stdout)
    if table.status or (table.stdout.strip() and not own):
        raise unavailable("qstat", table)
    return own


def _table_ids(table: str) -> list[str]:
    """The ids in ``qstat -u``, which cuts them short but has the server's name as a heading."""
    ids, server = [], ""
    for line in table.splitlines():
        if heading := re.fullmatch(r"(\S+):\s*", line):
            server = "." + heading[1]
        elif row := re.match(r"(\d+(?:\[\])?)(\.[^\s*]*)?(\*)?\s", line):
            suffix = row[2] or ""
            if suffix and server.startswith(suffix):
                ids.append(row[1] + server)
            else:
                ids.append(row[1] + ("" if row[3] else suffix))
    return ids


def _short(job_id: str) -> str:
    return job_id.partition(".")[0]


def _number(job_id: str) -> str:
    return _short(job_id).partition("[")[0]


def _index(job_id: str) -> int:
    return natural(_short(job_id).partition("[")[2].rstrip("]")) or 0


def _parent(job_id: str) -> str:
    return re.sub(r"\[\d+\]", "[]", job_id)


def _values(options: Sequence[Option], flag: str) -> list[str]:
    return [value for option in options if option[0] == flag for value in option[1:]]


def _read_resources(text: str) -> dict[str, str]:
    items = re.findall(r"""(?:[^,"']|"[^"]*"|'[^']*'|["'])+""", text)
    return {name.strip(): value for name, _, value in (item.partition("=") for item in items)}
