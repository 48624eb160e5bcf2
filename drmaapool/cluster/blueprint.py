"""From what one worker needs to a job's request, script and files."""

from __future__ import annotations

import itertools
import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import cloudpickle

import drmaapool
from drmaapool.backends.base import Backend
from drmaapool.backends.values import JobRequest
from drmaapool.cluster import script
from drmaapool.cluster.folder import Folder
from drmaapool.needs import Resources
from drmaapool.options import Options
from drmaapool.units import Size
from drmaapool.worker import start
from drmaapool.worker.functions import import_path
from drmaapool.worker.spec import BACKEND_FILE, START_FILE, JobSpec

Role = Literal["pool", "cluster"]

OVERHEAD = 256 * 1024**2
"""The memory that a job asks for beyond its workers', for its main process."""

ASSUMED_MEMORY = 1024**3
"""What a worker is taken to need where an amount must be named and none was given."""


def shape_of(needs: Resources) -> Resources:
    """Those of a call's needs that decide which jobs can run it."""
    memory: int | None = needs.memory
    if needs.shared_memory:
        memory = (memory or ASSUMED_MEMORY) + needs.shared_memory
    return Resources(
        cpus=needs.cpus,
        memory=Size(memory) if memory else None,
        gpus=needs.gpus or None,
        disk=needs.disk,
        queue=needs.queue,
        ranks=needs.ranks,
        nodes=needs.nodes,
        launcher=needs.launcher,
    )


def installed_folders() -> tuple[str, ...]:
    """Where this interpreter keeps the standard library and installed packages."""
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["platstdlib"], *site.getsitepackages()]
    return tuple(os.path.join(folder, "") for folder in [*folders, site.getusersitepackages()])


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


class Blueprint:
    """Writes what jobs need into the private folder, as the driver stood when it was made."""

    def __init__(
        self,
        options: Options,
        backend: Backend,
        role: Role,
        folder: Folder,
        logs: str,
        environ: Mapping[str, str],
        worker_options: Mapping[str, Any],
    ) -> None:
        self._options = options
        self._backend = backend
        self._role = role
        self._folder = folder
        self._logs = logs
        self._worker_options = dict(worker_options)
        self._workdir = os.getcwd()
        self._umask = _umask()
        self._path = self.import_path()
        self._odd_variables = script.odd_variables(environ)
        self._specs: dict[Resources, str] = {}
        self._numbers = itertools.count(1)
        # Where the driver's environment reaches the job, the node has already had its say in it.
        inherited = script.export_lines(environ, keep_existing=backend.passes_environment)
        folder.write(script.DRIVER_VARIABLES, inherited)
        folder.write(script.USER_VARIABLES, script.export_lines(options.env))
        folder.write(START_FILE, Path(start.__file__).read_bytes())
        folder.write(BACKEND_FILE, cloudpickle.dumps(backend))

    def import_path(self) -> list[str]:
        """The driver's import path; for another interpreter, only the user's own folders."""
        if self._options.python in (None, sys.executable):
            return import_path()
        installed = installed_folders()
        return [path for path in import_path() if not os.path.join(path, "").startswith(installed)]

    def workers_per_job(self, shape: Resources) -> int:
        return 1 if shape.ranks else self._options.workers_per_job

    def spec(self, shape: Resources) -> JobSpec:
        return JobSpec(
            folder=self._folder.path,
            version=drmaapool.__version__,
            python_version=".".join(map(str, sys.version_info[:2])),
            path=self._path,
            role=self._role,
            workers=self.workers_per_job(shape),
            cpus=shape.cpus,
            memory=shape.memory,
            gpus=shape.gpus,
            ranks=shape.ranks,
            nodes=shape.nodes,
            odd_variables=self._odd_variables,
            worker_options=self._worker_options,
        )

    def script(self, shape: Resources) -> str:
        if shape not in self._specs:
            name = f"spec-{len(self._specs) + 1}.json"
            self._specs[shape] = self._folder.write(name, self.spec(shape).text())
        python = self._options.python or sys.executable
        command = [python, self._folder.join(START_FILE), self._specs[shape]]
        return script.job_script(
            self._backend,
            folder=self._folder.path,
            logs=self._logs,
            workdir=self._workdir,
            umask=self._umask,
            prologue=self._options.prologue,
            command=[*command, "drmaapool.worker.agent"],
        )

    def request(self, shape: Resources, count: int, exclude: tuple[str, ...] = ()) -> JobRequest:
        """Write a new submission's script, and describe the submission."""
        options, workers = self._options, self.workers_per_job(shape)
        path = self._folder.write(
            f"job-{next(self._numbers)}.sh", self.script(shape), executable=True
        )
        can_ask_disk = shape.disk and self._backend.can_request_disk(options.backend_options)
        return JobRequest(
            name=options.name,
            script=path,
            count=count,
            cpus=(shape.cpus or 1) * workers if shape.cpus or workers > 1 else None,
            memory=shape.memory and shape.memory * workers + OVERHEAD,
            gpus=shape.gpus and shape.gpus * workers,
            disk=shape.disk * workers if shape.disk and can_ask_disk else None,
            walltime=options.walltime,
            queue=shape.queue,
            account=options.account,
            ranks=shape.ranks,
            nodes=shape.nodes,
            exclude_hosts=exclude,
            native=options.native,
            options=options.backend_options,
        )
