"""The job script, and the files of variables that it reads."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from shlex import join, quote
from typing import NamedTuple

from drmaapool.backends.base import Backend
from drmaapool.jobs.folder import RECORDS
from drmaapool.jobs.spec import THREAD_VARIABLES

DRIVER_VARIABLES = "driver-variables.sh"
USER_VARIABLES = "env.sh"

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*\Z")
_VARIABLE = re.compile(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.ASCII)
# How bash exports a function, such as `module`.
_FUNCTION = re.compile(r"BASH_FUNC_(\w+)(%%|\(\))\Z")
_READ_ONLY = {"BASHOPTS", "BASH_VERSINFO", "EUID", "PPID", "SHELLOPTS", "UID"}

_TEMPLATE = """\
#!/bin/bash
{setup}drmaapool_folder={folder}
drmaapool_job="{job_id}"
# If the driver has gone, so has its folder, and another user may have taken the name.
[ -O "$drmaapool_folder" ] && [ ! -L "$drmaapool_folder" ] || exit 1
drmaapool_record="$drmaapool_folder/{records}/$drmaapool_job"
umask {umask:03o}
echo "{host}" > "$drmaapool_record"
trap 'echo $? 2> /dev/null >> "$drmaapool_record"' EXIT
exec < /dev/null >> {logs}/{log_name} 2>&1 || exit

# Stays with the last child, to learn its exit status, and passes the batch system's signals on.
drmaapool_relay() {{
    local child=$! name signalled status
    set +e
    for name in TERM INT HUP USR1 USR2; do
        trap "kill -$name $child 2> /dev/null; signalled=yes" $name
    done
    while signalled=; wait $child; status=$?; [ -n "$signalled" ] && kill -0 $child; do
        :
    done 2> /dev/null  # Of a child that was killed, bash would print the whole source.
    exit $status
}}

(
trap : EXIT; trap - EXIT  # Until a subshell sets a trap, it lists its parent's.
. "$drmaapool_folder/{driver_variables}" || exit
unset {thread_variables}
builtin cd {workdir} || exit  # The user may have exported a function of that name.
{set_up}set -- {command} "$SECONDS"
[ -n "$(trap -p EXIT)" ] || exec "$@"
"$@" &  # The prologue's trap needs its shell.
drmaapool_relay
) &
drmaapool_relay
"""

# Not `set -e`, which would also reach into what the prologue sources.
_PROLOGUE = """\
drmaapool_failed() {{
    echo "drmaapool: line $(($2 - drmaapool_line)) of {title} failed with status $1"
    exit "$1"
}}
trap 'status=$?; [ "${{BASH_SOURCE[0]}}" != "$0" ] || drmaapool_failed $status $LINENO' ERR
drmaapool_line=$LINENO
{lines}
trap - ERR
"""


class SetUp(NamedTuple):
    """Shell lines to run, and then a file of variables in the private folder to read."""

    prologue: Sequence[str]
    variables: str

    def text(self, title: str) -> str:
        lines = _encodable("\n".join(self.prologue))
        prologue = _PROLOGUE.format(lines=lines, title=title) if self.prologue else ""
        return f'{prologue}. "$drmaapool_folder/{self.variables}" || exit\n'


def job_script(
    backend: Backend,
    *,
    folder: str,
    logs: str,
    workdir: str,
    umask: int,
    prologue: Sequence[str],
    command: Sequence[str],
    log_name: str | None = None,
    stage: SetUp | None = None,
) -> str:
    """The script of a job that runs ``command``, with the job's age in seconds appended.

    ``stage`` is what the needs of its calls add to the options.
    """
    set_up = SetUp(prologue, USER_VARIABLES).text("the prologue")
    return _TEMPLATE.format(
        setup=backend.shell_setup and f"{backend.shell_setup}\n",
        folder=quote(folder),
        job_id=backend.shell_job_id,
        host=backend.shell_host,
        records=RECORDS,
        umask=umask,
        logs=quote(logs),
        log_name=quote(log_name) if log_name else '"$drmaapool_job".log',
        driver_variables=DRIVER_VARIABLES,
        thread_variables=" ".join(THREAD_VARIABLES),
        workdir=quote(workdir),
        set_up=set_up + (stage.text("the prologue in the call's resources") if stage else ""),
        command=f"{quote_program(command[0])} {join(command[1:])}",
    )


def quote_program(path: str) -> str:
    """Quote all of a path but its variables, which may be the node's or the prologue's."""
    if path == sys.executable:
        return quote(path)
    parts = _VARIABLE.split(path)
    return "".join(f'"{part}"' if n % 2 else quote(part) for n, part in enumerate(parts) if part)


def export_lines(variables: Mapping[str, str], *, keep_existing: bool = False) -> str:
    """Shell text that exports what a shell can. `odd_variables` has the rest."""
    lines = []
    for name, value in variables.items():
        if function := _FUNCTION.match(name):
            lines.append(f"eval {quote(f'{function[1]} {value}')} && export -f {function[1]}")
        elif _NAME.match(name) and name not in _READ_ONLY:
            unless_set = f'[ -n "${{{name}+set}}" ] || ' if keep_existing else ""
            lines.append(f"{unless_set}export {name}={quote(_encodable(value))}")
    return "\n".join([*lines, "true\n"])


def odd_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in variables.items()
        if name and not _NAME.match(name) and not _FUNCTION.match(name)
    }


def _encodable(text: str) -> str:
    """Text that `os.fsencode` takes: as UTF-8, if the locale lacks one of its characters."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="surrogateescape"))
    return text
