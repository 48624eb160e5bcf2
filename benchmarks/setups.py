"""What two of the tools need around them: the first release its code, and Ray no network."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from benchmarks.bench import Bench, Failed
from benchmarks.rig import CHECKOUT

FIRST_COMMIT = "a10a1a7"

# Only the namespace's root may bring `lo` up. `exec` lets a timeout reach the program itself.
_UNSHARE = ("unshare", "--user", "--map-root-user", "--net")
_LOOPBACK_UP = ("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"', "sh")


def with_first_release(bench: Bench, unpacked: Path | None) -> Bench:
    """A bench whose programs import the first release's drmaapool, and today's benchmarks."""
    folder = bench.folder / "first-release"
    if unpacked:
        shutil.copytree(unpacked / "drmaapool", folder / "drmaapool")
    else:
        archive = bench.folder / "first-release.tar"
        command = ["git", "archive", f"--output={archive}", FIRST_COMMIT, "drmaapool"]
        try:
            subprocess.run(command, cwd=CHECKOUT, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Failed(
                f"git cannot give the first release:\n{getattr(error, 'stderr', error)}\n"
                f"Unpack commit {FIRST_COMMIT} and name its folder with --first-release, "
                "or leave first-release out of --peers."
            ) from None
        shutil.unpack_archive(archive, folder)
    return bench.variant(first_on_path=folder)


def without_network(bench: Bench) -> Bench:
    """A bench whose programs each run in a new network namespace, which has only loopback."""
    isolated = bench.variant(launcher=(*_UNSHARE, *_LOOPBACK_UP))
    try:
        isolated.python("-c", "", timeout=60)
    except (OSError, Failed) as error:
        raise Failed(
            f"Ray runs only in a network namespace, and none can be made: {error}\n"
            "Install `unshare` and `ip` and allow user namespaces, or leave ray out of --peers."
        ) from None
    return isolated
