"""From what one worker needs to a job's request, script and files."""

from __future__ import annotations

import itertools
import math
import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import cloudpickle

import drmaapool
from drmaapool.backends.allocation import Allocation, step_host
from drmaapool.backends.base import Backend
from drmaapool.backends.values import JobRequest, Node, Share
from drmaapool.cluster import script, shares
from drmaapool.cluster.folder import Folder
from drmaapool.errors import ConfigError
from drmaapool.needs import Resources
from drmaapool.options import Options
from drmaapool.units import Size
from drmaapool.worker import start
from drmaapool.worker.functions import import_path
from drmaapool.worker.spec import BACKEND_FILE, PYTHON_VERSION, START_FILE, JobSpec

Role = Literal["pool", "cluster"]

OVERHEAD = 256 * 1024**2
"""The memory that a job asks for beyond its workers', for its main process."""

ASSUMED_MEMORY = 1024**3
"""What a worker is taken to need where an amount must be named and none was given."""


def shape_of(needs: Resources) -> Resources:
    """Those of a call's needs that decide which jobs can run it."""
    if needs.launcher and not needs.ranks:
        raise ConfigError(f"{needs!r} has a launcher and no `ranks` for it to launch.")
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
        launcher=needs.launcher and _launcher_shape(needs.launcher),
    )


def _launcher_shape(launcher: Resources) -> Resources:
    return replace(shape_of(launcher), cpus=launcher.cpus or 1)


def _with_launcher(request: JobRequest, shape: Resources, own: Resources) -> JobRequest:
    """Add a launcher's room. Batch systems grant all of a job's nodes or ranks the same."""
    ranks, cpus, gpus = shape.ranks or 1, shape.cpus or 1, shape.gpus or 0
    needs = (own.cpus, own.memory, own.gpus, own.disk)
    if not shape.nodes and all(
        (need or 0) <= (have or 0)
        for need, have in zip(needs, (cpus, shape.memory, gpus, shape.disk), strict=True)
    ):
        return replace(request, ranks=ranks + 1)
    nodes = shape.nodes or 1
    each = ranks // nodes
    memory = each * (shape.memory or ASSUMED_MEMORY) + (own.memory or ASSUMED_MEMORY) + OVERHEAD
    return replace(
        request,
        ranks=nodes,
        nodes=nodes,
        cpus=each * cpus + (own.cpus or 1),
        memory=memory if shape.memory or own.memory else None,
        gpus=each * gpus + (own.gpus or 0) or None,
    )


def installed_folders() -> tuple[str, ...]:
    """Where this interpreter keeps the standard library and installed packages."""
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["platstdlib"], *site.getsitepackages()]
    return tuple(os.path.join(folder, "") for folder in [*folders, site.getusersitepackages()])


def current_umask() -> int:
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
        self._umask = current_umask()
        self._path = self.import_path()
        self._odd_variables = script.odd_variables(environ)
        self._specs: dict[Resources, str] = {}
        self._numbers = itertools.count(1)
        self._nodes: list[Node] = []
        self._shares: dict[Resources, list[Share]] = {}
        self._driver_host = None
        if isinstance(backend, Allocation):
            self._driver_host = backend.job.host
            launcher = options.launcher and _launcher_shape(options.launcher)
            self._nodes = shares.set_aside(backend.nodes, self._driver_host, launcher)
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

    @property
    def room(self) -> int | None:
        """How many workers of the options' own shape an allocation holds; ``None`` outside one."""
        if not self._nodes:
            return None
        return sum(share.workers for share in self._divide(shape_of(self._options.needs)))

    def workers_per_job(self, shape: Resources) -> int:
        """How many workers a job has; in an allocation, the largest job."""
        if self._nodes:
            return max((share.workers for share in self._divide(shape)), default=1)
        return 1 if shape.ranks else self._options.workers_per_job

    def workers_in(self, shape: Resources, job_id: str) -> int:
        """How many workers this job has."""
        counts = {share.hosts[0]: share.workers for share in self._divide(shape)}
        return counts.get(step_host(job_id)) or self.workers_per_job(shape)

    def jobs_for(self, shape: Resources, workers: int) -> int:
        """How many jobs hold so many workers, or all that an allocation has room for."""
        if not (places := self._divide(shape)):
            return math.ceil(workers / self.workers_per_job(shape))
        before = itertools.accumulate((share.workers for share in places[:-1]), initial=0)
        return sum(count < workers for count in before)

    def most_jobs(self, ceiling: int) -> int:
        """How many jobs, of all shapes together, a pool with this ceiling may have."""
        return len(self._nodes) or math.ceil(ceiling / self._options.workers_per_job)

    def _divide(self, shape: Resources) -> list[Share]:
        if self._nodes and shape not in self._shares:
            options = self._options
            given = options.sources.get("workers_per_job", "default") != "default"
            self._shares[shape] = shares.divide(
                self._nodes,
                shape,
                most=options.processes,
                most_per_node=options.workers_per_job if given else None,
            )
        return self._shares.get(shape, [])

    def _by_host(self, shape: Resources) -> dict[str, dict[str, Any]]:
        own = self._options.launcher or Resources()
        return {
            share.hosts[0]: {
                "workers": share.workers,
                "layout": dict(zip(share.hosts, share.ranks or [shape.ranks or 0], strict=True)),
                "driver_gpus": (own.gpus or 0) * (share.hosts[0] == self._driver_host),
            }
            for share in self._divide(shape)
        }

    def spec(self, shape: Resources) -> JobSpec:
        own = shape.launcher or Resources()
        return JobSpec(
            folder=self._folder.path,
            version=drmaapool.__version__,
            python_version=PYTHON_VERSION,
            path=self._path,
            role=self._role,
            workers=self.workers_per_job(shape),
            # Given no count, a worker takes its part of the node, and so some of the driver's.
            cpus=shape.cpus or (1 if self._nodes else None),
            memory=shape.memory,
            gpus=shape.gpus,
            ranks=shape.ranks,
            nodes=shape.nodes,
            odd_variables=self._odd_variables,
            worker_options=self._worker_options,
            launcher_cpus=own.cpus or 0,
            launcher_gpus=own.gpus or 0,
            by_host=self._by_host(shape),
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
        if self._nodes:
            if not (places := tuple(self._divide(shape))):
                raise shares.no_room(self._nodes, shape)
            return JobRequest(
                options.name, path, count, disk=shape.disk, exclude_hosts=exclude, shares=places
            )
        # Only one node runs the main process, but every node is granted the same.
        overhead = (
            OVERHEAD * shape.nodes // shape.ranks if shape.ranks and shape.nodes else OVERHEAD
        )
        can_ask_disk = shape.disk and self._backend.can_request_disk(options.backend_options)
        request = JobRequest(
            name=options.name,
            script=path,
            count=count,
            cpus=(shape.cpus or 1) * workers if shape.cpus or workers > 1 else None,
            memory=shape.memory and shape.memory * workers + overhead,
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
        return _with_launcher(request, shape, shape.launcher) if shape.launcher else request
