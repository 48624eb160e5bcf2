"""``qsub``, ``qstat`` and ``qdel`` as Torque 6.1.3 and OpenPBS 23.06 answered."""

import getopt
import os
import pwd
import re
import shutil
import sys

from spool import CPUS, GPUS, HOST, QUEUES, Refusal

USER = pwd.getpwuid(os.getuid())

# Torque's answer, then OpenPBS's.
_REFUSALS = {
    "down": (
        ("{0}: cannot connect to server tqhead (errno=111) Connection refused", 111),
        ("Connection refused\n{0}: cannot connect to server pbshead (errno=15010)", 162),
    ),
    "queue": (
        ("qsub: submit error (Unknown queue MSG=requested queue not found)", 172),
        ("qsub: Unknown queue", 170),
    ),
    "limit": (
        ("qsub: submit error (Job exceeds queue resource limits MSG=cannot satisfy {0})", 190),
        ("qsub: Job violates queue and/or server resource limits", 188),
    ),
    "full": (
        ("qsub: submit error (Maximum number of jobs already in queue for user)", 222),
        ("qsub: would exceed complex's per-user limit", 38),
    ),
    "array": (
        ("qsub: submit error (Bad Job Array Request MSG=Requested array size too large)", 235),
        ("qsub: Array job exceeds server or queue size limit", 3),
    ),
    "resource": (
        ("qsub: submit error (Unknown resource type  Resource_List.{0})", 189),
        ("qsub: Unknown resource Resource_List.{0}", 187),
    ),
    "value": (
        ("qsub: submit error (Illegal attribute or resource value for Resource_List.{0})", 168),
        ("qsub: Illegal attribute or resource value Resource_List.{0}", 166),
    ),
    "qstat unknown": (
        ("qstat: Unknown Job Id Error {0}", 153),
        ("qstat: Unknown Job Id {0}", 153),
    ),
    "qdel unknown": (("qdel: nonexistent job id: {0}", 153), ("qdel: Unknown Job Id {0}", 153)),
    "qdel ended": (
        ("qdel: Request invalid for state of job MSG=invalid state for job - COMPLETE {0}", 170),
        ("qdel: Job has finished {0}", 35),
    ),
}
_SIZE = r"\d+([kmgt]?b?)"
_VALUES = {
    **dict.fromkeys(("mem", "vmem", "pmem", "file"), _SIZE),
    **dict.fromkeys(("ncpus", "ngpus", "ppn", "gpus", "mpiprocs", "ompthreads"), r"\d+"),
    **dict.fromkeys(("nodes", "select", "place"), r".+"),
    "walltime": r"(\d+:){0,2}\d+",
}


