"""Reading a job's variables and files. Whatever is missing or malformed is ``None``."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from drmaapool.backends.values import JobInfo

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_PROCID")
"""Where an MPI launcher, or a batch system's in its place, tells a process its rank."""

# The first that is set names a process's GPUs.
_GPU_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
)

# Each launcher's variables for the rank and the number of ranks.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),  # torchrun, which may itself be started by any of the others
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
)
_LAUNCHER_VARIABLE = re.compile(
    r"(OMPI_COMM_WORLD|MV2_COMM_WORLD|PMI|JSM_NAMESPACE|TORCHELASTIC|OMPI_MCA_(ess|orte))_.*"
    r"|PMIX_(?!MCA_|INSTALL_|ROOT$|HOME$|DIR$).*|OMPI_(UNIVERSE_SIZE|APP_CTX_NUM_PROCS)"
    r"|MPI_LOCAL(NRANKS|RANKID)|(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)


def is_launcher_variable(name: str) -> bool:
    return _LAUNCHER_VARIABLE.fullmatch(name) is not None


def natural(text: str | None) -> int | None:
    """A whole number from 0 up."""
    return int(text) if text and re.fullmatch(r"\s*[0-9]{1,18}\s*", text) else None


def positive(text: str | None) -> int | None:
    return natural(text) or None


def file_lines(path: str | None) -> list[str]:
    """The lines of a host file that are not blank; none if it cannot be read."""
    if not path or not os.path.isfile(path):
        return []
    try:
        with open(path, encoding="utf-8") as file:
            return [line.strip() for line in file if line.strip()]
    except (OSError, ValueError):
        return []


def tally(slots: Iterable[tuple[str, int | None]]) -> dict[str, int]:
    """Add up each host's slots, in order of appearance. Empty if any count is missing."""
    total: dict[str, int] = {}
    for host, count in slots:
        if count is None:
            return {}
        total[host] = total.get(host, 0) + count
    return total


def this_host(hosts: Iterable[str], environ: Mapping[str, str]) -> str | None:
    """Which of a job's hosts this is. Host files and nodes differ on the domain."""
    hosts = list(hosts)
    # HOSTNAME comes second: launchers copy it from the main node.
    for name in (os.uname().nodename, environ.get("HOSTNAME", "")):
        for host in hosts:
            if host.partition(".")[0] == name.partition(".")[0]:
                return host
    return hosts[0] if len(hosts) == 1 else None


def visible_gpus(environ: Mapping[str, str]) -> tuple[str, ...] | None:
    """The devices that NVIDIA's, AMD's or Intel's variable lists, up to the first invalid one."""
    text = next((environ[name] for name in _GPU_VARIABLES if name in environ), None)
    if text is None:
        return None
    devices = []
    for device in text.split(","):
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?|(GPU|MIG)-\S+", device.strip()):
            break
        devices.append(device.strip())
    return tuple(devices)


def gpu_variables(devices: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that confine a process to some of the `visible_gpus` of ``environ``."""
    cuda, hip, rocr, level_zero = _GPU_VARIABLES
    # AMD's runtime reads CUDA's variable too, so these two serve all three makes.
    names = [name for name in _GPU_VARIABLES if name in environ] or [cuda, level_zero]
    if rocr in names and (cuda in names or hip in names):
        names.remove(rocr)  # The others count within its list, which must then stay whole.
    if "GPU_DEVICE_ORDINAL" in environ and rocr not in names:
        names.append("GPU_DEVICE_ORDINAL")  # AMD's OpenCL reads this one in place of HIP's.
    return dict.fromkeys(names, ",".join(devices))


def file_likelihood(path: str | None) -> int:
    """A `job_likelihood` from a file that exists only on a job's nodes while it runs."""
    if not path:
        return 0
    return 1 if os.path.exists(path) else -1


def complete_job_info(
    info: JobInfo, environ: Mapping[str, str], own: tuple[int | None, int | None] = (None, None)
) -> JobInfo:
    """Add what is read alike on every system: the visible GPUs, the rank and the main address.

    A launcher's rank and size come before the batch system's ``own``.
    """
    gpu_ids = visible_gpus(environ)
    gpu_ids = info.gpu_ids if gpu_ids is None else gpu_ids
    if gpu_ids is not None:
        info = replace(info, gpu_ids=gpu_ids, gpus=len(gpu_ids) if info.gpus is None else info.gpus)
    launchers = [(natural(environ.get(r)), positive(environ.get(s))) for r, s in _LAUNCHERS]
    for rank, size in (*launchers, own):
        if rank is not None and size is not None and rank < size:
            info = replace(info, rank=rank, world_size=size, launched_externally=size > 1)
            break
    port = positive(environ.get("MASTER_PORT"))
    if port is None or port > 65535:
        # Below Linux's ephemeral ports, and different for neighbouring jobs and array elements.
        number = re.search(r"[0-9]{1,18}", info.job_id)
        port = 20000 + (int(number[0] if number else 0) + 101 * (info.array_index or 0)) % 12000
    main = info.main_address or (info.hosts[0] if info.hosts else None)
    return replace(info, main_address=environ.get("MASTER_ADDR") or main, main_port=port)
