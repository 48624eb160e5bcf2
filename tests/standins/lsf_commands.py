"""``bsub``, ``bjobs``, ``bkill``, ``bqueues`` and ``bparams``, after the manuals of LSF 10.1."""

import os
import re
import sys

from spool import CPUS, GPUS, HOST, QUEUES, Refusal

_WITH_VALUE = ("-J", "-Jd", "-o", "-e", "-n", "-R", "-M", "-W", "-q", "-P", "-gpu")
_EXIT_REASONS = {
    "deleted": "TERM_OWNER: job killed by owner",
    "walltime": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
}


class LsfCommands:
    def __init__(self, spool):
        self.spool = spool
        if spool.settings["down"]:
            raise Refusal("LSF is down. Please wait ...", 255)

    def bsub(self, arguments):
        options = {"-R": []}
        while arguments and arguments[0].startswith("-"):
            flag = arguments.pop(0)
            if flag == "-R":
                options[flag].append(arguments.pop(0))
            elif flag in (*_WITH_VALUE, "-rn", "-r", "-H", "-x"):
                options[flag] = arguments.pop(0) if flag in _WITH_VALUE else ""
            else:
                raise Refusal(f"bsub: illegal option -- {flag[1:]}", 255)
        name, _, last = options.get("-J", "job").removesuffix("]").partition("[1-")
        indices = range(1, int(last) + 1) if last else [None]
        hours, _, minutes = options.get("-W", "0").rpartition(":")
        queue = options.get("-q", "batch")
        job = {
            "queue": queue,
            "account": options.get("-P"),
            "cpus": int(options.get("-n", 1)),
            "gpus": int(options.get("-gpu", "num=0").removeprefix("num=").partition("/")[0]),
            "walltime": (int(hours or 0) * 60 + int(minutes)) * 60 or QUEUES.get(queue),
            "resources": options,
        }
        job["blocked"] = "-H" in options or job["gpus"] > GPUS
        self._admit(job, len(indices))
        number = self.spool.next_number()
        for index in indices:
            suffix = f"[{index}]" if index else ""
            element = {"number": number, "index": index, "id": f"{number}{suffix}"}
            self._start({**job, **element, "name": name + suffix}, " ".join(arguments))
        which = "queue" if "-q" in options else "default queue"
        print(f"Job <{number}> is submitted to {which} <{queue}>.")

    def bjobs(self, arguments):
        position = arguments.index("-o")
        *fields, delimiter = arguments[position + 1].split()
        delimiter = delimiter.removeprefix("delimiter=").strip("'")
        ids = arguments[position + 2 :]
        jobs = [job for job in self._known() if "-a" in arguments or job["state"] != "ended"]
        if not ids and not jobs:
            raise Refusal("No unfinished job found", 255)
        status = 0
        for job_id in ids or [None]:
            matching = _matching(job_id, jobs) if job_id else jobs
            if not matching:
                print(f"Job <{job_id}> is not found", file=sys.stderr)
                status = 255
            for job in matching:
                print(delimiter.join(str(_fields(job)[field] or "-") for field in fields))
        return status

    def bkill(self, ids):
        status, known = 0, self._known()
        for job_id in ids:
            jobs = _matching(job_id, known)
            if all(job["state"] == "ended" for job in jobs):
                why = "Job has already finished" if jobs else "No matching job found"
                print(f"Job <{job_id}>: {why}", file=sys.stderr)
                status = 255
                continue
            for job in jobs:
                self.spool.delete(job)
            print(f"Job <{job_id}> is being terminated")
        return status

    def bqueues(self, arguments):
        print("QUEUE_NAME PRIO STATUS", *(f"{name} 30 Open:Active" for name in QUEUES), sep="\n")

    def bparams(self, arguments):
        print("\tRESOURCE_RESERVE_PER_TASK = N")

    def _known(self):
        history = self.spool.settings["history"]
        return [job for job in self.spool.jobs() if history or job["state"] != "ended"]

    def _admit(self, job, count):
        limit = QUEUES.get(job["queue"])
        for refused, why in (
            (job["queue"] not in QUEUES, f"{job['queue']}: No such queue"),
            (limit and job["walltime"] > limit, "RUNLIMIT: Cannot exceed queue's hard limit(s)"),
            (job["cpus"] > CPUS, "Too many tasks requested"),
            (self.spool.is_too_large(count), "Job array index too large"),
            (self.spool.is_full(count), "User <user1>: Pending job threshold reached"),
        ):
            if refused:
                raise Refusal(f"{why}. Job not submitted.", 255)

    def _start(self, job, command):
        environ = {
            **os.environ,
            "LSB_JOBID": str(job["number"]),
            "LSB_JOBINDEX": str(job["index"] or 0),
            "LSB_JOBNAME": job["name"],
            "LSB_QUEUE": job["queue"],
            "LSB_HOSTS": " ".join([HOST] * job["cpus"]),
            "LSB_MCPU_HOSTS": f"{HOST} {job['cpus']} ",
            "LSB_DJOB_NUMPROC": str(job["cpus"]),
            "LS_SUBCWD": os.getcwd(),
        }
        if job["gpus"]:
            environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(job["gpus"])))
        self.spool.start(job, ["/bin/sh", "-c", f"exec {command}"], environ, os.getcwd(), 10)


def _matching(job_id, jobs):
    return [job for job in jobs if job_id in (job["id"], re.sub(r"\[.*", "", job["id"]))]


def _fields(job):
    waiting, ended = job["state"] == "waiting", job["state"] == "ended"
    if ended:
        state = "DONE" if job["exit"] == 0 and not job["cause"] else "EXIT"
    else:
        state = ("PSUSP" if "-H" in job["resources"] else "PEND") if waiting else "RUN"
    return {
        "jobid": job["number"],
        "jobindex": str(job["index"] or 0),
        "stat": state,
        "exit_reason": ended and _EXIT_REASONS.get(job["cause"] if job["ran"] else "deleted"),
        "pend_reason": state == "PEND" and "New job is waiting for scheduling;",
        "job_description": job["resources"].get("-Jd"),
        "runtimelimit": job["walltime"] and f"{job['walltime'] / 60:.1f}",
    }