class PbsCommands:
    def __init__(self, spool, torque):
        self.spool, self.torque = spool, torque
        self.server = "tqhead.cluster.test" if torque else "pbshead"

    def qsub(self, arguments):
        letters = "A:e:hj:k:l:m:M:N:o:p:q:r:S:v:VW:" + ("d:t:" if self.torque else "J:P:")
        pairs, scripts = self._parse("qsub", arguments, letters)
        self._connect("qsub")
        options = dict(pairs)  # Only the last -v counts.
        if len(scripts) != 1 or not os.path.isfile(scripts[0]):
            raise Refusal("qsub: script file:: No such file or directory", 1)
        name = options.get("-N", os.path.basename(scripts[0]))
        if not re.fullmatch(r"[!-~]{1,230}" if self.torque else r"[\w.+-]{1,230}", name, re.A):
            raise Refusal("qsub: illegal -N value", 2)
        items = [item for flag, value in pairs if flag == "-l" for item in value.split(",")]
        job = {
            "name": name,
            "account": options.get("-A"),
            "held": "-h" in options,
            "variables": options.get("-v", ""),
            **self._demand(dict(item.partition("=")[::2] for item in items), options),
        }
        job["blocked"] = job["held"] or bool(job["comment"])
        indices = self._indices(options)
        if self.spool.is_full(len(indices)):
            raise self._refusal("full")
        number = self.spool.next_number()
        for index in indices:
            self._start({**job, "number": number, "index": index}, scripts[0])
        print(self._id(number, None if indices == [None] else ""))

    def qstat(self, arguments):
        if arguments == ["--version"]:
            print("Version: 6.1.3\nCommit: ccdab3b" if self.torque else "pbs_version = 23.06.06")
            return 0
        pairs, ids = self._parse("qstat", arguments, "BQftxu:")
        self._connect("qstat")
        flags = dict(pairs)
        if "-Q" in flags or "-B" in flags:
            print("".join(f"Queue: {name}\n    queue_type = Execution\n\n" for name in QUEUES))
            return 0
        if "-x" in flags and self.torque:
            print('<?xml version="1.0"?>\n<Data></Data>')
            return 0
        if "-x" in flags and not self.spool.settings["history"]:
            print("qstat: PBS is not configured to maintain job history", file=sys.stderr)
            return 0
        status, known = 0, self._known()
        if not ids:
            self._show([j for j in known if self.torque or self._is_live(j, known)], flags)
        for job_id in ids:
            jobs = self._matching(job_id, known)
            if not jobs:
                status = self._complain("qstat unknown", job_id)
            elif not (self.torque or "-x" in flags or self._is_live(jobs[0], known)):
                advice = "use -x or -H to obtain historical job information"
                print(f"qstat: {job_id} Job has finished, {advice}", file=sys.stderr)
                status = 35
            elif self.torque and "[]" in job_id and "-t" not in flags:
                self._show(known, flags)
            else:
                self._show(jobs, flags, parents="[]" in job_id)
        return status

    def qdel(self, ids):
        self._connect("qdel")
        status, known = 0, self._known()
        for job_id in ids if self.torque else self._two_spans_of_each_array(ids):
            jobs = self._matching(job_id, known)
            if all(job["state"] == "ended" for job in jobs):
                status = self._complain("qdel ended" if jobs else "qdel unknown", job_id)
            for job in jobs:
                self.spool.delete(job)
        return status

    def _two_spans_of_each_array(self, ids):
        """OpenPBS takes ``7[1-3]``. Of the spans of one array, it drops all after the second."""
        arrays = {}
        for job_id in ids:
            if span := re.fullmatch(r"(\d+)\[(\d+)(?:-(\d+))?\](.*)", job_id):
                indices = range(int(span[2]), int(span[3] or span[2]) + 1)
                arrays.setdefault((span[1], span[4]), set()).update(indices)
            else:
                yield job_id
        for (number, server), indices in arrays.items():
            firsts = sorted(index for index in indices if index - 1 not in indices)
            dropped = firsts[2] if firsts[2:] else max(indices) + 1
            yield from (f"{number}[{index}]{server}" for index in indices if index < dropped)

    def _parse(self, command, arguments, letters):
        try:
            return getopt.getopt(arguments, letters)
        except getopt.GetoptError as error:
            raise Refusal(f"{command}: invalid option -- '{error.opt}'", 2) from None

    def _refusal(self, kind, subject=""):
        message, status = _REFUSALS[kind][0 if self.torque else 1]
        return Refusal(message.format(subject), status)

    def _complain(self, kind, subject):
        message, status = self._refusal(kind, subject).args
        print(message, file=sys.stderr)
        return status

    def _connect(self, command):
        if self.spool.settings["down"]:
            raise self._refusal("down", command)

    def _indices(self, options):
        span = options.get("-t" if self.torque else "-J")
        if span is None:
            return [None]
        first, _, last = span.partition("-")
        indices = list(range(int(first), int(last or first) + 1))
        if not self.torque and (len(indices) < 2 or options.get("-r") == "n"):
            raise Refusal("qsub: illegal -J value", 2)
        if self.spool.is_too_large(len(indices)):
            raise self._refusal("array")
        return indices

    def _demand(self, resources, options):
        """What a job is granted. Torque reads only ``nodes``, and OpenPBS only ``select``."""
        chunk = resources.get("nodes" if self.torque else "select", "1").split(":")[1:]
        chunk = dict(part.partition("=")[::2] for part in chunk)
        foreign = ("ngpus", "place") if self.torque else ("gpus", "ppn")
        for name, value in (*resources.items(), *chunk.items()):
            if name not in _VALUES or name in foreign:
                raise self._refusal("resource", name)
            if not re.fullmatch(_VALUES[name], value, re.I):
                raise self._refusal("value", name)
        if not self.torque and "select" in resources and resources.keys() & {"mem", "ncpus"}:
            raise Refusal('qsub: "-lresource=" cannot be used with "select" or "place"', 5)
        cpus = int(chunk.get("ppn" if self.torque else "ncpus", 1))
        gpus = int(chunk.get("gpus" if self.torque else "ngpus", 0))
        queue = options.get("-q", "batch")
        if queue not in QUEUES:
            raise self._refusal("queue")
        fields = reversed(resources.get("walltime", "0").split(":"))
        walltime = sum(int(n) * 60**place for place, n in enumerate(fields)) or QUEUES[queue]
        if QUEUES[queue] and walltime > QUEUES[queue]:
            raise self._refusal("limit", "queue max walltime requirement")
        if walltime:
            resources["walltime"] = (
                f"{walltime // 3600:02}:{walltime // 60 % 60:02}:{walltime % 60:02}"
            )
        lacking = "ncpus" if cpus > CPUS else "ngpus" if gpus > GPUS else None
        if lacking and self.torque:
            raise self._refusal("limit", "the nodes request")
        comment = lacking and f"Can Never Run: Insufficient amount of resource: {lacking}"
        demand = {"cpus": cpus, "gpus": gpus, "queue": queue, "walltime": walltime}
        return {**demand, "resources": resources, "comment": comment}

    def _id(self, number, index):
        return f"{number}{'' if index is None else f'[{index}]'}.{self.server}"

    def _start(self, job, script):
        job["id"] = self._id(job["number"], job["index"])
        home = self.spool.home(job["number"], job["index"])
        if self.torque and job["index"] is not None:
            job["name"] += f"-{job['index']}"
        (home / job["id"]).write_text(f"{HOST}\n" * (job["cpus"] if self.torque else 1))
        # The job runs a copy of the script, from the home folder, with a login's variables only.
        shutil.copy(script, home / "script.SC")
        (home / "script.SC").chmod(0o700)
        environ = {
            **dict(item.partition("=")[::2] for item in job["variables"].split(",") if item),
            "HOME": USER.pw_dir,
            "USER": USER.pw_name,
            "LOGNAME": USER.pw_name,
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "ENVIRONMENT": "BATCH",
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBID": job["id"],
            "PBS_JOBNAME": job["name"],
            "PBS_NODEFILE": home / job["id"],
            "PBS_O_WORKDIR": os.getcwd(),
            "PBS_QUEUE": job["queue"],
            "PBS_TASKNUM": 1,
            **(self._torque_variables if self.torque else self._pbs_variables)(job, home),
        }
        environ = {name: str(value) for name, value in environ.items() if value is not None}
        cwd = USER.pw_dir if os.path.isdir(USER.pw_dir) else "/"
        self.spool.start(job, [home / "script.SC"], environ, cwd, 0.1 if self.torque else 10)

    def _torque_variables(self, job, home):
        gpu_file = home / f"{job['id']}gpu"
        if job["gpus"]:
            gpu_file.write_text("".join(f"{HOST}-gpu{n}\n" for n in range(job["gpus"])))
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(job["gpus"]))) or None,
            "PBS_ARRAYID": job["index"],
            "PBS_GPUFILE": gpu_file,
            "PBS_NP": job["cpus"],
            "PBS_NUM_NODES": 1,
            "PBS_NUM_PPN": job["cpus"],
            "PBS_O_SERVER": self.server,
            "PBS_VERSION": "TORQUE-6.1.3",
            "PBS_WALLTIME": job["walltime"],
        }

    def _pbs_variables(self, job, home):
        scratch = home / f"pbs.{job['id']}"
        scratch.mkdir()
        return {
            "NCPUS": job["cpus"],
            "OMP_NUM_THREADS": job["cpus"],
            "PBS_ARRAY_ID": None if job["index"] is None else self._id(job["number"], ""),
            "PBS_ARRAY_INDEX": job["index"],
            "PBS_JOBDIR": USER.pw_dir,
            "TMPDIR": scratch,
        }

    def _known(self):
        jobs = self.spool.jobs()
        if self.spool.settings["history"]:
            return jobs
        return [
            j for j in jobs if (j["state"] != "ended" if self.torque else self._is_live(j, jobs))
        ]

    def _is_live(self, job, jobs):
        """An ended element stays in OpenPBS's list for as long as its array lives."""
        return any(j["number"] == job["number"] and j["state"] != "ended" for j in jobs)

    def _matching(self, job_id, jobs):
        short, _, server = job_id.partition(".")
        if server not in ("", self.server, self.server.partition(".")[0]):
            return []
        return [
            job
            for job in jobs
            if short == job["id"].partition(".")[0]
            or (short == f"{job['number']}[]" and job["index"] is not None)
        ]

    def _show(self, jobs, flags, parents=True):
        if "-f" not in flags:
            self._show_table(jobs)
            return
        shown = set()
        for job in jobs:
            if parents and not self.torque and job["index"] and job["number"] not in shown:
                shown.add(job["number"])
                state = "ended" if not self._is_live(job, jobs) else "waiting"
                parent = {**job, "id": self._id(job["number"], ""), "index": None, "state": state}
                self._show_full(parent)
            self._show_full(job)

    def _show_table(self, jobs):
        rows = {self._id(j["number"], None if j["index"] is None else ""): j for j in jobs}
        if rows:
            print(f"\n{self.server}: \nJob ID          Username Queue    S\n--------------- ---")
        for job_id, job in rows.items():
            cut = job_id[:22] if self.torque else re.sub(r"(?<=^.{14}).{2,}", "*", job_id)
            print(f"{cut:23} {USER.pw_name} {job['queue']} {self._state(job)}")

    def _state(self, job):
        subjob = job["index"] is not None and not self.torque
        if job["state"] == "waiting":
            return "H" if job["held"] and not subjob else "Q"
        if job["state"] == "running":
            return "R"
        return "C" if self.torque else "X" if subjob else "F"

    def _show_full(self, job):
        code = job["exit"] if job["state"] == "ended" else None
        if code is not None:
            causes = {"deleted": 271, "walltime": -11 if self.torque else -29}
            code = causes.get(job["cause"], 256 - code if code < 0 else code)
        subjob = job["index"] is not None and not self.torque
        attributes = {
            "Job_Name": job["name"],
            "job_state": self._state(job),
            "queue": job["queue"],
            "Account_Name": job["account"],
            "exec_host": f"{HOST}/0" if job["ran"] else None,
            **{f"Resource_List.{name}": value for name, value in job["resources"].items()},
            "Variable_List": f"PBS_O_HOME={USER.pw_dir},PBS_O_QUEUE=batch,{job['variables']}",
            "comment": None if subjob else job["comment"],
            "exit_status" if self.torque else "Exit_status": code,
        }
        print(f"Job Id: {job['id']}")
        for name, value in attributes.items():
            if value is not None:
                print("\n\t".join(re.findall(".{1,78}", f"    {name} = {value}")))
        print()
