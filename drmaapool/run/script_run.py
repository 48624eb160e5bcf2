"""The stored description of one ``drmaapool run``, from which each of its jobs is submitted."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import sys
import time
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import cloudpickle

from drmaapool.backends import Backend, JobRequest, portable_environment
from drmaapool.backends.variables import file_lines
from drmaapool.config.options import Options
from drmaapool.errors import ConfigError
from drmaapool.jobs import script, start
from drmaapool.jobs.folder import RECORDS, Folder, find_private, new_name
from drmaapool.jobs.spec import (
    BACKEND_FILE,
    PYTHON_VERSION,
    START_FILE,
    THREAD_VARIABLES,
    import_path,
    read_backend,
)
from drmaapool.jobs.template import current_umask
from drmaapool.limits import past_limit
from drmaapool.run import prelude
from drmaapool.sources import importer
from drmaapool.sources.snapshot import Collector
from drmaapool.sources.source import Source
from drmaapool.submit import Submitter
from drmaapool.submit.record import LOG_ROOT
from drmaapool.submit.values import Via
from drmaapool.system.files import write_atomically

_LARGEST_SCRIPT = 64 * 1024**2

FORMAT = 1

_RUN_FILE = "errand.json"
_PRELUDE_FILE = "prelude.py"
_SCRIPT_FILE = "job.sh"


@dataclass(frozen=True)
class RunState:
    """A run's jobs and outcome. It is stored beside the log, and outlasts the private folder.

    Attributes:
        jobs: The ids of its jobs so far.
        status: Its exit status, once no further job will come.
    """

    jobs: list[str]
    status: int | None = None
    format: int = FORMAT


@dataclass(frozen=True)
class ScriptRun:
    """All that a job needs to run the script, and to submit the next job.

    Attributes:
        python_version: The submitter's Python version, which ``start.py`` checks.
        path: The import path that ``start.py`` sets.
        host: Where the first job was submitted.
        folder: The private folder.
        resubmit: How many further jobs may follow the first.
        request: The fields of each job's `JobRequest`.
        environ: The environment in which jobs are submitted.
    """

    python_version: str
    path: list[str]
    host: str
    folder: str
    log: str
    command: list[str]
    resubmit: int
    request: dict[str, Any]
    via: Via | None
    environ: dict[str, str]
    format: int = FORMAT

    @classmethod
    def prepare(
        cls,
        arguments: Sequence[str],
        options: Options,
        backend: Backend,
        request: JobRequest,
        resubmit: int,
    ) -> ScriptRun:
        """Write the files for running Python with ``arguments``."""
        name = f"run-{new_name()}"
        logs = options.log_dir or os.path.abspath(LOG_ROOT)
        snapshot = _snapshot(arguments)
        folder = Folder(options.shared_dir, name)
        environ = portable_environment(os.environ, backend)
        if snapshot:
            copy = importer.store(folder.path, snapshot)
            with open(prelude.__file__, "rb") as file:
                arguments = [folder.write(_PRELUDE_FILE, file.read()), copy, *arguments]
        # With a site's `container`, its `python` is the workers', in the image.
        in_image = options.container and options.sources["python"] != "argument"
        python = None if in_image else options.python
        run = cls(
            python_version=PYTHON_VERSION,
            path=import_path(),
            host=socket.gethostname(),
            folder=folder.path,
            log=os.path.join(logs, f"{name}.log"),
            command=[python or sys.executable, "-u", *arguments],
            resubmit=resubmit,
            request=asdict(request),
            via=options.via,
            environ=environ,
        )
        try:
            os.makedirs(logs, exist_ok=True)
            open(run.log, "x").close()
        except OSError as error:
            run.remove_folder()
            raise ConfigError(
                f"Cannot write a log in {logs}: {error.strerror}. "
                "Set `log_dir` to a folder that you can write."
            ) from None
        threads = {name: environ[name] for name in THREAD_VARIABLES if name in environ}
        inherited = script.export_lines(environ, keep_existing=backend.passes_environment)
        folder.write(script.DRIVER_VARIABLES, inherited)
        folder.write(script.USER_VARIABLES, script.export_lines(threads | options.env))
        with open(start.__file__, "rb") as file:
            folder.write(START_FILE, file.read())
        folder.write(BACKEND_FILE, cloudpickle.dumps(backend))
        path = folder.write(_RUN_FILE, json.dumps(asdict(run)))
        text = script.job_script(
            backend,
            folder=folder.path,
            logs=logs,
            log_name=os.path.basename(run.log),
            workdir=os.getcwd(),
            umask=current_umask(),
            prologue=options.prologue,
            command=[sys.executable, folder.join(START_FILE), path, "drmaapool.run.supervisor"],
        )
        folder.write(_SCRIPT_FILE, text, executable=True)
        return run

    @classmethod
    def read(cls, path: str) -> ScriptRun:
        with open(path, encoding="utf-8") as file:
            fields = json.load(file)
        if fields["format"] != FORMAT:
            raise ConfigError("Another version of drmaapool submitted this job. Submit it again.")
        return cls(**fields)

    @property
    def name(self) -> str:
        return os.path.basename(self.folder)

    @property
    def arguments(self) -> list[str]:
        """The script, or ``-m`` and the module, and its arguments."""
        return [word for word in self.command[2:] if not word.startswith(self.folder + os.sep)]

    def backend(self) -> Backend:
        return read_backend(self.folder)

    def script(self, number: int) -> str:
        """The path of the script of the run's job ``number``, from 1."""
        return os.path.join(self.folder, f"job-{number}.sh")

    def submit(self, earlier: list[str]) -> str:
        """Submit the job that follows the ``earlier`` ones. It outlives this process."""
        path = self.script(len(earlier) + 1)
        shutil.copy(os.path.join(self.folder, _SCRIPT_FILE), path)
        request = JobRequest(**self.request)
        request = replace(request, script=path, native=tuple(request.native))
        if request.options.get("memory_resource") == "none":
            request = replace(request, memory=None)
        # The helper removes its folder when it ends, so it cannot be given the run's.
        scratch = Folder(self.folder, f"submit-{new_name()}")
        submitter = Submitter(
            self.backend(), via=self.via, environ=self.environ, folder=scratch.path
        )
        try:
            (job_id,) = submitter.submit(request)
            self.save_state(RunState([*earlier, job_id]))
            submitter.disown([job_id])
        finally:
            submitter.close()
        return job_id

    def has_ended(self, job_id: str) -> bool:
        """Whether the job's script has recorded an exit status, on the line after its host."""
        return len(file_lines(os.path.join(self.folder, RECORDS, job_id))) > 1

    def write_log(self, text: str) -> None:
        """Add a line to the log."""
        with open(self.log, "a", errors="backslashreplace") as file:
            file.write(f"drmaapool: {time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def state(self) -> RunState:
        try:
            with open(self._state_path, encoding="utf-8") as file:
                return RunState(**json.load(file))
        except FileNotFoundError:
            return RunState([])

    def save_state(self, state: RunState) -> None:
        write_atomically(self._state_path, json.dumps(asdict(state)), mode=0o666)

    def remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def _state_path(self) -> str:
        return f"{self.log.removesuffix('.log')}.json"


def _snapshot(arguments: Sequence[str]) -> bytes | None:
    """A script and its own modules as they are now; ``None`` if it is an archive or bytecode."""
    path = arguments[0]
    if path == "-m":
        return Collector().take_module(arguments[1]).encode()
    if path.endswith(".pyc") or zipfile.is_zipfile(path):
        return None
    if os.path.getsize(path) > _LARGEST_SCRIPT:
        raise past_limit(f"The script {path}", f"more than {_LARGEST_SCRIPT // 1024**2} MB")
    source = Source.read(path)
    if source is None:
        raise ConfigError(f"The script {path} cannot be read. Check its permissions.")
    return Collector().take_script(source).encode()


def find_script_runs(shared_dir: str) -> list[ScriptRun]:
    """This user's runs that still have their private folder, the oldest first."""
    runs = []
    for path in find_private(shared_dir, f"run-*/{_RUN_FILE}"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            runs.append(ScriptRun.read(path))
    return runs
