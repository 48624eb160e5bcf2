"""Reads the recordings, and plays them to a backend."""

import re
from pathlib import Path

from drmaapool.backends import JobRequest, Output, choose_backend

RECORDINGS = Path(__file__).with_name("recordings")
CLUSTERS = ("slurm", "sge", "torque", "pbs", "lsf")
MB, GB = 1024**2, 1024**3


def backend(name):
    return choose_backend(name, {})


def request(**fields):
    return JobRequest(**{"name": "job", "script": "/shared/job.sh", **fields})


def text(path):
    return (RECORDINGS / path).read_text()


def recorded(path, command=""):
    """The answer to the first command in a transcript that holds ``command``."""
    for entry in re.split(r"^\$ ", text(path), flags=re.M)[1:]:
        first, *lines = entry.splitlines()
        if command not in first:
            continue
        streams, current = {"stdout": "", "stderr": ""}, "stdout"
        for line in lines:
            if end := re.match(r"--- exit (\d+)|\[rc=(\d+)\]", line):
                return Output(int(end[1] or end[2]), **streams)
            if line in ("--- stdout", "--- stderr"):
                current = line[4:]
            elif line.startswith("[stderr]"):
                streams["stderr"] += line[9:] + "\n"
            else:
                streams[current] += line + "\n"
    raise LookupError(f"{path} has no {command!r}")


def environment(path, folder):
    """The first job environment in a recording, with its host file written in ``folder``."""
    content = text(path)
    environ = dict(reversed(re.findall(r"^([A-Z]\w*)=(.*)", content, re.M)))
    if hosts := re.search(r"--- PBS_NODEFILE:\n(.*?)^---", content, re.M | re.S):
        (folder / "hosts").write_text(hosts[1])
        environ["PBS_NODEFILE"] = str(folder / "hosts")
    if "PE_HOSTFILE" in environ:
        environ["PE_HOSTFILE"] = str(RECORDINGS / "sge/pe_hostfile.txt")
    return environ


def said(stdout):
    return Output(0, stdout, "")


class Player:
    """A ``run`` that gives the first answer whose key is in the command. Others are missing."""

    def __init__(self, answers):
        self.answers = answers
        self.commands = []

    def __call__(self, argv):
        command = " ".join(argv)
        self.commands.append(command)
        missing = Output(127, "", f"{argv[0]}: command not found")
        return next((answer for key, answer in self.answers.items() if key in command), missing)


def command_line(name, answers=None, **fields):
    """The submit command, at a site that gives these answers."""
    system = backend(name)
    return " ".join(system.submit_command(system.resolve(request(**fields), Player(answers or {}))))


def specification(name, answers=None, **fields):
    system = backend(name)
    return system.native_specification(system.resolve(request(**fields), Player(answers or {})))
