import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from tests import routes
from tests.ssh_sites import reachable_sites


class OverSsh:
    """A route that is taken at one of the rig's login nodes, as another user."""

    remote = True

    def __init__(self, there):
        self.there, self.site = there, None
        self.name = f"ssh-{there.backend}"

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.there, name)

    @property
    def options(self):
        return {"ssh": self.site.alias, **self.there.options}

    def cancel(self, job_id):
        self.site.cancel([job_id])


WITHOUT_COMMANDS = routes.GridEngineWithoutCommands("sge", "drmaa")
ON_THIS_MACHINE = [*routes.ROUTES, WITHOUT_COMMANDS]
BATCH_ROUTES = [*routes.BATCH_ROUTES, WITHOUT_COMMANDS, OverSsh(routes.SLURM), OverSsh(routes.SGE)]
ROUTES = [routes.LOCAL, *BATCH_ROUTES]


@pytest.fixture(scope="module", params=ROUTES, ids=lambda route: route.name)
def route(request, tmp_path_factory):
    """Every route in turn, Grid Engine's library with the commands unusable, and two over ssh."""
    with entered(request.param, tmp_path_factory.mktemp("bin")) as route:
        yield route


@pytest.fixture
def exchange():
    """A folder in which a test sees what calls have done, whichever user they run as."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@contextlib.contextmanager
def entered(route, folder):
    route.require()
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if route.remote:
            [route.site] = stack.enter_context(reachable_sites(route.there))
        if route is WITHOUT_COMMANDS:
            for name in ("qsub", "qstat", "qdel"):
                (folder / name).write_text("#!/bin/sh\necho unusable >&2\nexit 1\n")
                (folder / name).chmod(0o700)
            patch.setenv("PATH", str(folder), prepend=os.pathsep)
        yield route
