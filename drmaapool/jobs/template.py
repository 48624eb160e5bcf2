"""From what one worker needs to a job's request, script and files."""

from __future__ import annotations

import hmac
import itertools
import math
import os
import site
import sys
import sysconfig
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import cloudpickle

import drmaapool
from drmaapool.backends.allocation import Allocation, step_host
from drmaapool.backends.base import Backend
from drmaapool.backends.values import JobRequest, Node, Share
from drmaapool.config.options import Options
from drmaapool.errors import ConfigError
from drmaapool.jobs import container, script, shares, start
from drmaapool.jobs.folder import Folder
from drmaapool.jobs.job import Entry
from drmaapool.jobs.script import SetUp
from drmaapool.jobs.spec import BACKEND_FILE, PYTHON_VERSION, START_FILE, JobSpec, import_path
from drmaapool.jobs.spec import OVERHEAD as OVERHEAD
from drmaapool.needs import SET_UP, Resources
from drmaapool.sources.importer import OUTER_PATH_VARIABLE
from drmaapool.units import Size

Role = Literal["pool", "cluster"]

ASSUMED_MEMORY = 1024**3
"""What a worker is taken to need where an amount must be named and none was given."""

# What a whole node is taken to have until a job has seen one. Too much only delays some jobs.
_NODE_CPUS, _NODE_GPUS = 128, 8
_WORKERS_KEYS = ("tls_ca_file", "tls_worker_cert", "tls_worker_key")
_DIGEST_KEY = os.urandom(16)

_reading_umask = threading.Lock()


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
        **{name: getattr(needs, name) for name in SET_UP},
    )


def dask_resource(shape: Resources) -> str:
    """The name under which dask knows the workers of this shape. It holds only in this process."""
    set_up = (
        shape.native,
        shape.prologue,
        shape.env and sorted(shape.env.items()),
        shape.container,
    )
    if not any(set_up):
        return repr(shape).replace("Resources", "worker")
    # The dashboard shows this name, and a set-up may hold secrets. The key keeps out guesses.
    digest = hmac.digest(_DIGEST_KEY, ascii(set_up).encode(), "sha256").hex()[:16]
    plain = replace(shape, native=None, prologue=None, env=None, container=None)
    return f"{dask_resource(plain)} with set-up {digest}"


def _launcher_shape(launcher: Resources) -> Resources:
    return replace(shape_of(launcher), cpus=launcher.cpus or 1)


