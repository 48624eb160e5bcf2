"""Wrappers around a batch system's commands, which count the calls and misbehave on demand."""

import os
import shlex
import shutil
from collections import Counter

NAMES = {
    "slurm": ("sbatch", "squeue", "scancel", "sinfo", "scontrol"),
    "sge": ("qsub", "qstat", "qdel", "qconf", "qalter", "qselect", "qhost"),
}

FAULTS = {
    "fail": "echo 'error: Munge encode failed' >&2; exit 1",
    "hang": 'while grep -qs sleep "$fault"; do sleep 0.1; done',
    "nonsense": r"printf 'Welcome! Maintenance at 12\n\377|<a>\n'; exit 0",
    "silence": "exit 0",
}


class Commands:
    def __init__(self, backend, folder, monkeypatch):
        self.submit, self.status, self.cancel = NAMES[backend][:3]
        self._folder = folder
        folder.mkdir()
        (folder / "calls").touch()
        for name in NAMES[backend]:
            (folder / name).write_text(
                f"#!/bin/sh\ncd_={shlex.quote(str(folder))}\n"
                f'real={shlex.quote(shutil.which(name))} fault="$cd_/{name}.fault"\n'
                f'echo {name} >> "$cd_/calls"\n'
                'eval "$(cat "$fault" 2> /dev/null)"\nexec "$real" "$@"\n'
            )
            (folder / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)

    def calls(self):
        return Counter((self._folder / "calls").read_text().split())

    def sabotage(self, name, shell):
        """Run ``shell`` before the command. It has ``$real``, and its own file as ``$fault``."""
        (self._folder / "draft").write_text(shell)
        (self._folder / "draft").replace(self._folder / f"{name}.fault")

    def mend(self):
        for path in self._folder.glob("*.fault"):
            path.unlink(missing_ok=True)
