"""Starting a job's Python in its image, from the node.

The whole job runs in one container. So an image is mounted or unpacked once a job, and runners
stay children of the job's main process, which times, measures and kills them as it does elsewhere.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator

import psutil

import drmaapool
from drmaapool.errors import ConfigError
from drmaapool.jobs import in_image
from drmaapool.jobs.container import (
    FIRST_PACKAGES,
    LAST_PACKAGES,
    RUNTIME_ADDRESS_SPACE,
    ContainerSpec,
    existing_image,
    find_runtime,
)
from drmaapool.jobs.spec import CONTAINER_VARIABLE, read_backend

# With all that they require, these are what a job and the user's pickles may import.
_NEEDED = ("distributed", "cloudpickle", "psutil", "tblib", "tqdm", "typing_extensions")
# These describe the node's Python, or would keep the job's variables out of the container.
_LEFT_OUTSIDE = re.compile(
    r"PYTHON(PATH|HOME|USERBASE|PLATLIBDIR)|VIRTUAL_ENV|CONDA_.*|LD_PRELOAD"
    r"|(APPTAINER|SINGULARITY)_(CLEANENV|CONTAINALL|COMPAT)"
)
# To pass one of these in would hide the image's own.
_SYSTEM_FOLDERS = {"/", "/etc", "/opt", "/var", "/usr", "/usr/local"} | {
    f"{top}/{name}"
    for top in ("", "/usr", "/usr/local")
    for name in ("bin", "sbin", "lib", "lib64")
}
# Otherwise the runtime reserves more address space for each CPU of the node.
_SMALL_RUNTIME = {"GOMAXPROCS": "2", "MALLOC_ARENA_MAX": "1"}


def main(spec_path: str, *arguments: str) -> None:
    """Become the container runtime, which runs the image's Python with ``arguments``."""
    began, spec = time.monotonic(), ContainerSpec.read(spec_path)
    try:
        runtime = find_runtime()
        is_literal = os.path.exists(spec.image)
        image = existing_image(spec.image if is_literal else os.path.expandvars(spec.image))
    except ConfigError as error:
        sys.exit(str(error))
    python = os.path.expandvars(spec.python or "python3")
    environ = {name: text for name, text in os.environ.items() if not _LEFT_OUTSIDE.fullmatch(name)}
    environ |= {"PYTHONNOUSERSITE": "1", CONTAINER_VARIABLE: str(began)}
    _say(f"starting {python} in {image}. The option `python` names another interpreter in it.")
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        added = {name: value for name, value in _SMALL_RUNTIME.items() if name not in environ}
        environ |= added | {in_image.OUTSIDE_ONLY: " ".join(added)}
        if limit < RUNTIME_ADDRESS_SPACE:
            _say(f"this job's address space may be too small for {runtime}. Give `memory`.")
    first = os.path.join(FIRST_PACKAGES, "drmaapool", "jobs", os.path.basename(in_image.__file__))
    command = [runtime, "--quiet", "exec", *_flags(spec, runtime, image), image]
    for number in (
        signal.SIGPIPE,
        signal.SIGXFSZ,
    ):  # Python ignores them, and exec would keep that.
        signal.signal(number, signal.SIG_DFL)
    os.execve(runtime, [*command, python, first, spec_path, *arguments], environ)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # The log's disk may be full.
        print(f"drmaapool: {text}", flush=True)


def _flags(spec: ContainerSpec, runtime: str, image: str) -> Iterator[str]:
    backend = read_backend(spec.folder)
    job = backend.job_info(os.environ)
    if spec.gpus or (job and job.gpus):
        yield "--rocm" if os.path.exists("/dev/kfd") else "--nv"
    if _must_unpack(runtime, image):
        yield "--unsquash"
    yield from ("--pwd", os.getcwd())
    # The private folder's parent, since the folder itself is made anew if it is removed.
    wanted = [os.getcwd(), os.path.dirname(spec.folder), tempfile.gettempdir(), job and job.scratch]
    wanted += map(os.environ.get, backend.path_variables)
    wanted += (os.path.expanduser(os.path.expandvars(path)) for path in spec.binds)
    paths = {os.path.abspath(path) for path in wanted if path and os.path.exists(path)}
    # A link's target comes first, so that the link leads somewhere.
    targets = set(map(os.path.realpath, paths))
    for path in [*sorted(targets - _SYSTEM_FOLDERS), *sorted(paths - targets - _SYSTEM_FOLDERS)]:
        yield from _bind(path, path)
    yield from _bind(os.path.dirname(drmaapool.__file__), f"{FIRST_PACKAGES}/drmaapool", "ro")
    if sys.platform == "linux":
        for loaded in psutil.Process().memory_maps():
            if os.path.basename(loaded.path) == os.path.basename(in_image.THREAD_LIBRARY):
                yield from _bind(loaded.path, in_image.THREAD_LIBRARY, "ro")
    same_as_driver = ("cloudpickle", "dask", "distributed") if spec.needs_dask else ("cloudpickle",)
    for name, distribution in _with_requirements(_NEEDED).items():
        folder = FIRST_PACKAGES if name in same_as_driver else LAST_PACKAGES
        for path in _top_level_paths(name, distribution):
            yield from _bind(path, f"{folder}/{os.path.basename(path)}", "ro")


def _bind(source: str, target: str, *options: str) -> tuple[str, str]:
    if not re.search(r'[:,"\\]', source + target):
        return "--bind", ":".join([source, target, *options])
    # Older runtimes lack this flag, whose value is a line of CSV.
    fields = ["type=bind", f"source={source}", f"destination={target}", *options]
    return "--mount", ",".join('"' + field.replace('"', '""') + '"' for field in fields)


def _must_unpack(runtime: str, image: str) -> bool:
    """True if the image is a file, and Apptainer has neither root nor FUSE to mount it."""
    if os.path.isdir(image) or os.access("/dev/fuse", os.R_OK | os.W_OK):
        return False
    built = subprocess.run([runtime, "buildcfg"], capture_output=True, check=False)
    return b"APPTAINER_SUID_INSTALL=0" in built.stdout


def _with_requirements(names: Iterable[str]) -> dict[str, importlib.metadata.Distribution]:
    """The installed ones of these distributions, and of all that they require without extras."""
    found, waiting = {}, list(names)
    while waiting:
        name = re.sub(r"[-.]", "_", re.split(r"[^\w.-]", waiting.pop())[0].lower())
        if name not in found:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.distribution(name)
                waiting += (line for line in found[name].requires or () if "extra" not in line)
    return found


def _top_level_paths(name: str, distribution: importlib.metadata.Distribution) -> set[str]:
    """Where a distribution's packages, modules and metadata are."""
    # Not `files`, which from Python 3.12 on looks for each of them on disk.
    lines = (distribution.read_text("RECORD") or "").splitlines()
    tops = {re.split("[/,]", line)[0] for line in lines}
    paths = {str(distribution.locate_file(top)) for top in tops if top.endswith(".dist-info")}
    modules = {name, *(distribution.read_text("top_level.txt") or "").split()}
    for module in modules | {top.removesuffix(".py") for top in tops}:
        spec = module.isidentifier() and importlib.util.find_spec(module)
        if spec and spec.origin and spec.has_location:
            origin = os.path.realpath(spec.origin)
            paths.add(os.path.dirname(origin) if spec.submodule_search_locations else origin)
    return paths