def _fitting(shape: Resources, each: Resources, count: int) -> int:
    """How many workers of ``shape`` fit in the room of ``count`` of ``each``; from 1 to that."""
    amounts = (
        (shape.cpus or 1, each.cpus or 1),
        (shape.memory, each.memory or ASSUMED_MEMORY),
        (shape.gpus, each.gpus or 0),
        (shape.disk, each.disk or 0),
    )
    return max(1, min(count, *(have * count // need for need, have in amounts if need)))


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
    with _reading_umask:  # Or one thread could read the other's value, and leave that set.
        mask = os.umask(0o077)
        os.umask(mask)
    return mask


class JobTemplate:
    """Writes what jobs need into the private folder, as the driver stood when it was made.

    Attributes:
        unrounded: Gives the least that will do for a shape that was refused, if that is less.
    """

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
        # With `container`, `python` names the interpreter in the image, unless it is this one.
        python = options.python
        in_image = python and options.container and not container.is_this_interpreter(python)
        self._image_python = python if in_image else None
        self._python = python if python and not options.container else sys.executable
        self._path = self.import_path()
        self._own_folders = container.OwnFolders.among(self._path, environ)
        self._odd_variables = script.odd_variables(environ)
        self._scripts: dict[Resources, str] = {}
        self._files = itertools.count(1)
        self._numbers = itertools.count(1)
        self._nodes: list[Node] = []
        self._shares: dict[Resources, list[Share]] = {}
        self._driver_host = None
        self._shape = shape_of(options.needs)
        self._node_sizes: dict[Resources, int] = {}
        self._reduced: dict[Resources, Resources] = {}
        self._shapes = {self._shape}
        self.unrounded: Callable[[Resources], Resources | None] = lambda shape: None
        if isinstance(backend, Allocation):
            self._driver_host = backend.job.host
            launcher = options.launcher and _launcher_shape(options.launcher)
            self._nodes = shares.set_aside(backend.nodes, self._driver_host, launcher)
        # If the batch system passes the environment on, keep the values that the node has set.
        inherited = script.export_lines(environ, keep_existing=backend.passes_environment)
        folder.write(script.DRIVER_VARIABLES, inherited)
        folder.write(script.USER_VARIABLES, script.export_lines(options.env))
        folder.write(START_FILE, Path(start.__file__).read_bytes())
        folder.write(BACKEND_FILE, cloudpickle.dumps(backend))

    def import_path(self) -> list[str]:
        """The driver's import path; for another interpreter, only the user's own folders."""
        if self._python == sys.executable:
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
        if self.fills_node(shape):
            guess = _NODE_GPUS // shape.gpus if shape.gpus else _NODE_CPUS // (shape.cpus or 1)
            return self._node_sizes.get(shape, max(1, guess))
        if shape.ranks or shape.queue != self._shape.queue:
            return 1
        # Only a job of the options' own shape is known to fit on a node.
        return _fitting(shape, self._shape, self._options.fewest_per_job)

    def learn_sizes(self, jobs: Iterable[Entry]) -> None:
        """Take the next whole node to be like the average of those that these jobs run on."""
        sizes = defaultdict(list)
        for job in jobs if self._options.workers_per_job == "node" else ():
            if job.phase == "connected":
                sizes[job.shape].append(job.workers)
        self._node_sizes |= {shape: sum(each) // len(each) for shape, each in sizes.items()}

    def reduce(self, shape: Resources) -> bool:
        """After a refusal, ask for less for this shape if its calls allow. Return whether so."""
        if smaller := self.unrounded(shape):
            self._reduced[shape] = smaller
        return smaller is not None

    def fills_node(self, shape: Resources) -> bool:
        """Whether a job of this shape has as many workers as its node turns out to hold."""
        return self._options.workers_per_job == "node" and not (shape.ranks or self._nodes)

    def workers_in(self, shape: Resources, job_id: str) -> int:
        """How many workers this job has."""
        counts = {share.hosts[0]: share.workers for share in self._divide(shape)}
        return counts.get(step_host(job_id)) or self.workers_per_job(shape)

    def jobs_for(self, shape: Resources, workers: int) -> int:
        """How many jobs hold so many workers, or all that an allocation has room for."""
        self._shapes.add(shape)
        if not (places := self._divide(shape)):
            return math.ceil(workers / self.workers_per_job(shape))
        before = itertools.accumulate((share.workers for share in places[:-1]), initial=0)
        return sum(count < workers for count in before)

    def most_jobs(self, ceiling: int) -> int:
        """How many jobs, of all shapes together, a pool with this ceiling may have."""
        # A copy, since the job manager's thread adds to the set.
        return len(self._nodes) or max(self.jobs_for(s, ceiling) for s in self._shapes.copy())

    def _divide(self, shape: Resources) -> list[Share]:
        if self._nodes and shape not in self._shares:
            options = self._options
            given = options.sources.get("workers_per_job", "default") != "default"
            given = given and options.workers_per_job != "node"
            self._shares[shape] = shares.divide(
                self._nodes,
                shape,
                most=options.processes,
                most_per_node=options.fewest_per_job if given else None,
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
        own, ports = shape.launcher or Resources(), self._options.port
        spec = JobSpec(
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
            resource=dask_resource(shape),
            launcher_cpus=own.cpus or 0,
            launcher_gpus=own.gpus or 0,
            by_host=self._by_host(shape),
            whole_node=self.fills_node(shape),
            interface=self._options.interface,
            ports=[ports.start, ports.stop, ports.step] if ports else None,
        )
        if not self._image(shape):
            return spec
        return replace(
            spec,
            path_first=[container.FIRST_PACKAGES],
            path=self._own_folders.before,
            path_last=[*self._own_folders.after, container.LAST_PACKAGES],
        )

    def script(self, shape: Resources) -> str:
        if shape not in self._scripts:
            spec = self._folder.write(f"spec-{next(self._files)}.json", self.spec(shape).text())
            arguments = [self._folder.join(START_FILE), spec, "drmaapool.worker.agent"]
            self._scripts[shape] = script.job_script(
                self._backend,
                folder=self._folder.path,
                logs=self._logs,
                workdir=self._workdir,
                umask=self._umask,
                prologue=self._options.prologue,
                command=self.python_command(shape, arguments),
                stage=self._stage(shape),
            )
        return self._scripts[shape]

    def _stage(self, shape: Resources) -> SetUp | None:
        if not (shape.prologue or shape.env):
            return None
        name = f"env-{next(self._files)}.sh"
        self._folder.write(name, script.export_lines(shape.env or {}))
        return SetUp(shape.prologue or (), name)

    def python_command(self, shape: Resources, arguments: Sequence[str]) -> list[str]:
        """The command that runs the workers' Python in a job, in their image if they have one."""
        if not (image := self._image(shape)):
            return [self._python, *arguments]
        options, own = self._options, self._own_folders
        env = {**options.env, **(shape.env or {})}
        may_find_it_later = options.prologue or shape.prologue or "PATH" in env
        if self._backend.on_this_machine and not may_find_it_later:
            container.find_runtime()
        keys = [getattr(options.security, name, None) for name in _WORKERS_KEYS]
        files = [os.path.join(self._workdir, key) for key in keys if key and "\n" not in key]
        scratch = self._worker_options.get("local_directory") or ""
        spec = container.ContainerSpec(
            python_version=PYTHON_VERSION,
            path=self._path,
            folder=self._folder.path,
            image=container.locate_image(image, self._workdir),
            python=self._image_python if image == options.container else None,
            variables={OUTER_PATH_VARIABLE: os.pathsep.join(own.after), **env},
            binds=[self._workdir, *own.before, *own.after, *files, os.fspath(scratch)],
            gpus=bool(shape.gpus or (shape.launcher and shape.launcher.gpus)),
            needs_dask=self._role == "cluster",
        )
        path = self._folder.write(f"container-{next(self._files)}.json", spec.text())
        start_file = self._folder.join(START_FILE)
        return [self._python, start_file, path, "drmaapool.worker.container", *arguments]

    def _image(self, shape: Resources) -> str | None:
        return shape.container or self._options.container

    def request(self, shape: Resources, count: int, exclude: tuple[str, ...] = ()) -> JobRequest:
        """Write a new submission's script, and describe the submission."""
        options = self._options
        workers = 1 if self.fills_node(shape) else self.workers_per_job(shape)
        text = self.script(shape)
        path = self._folder.write(f"job-{next(self._numbers)}.sh", text, executable=True)
        if self._nodes:
            if not (places := tuple(self._divide(shape))):
                raise shares.no_room(self._nodes, shape)
            return JobRequest(
                options.name, path, count, disk=shape.disk, exclude_hosts=exclude, shares=places
            )
        shape = self._reduced.get(shape, shape)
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
            native=options.native + (shape.native or ()),
            options=options.backend_options,
            whole_node=options.workers_per_job == "node",
            address_space=container.RUNTIME_ADDRESS_SPACE if self._image(shape) else 0,
        )
        if shape.launcher:
            request = _with_launcher(request, shape, shape.launcher)
        if options.backend_options.get("memory_resource") == "none":
            return replace(request, memory=None)
        # One worker's memory would be the limit of the whole job.
        return replace(request, memory=0) if shape.memory and self.fills_node(shape) else request
