"""One script to run, in as many jobs as it takes."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shutil
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import cloudpickle

from drmaapool.backends import Backend, JobRequest, portable_environment
from drmaapool.cluster import script
from drmaapool.cluster.blueprint import current_umask
from drmaapool.cluster.folder import Folder, new_name
from drmaapool.driver import prelude
from drmaapool.errors import ConfigError
from drmaapool.options import Options
from drmaapool.submit import Submitter
from drmaapool.submit.record import LOG_ROOT
from drmaapool.submit.values import Via
from drmaapool.worker import start
from drmaapool.worker.environment import THREAD_VARIABLES
from drmaapool.worker.functions import import_path
from drmaapool.worker.spec import BACKEND_FILE, PYTHON_VERSION, START_FILE, read_backend

FORMAT = 1

_ERRAND_FILE = "errand.json"
_PRELUDE_FILE = "prelude.py"
_SCRIPT_FILE = "job.sh"


@dataclass(frozen=True)
class Progress:
    """How far an errand has come. It is kept beside the log, and outlasts the private folder.

    Attributes:
        jobs: The ids of its jobs so far.
        status: Its exit status, once no further job will come.
    """

    jobs: list[str]
    status: int | None = None
    format: int = FORMAT


@dataclass(frozen=True)
class Errand:
    """All that a job needs to run the script, and to submit the next job.

    Attributes:
        python_version: With ``path``, what ``start.py`` reads.
        host: Where the first job was submitted.
        folder: The private folder.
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
    ) -> Errand:
        """Write the files for running Python with ``arguments``."""
        name = f"run-{new_name()}"
        logs = options.log_dir or os.path.abspath(LOG_ROOT)
        folder = Folder(options.shared_dir, name)
        environ = portable_environment(os.environ, backend)
        if resubmit and arguments[0].endswith(".py"):
            with open(prelude.__file__, "rb") as file:
                arguments = [folder.write(_PRELUDE_FILE, file.read()), *arguments]
        errand = cls(
            python_version=PYTHON_VERSION,
            path=import_path(),
            host=socket.gethostname(),
            folder=folder.path,
            log=os.path.join(logs, f"{name}.log"),
            command=[options.python or sys.executable, "-u", *arguments],
            resubmit=resubmit,
            request=asdict(request),
            via=options.via,
            environ=environ,
        )
        try:
            os.makedirs(logs, exist_ok=True)
            open(errand.log, "x").close()
        except OSError as error:
            errand.tidy()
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
        path = folder.write(_ERRAND_FILE, json.dumps(asdict(errand)))
        text = script.job_script(
            backend,
            folder=folder.path,
            logs=logs,
            log_name=os.path.basename(errand.log),
            workdir=os.getcwd(),
            umask=current_umask(),
            prologue=options.prologue,
            command=[sys.executable, folder.join(START_FILE), path, "drmaapool.driver.keeper"],
        )
        folder.write(_SCRIPT_FILE, text, executable=True)
        return errand

    @classmethod
    def read(cls, path: str) -> Errand:
        with open(path, encoding="utf-8") as file:
            fields = json.load(file)
        if fields["format"] != FORMAT:
            raise ConfigError("Another version of drmaapool submitted this job. Submit it again.")
        return cls(**fields)

    def backend(self) -> Backend:
        return read_backend(self.folder)

    def script(self, number: int) -> str:
        """The path of the script of the errand's job ``number``, from 1."""
        return os.path.join(self.folder, f"job-{number}.sh")

    def submit(self, earlier: list[str]) -> str:
        """Submit the job that follows the ``earlier`` ones. It outlives this process."""
        path = self.script(len(earlier) + 1)
        shutil.copy(os.path.join(self.folder, _SCRIPT_FILE), path)
        request = JobRequest(**self.request)
        request = replace(request, script=path, native=tuple(request.native))
        # The helper removes its folder when it ends, so it cannot be given the errand's.
        scratch = Folder(self.folder, f"submit-{new_name()}")
        submitter = Submitter(
            self.backend(), via=self.via, environ=self.environ, folder=scratch.path
        )
        try:
            (job_id,) = submitter.submit(request)
            self.record(Progress([*earlier, job_id]))
            submitter.disown([job_id])
        finally:
            submitter.close()
        return job_id

    def note(self, text: str) -> None:
        """Add a line to the log."""
        with open(self.log, "a", errors="backslashreplace") as file:
            file.write(f"drmaapool: {time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def progress(self) -> Progress:
        try:
            with open(self._progress_path, encoding="utf-8") as file:
                return Progress(**json.load(file))
        except FileNotFoundError:
            return Progress([])

    def record(self, progress: Progress) -> None:
        draft = f"{self._progress_path}.{os.getpid()}"
        with open(draft, "w", encoding="utf-8") as file:
            json.dump(asdict(progress), file)
        os.replace(draft, self._progress_path)

    def tidy(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def _progress_path(self) -> str:
        return f"{self.log.removesuffix('.log')}.json"


def find_errands(shared_dir: str) -> list[Errand]:
    """This user's errands that still have their private folder, the oldest first."""
    errands = []
    for path in sorted(glob.glob(os.path.join(glob.escape(shared_dir), "run-*", _ERRAND_FILE))):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if os.stat(path).st_uid == os.getuid():
                errands.append(Errand.read(path))
    return errands
