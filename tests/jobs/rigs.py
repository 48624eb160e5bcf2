"""A batch system of the test's own, which it may limit and stop."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.drivers import lacking

_PROGRAM = Path(__file__).parents[2] / "rig" / "cluster"


class Rig:
    def __init__(self, backend, folder):
        self._backend, self._folder = backend, folder

    def __call__(self, verb, **variables):
        environ = {**os.environ, "RIG_DIR": self._folder, "RIG_PORT": "", **variables}
        words = [_PROGRAM, verb, self._backend]
        return subprocess.run(words, env=environ, capture_output=True, text=True, check=True).stdout


@contextlib.contextmanager
def private_rig(backend, settings=""):
    """Start a rig, and point this process's environment at it."""
    with (
        tempfile.TemporaryDirectory(prefix="rig-") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        rig = Rig(backend, os.path.realpath(folder))
        try:
            rig("up", **{f"RIG_{backend.upper()}_SETTINGS": settings})
        except subprocess.CalledProcessError as error:
            lacking(f"cannot start a private {backend}: {error.stderr}")
        try:
            for line in rig("env").splitlines():
                patch.setenv(*line.removeprefix("export ").split("=", 1))
            yield rig
        finally:
            rig("down")
