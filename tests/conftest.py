import os
import signal

import pytest
from hypothesis import settings

from tests.inside_jobs import mpi, nodes_on_this_machine  # noqa: F401
from tests.routes import ROUTES
from tests.ssh_sites import ssh_site, ssh_sites  # noqa: F401

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_and_on_loopback(tmp_path_factory):
    """Keep every pool on loopback, and out of the user's home and the checkout."""
    folder = tmp_path_factory.mktemp("session")
    checkout = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRMAAPOOL_HOST", "127.0.0.1")
        patch.setenv("DRMAAPOOL_SHARED_DIR", str(folder / "shared"))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("PYTHONPATH", checkout, prepend=os.pathsep)
        patch.chdir(folder)
        yield


@pytest.fixture(autouse=True)
def _ctrl_c_interrupts():
    """Importing dask-jobqueue replaces the handler, and a run in the background has none."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Work in a new folder, whose ``shared`` holds the pools' private folders."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DRMAAPOOL_SHARED_DIR", str(tmp_path / "shared"))
    return tmp_path


@pytest.fixture(scope="module", params=ROUTES, ids=lambda route: route.name)
def route(request):
    """Every route in turn; `tests.routes.on` narrows that."""
    return request.param.require()
