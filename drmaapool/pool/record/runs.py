"""The folder of a user's records: listing runs, finding one by what a user types, and pruning."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import shutil
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from drmaapool.errors import ConfigError
from drmaapool.jobs.folder import NAME_PATTERN
from drmaapool.pool.report import Run
from drmaapool.system import processes

T = TypeVar("T")

FORMAT = 1
SUMMARY_FILE = "summary.jsonl"
FAILURES_FILE = "failures.jsonl"

HEARTBEAT_SECONDS = 60.0
"""A live driver writes its summary at least this often."""

# A driver that cannot be seen from here is taken for dead after so many seconds without a write.
_SILENCE_SECONDS = 10 * HEARTBEAT_SECONDS
_KEPT_SECONDS = 30 * 24 * 3600
_KEPT_RUNS = 200
_KEPT_BYTES = 500 * 1024**2
_NAME = re.compile(NAME_PATTERN)
_CHOICES_SHOWN = 5


def records_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    return os.path.join(state, "drmaapool")


def recent_runs(limit: int | None = None) -> list[Run]:
    """The user's runs, the latest first. A record that cannot be read is left out."""
    runs = []
    for path in _records(records_folder()):
        with contextlib.suppress(ConfigError):
            runs.append(read_run(path))
    return sorted(runs, key=lambda run: run.started, reverse=True)[:limit]


def describe_run(run: Run) -> str:
    """A run as one line. It holds the user's own text, which may have control characters."""
    counts = f"{run.done:,} done" + (f", {run.failed:,} failed" if run.failed else "")
    if run.stopped:
        counts += ", a map stopped early" if run.stopped == 1 else ", maps stopped early"
    return f"{run.name}  {run.state:7}  {counts}  {run.command}".rstrip()


def find_runs(wanted: str | os.PathLike[str] | None) -> list[Run]:
    """The runs that a user means, the latest first. Only a ``drmaapool run`` can have several."""
    folder, text = records_folder(), os.fspath(wanted or "")
    for path in (text, os.path.dirname(text), os.path.join(folder, text)) if text else ():
        if any(os.path.isfile(os.path.join(path, name)) for name in (SUMMARY_FILE, FAILURES_FILE)):
            return [read_run(os.path.abspath(path))]
    runs = recent_runs()
    if not runs:
        raise ConfigError(f"No run has left a record in {folder}.")
    if not text:
        return runs[:1]
    # The path of a log holds the name of its pool, or of its `drmaapool run`.
    named = re.findall(f"(?:run-)?{_NAME.pattern}", text)
    word = named[-1] if named else text
    found = [run for run in runs if word in run.aliases] or [
        run
        for run in runs
        if any(name.startswith(word) for name in (run.name, run.name[-6:], *run.aliases[:1]))
    ]
    if not found:
        raise ConfigError(
            f"There is no record of a run {text!r} in {folder}. "
            "`drmaapool report --list` shows those that there are."
        )
    if len({run.aliases[:1] or run.name for run in found}) > 1 and word not in found[0].aliases:
        names = ", ".join(run.name for run in found[:_CHOICES_SHOWN])
        more = ", ..." if len(found) > _CHOICES_SHOWN else ""
        raise ConfigError(f"{text!r} fits {len(found)} runs: {names}{more}. Give more of the name.")
    return [run for run in runs if found[0].aliases[:1] == run.aliases[:1] != ()] or found


def read_run(path: str) -> Run:
    """What the first line of a record says. Each of its two files begins with such a line."""
    for name in (SUMMARY_FILE, FAILURES_FILE):
        head = next(read_lines(os.path.join(path, name)), {})
        if head.get("kind") != "run":
            continue
        if head.get("format") != FORMAT:
            raise ConfigError(
                f"The record {path} has format {head.get('format')!r}, and this drmaapool reads "
                f"format {FORMAT}. Upgrade drmaapool."
            )
        with contextlib.suppress(KeyError, TypeError, ValueError):
            run = from_fields(Run, head, path=path, aliases=tuple(head["aliases"]))
            killed = run.state == "running" and not _is_alive(run, head["process"])
            return dataclasses.replace(run, state="killed") if killed else run
    raise ConfigError(f"The record {path} is damaged: it does not begin with a line on its run.")


def read_lines(path: str) -> Iterator[dict[str, Any]]:
    """The lines of a file, less any that is cut off or damaged."""
    try:
        with open(path, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, RecursionError):
                    if isinstance(fields := json.loads(line), dict):
                        yield fields
    except FileNotFoundError:
        return
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def from_fields(kind: type[T], fields: Mapping[str, Any], **changes: Any) -> T:
    """A dataclass from a line. Keys that a later release has added are passed over."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: fields[name] for name in names & fields.keys()} | changes)


def this_process() -> dict[str, Any]:
    """What tells the driver from any other process of its host."""
    pid = os.getpid()
    return {"pid": pid, "namespace": processes.pid_namespace(), "start": processes.start_time(pid)}


def prune(folder: str) -> None:
    """Remove the records that are too old, too many or too large, but none of a live driver."""
    records = []
    for path in _records(folder):
        with contextlib.suppress(OSError):
            files = [file.stat() for file in Path(path).iterdir()] or [os.stat(path)]
            written = max(file.st_mtime for file in files)
            records.append((time.time() - written, sum(file.st_size for file in files), path))
    total = 0
    for count, (age, size, path) in enumerate(sorted(records), 1):
        total += size
        surplus = count > _KEPT_RUNS or total > _KEPT_BYTES
        if age > (_SILENCE_SECONDS if surplus else _KEPT_SECONDS):
            shutil.rmtree(path, ignore_errors=True)


def _records(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder) if _NAME.fullmatch(name)]
    except OSError:
        return []


def _is_alive(run: Run, process: Mapping[str, Any]) -> bool:
    if (run.host, process["namespace"]) != (socket.gethostname(), processes.pid_namespace()):
        return abs(time.time() - run.updated) < _SILENCE_SECONDS
    pid = process["pid"]
    return processes.is_alive(pid) and processes.start_time(pid) == process["start"]
