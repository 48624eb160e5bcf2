import os

import pytest

from tests import routes

WITHOUT_COMMANDS = routes.GridEngineWithoutCommands("sge", "drmaa")
BATCH_ROUTES = [*routes.BATCH_ROUTES, WITHOUT_COMMANDS]


@pytest.fixture(scope="module", params=[routes.LOCAL, *BATCH_ROUTES], ids=lambda route: route.name)
def route(request, tmp_path_factory):
    """Every route in turn, and Grid Engine's library once more with the commands unusable."""
    route = request.param.require()
    with pytest.MonkeyPatch.context() as patch:
        if route is WITHOUT_COMMANDS:
            folder = tmp_path_factory.mktemp("bin")
            for name in ("qsub", "qstat", "qdel"):
                (folder / name).write_text("#!/bin/sh\necho unusable >&2\nexit 1\n")
                (folder / name).chmod(0o700)
            patch.setenv("PATH", str(folder), prepend=os.pathsep)
        yield route
