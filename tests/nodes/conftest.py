import glob
import importlib.util
import os
import shutil

import pytest

from tests.nodes.sites import need


@pytest.fixture(scope="module", autouse=True)
def _mpi_on_this_machine(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # The rig's nodes are one machine, and their names are in no DNS.
        patch.setenv("UCX_TLS", "self,tcp")
        patch.setenv("UCX_NET_DEVICES", "lo")
        patch.setenv("RES_OPTIONS", "attempts:0")
        # mpi4py's wheels look for MPICH under its usual name, and Debian gives it another.
        for library in glob.glob("/usr/lib/*/libmpich.so.12"):
            folder = tmp_path_factory.mktemp("mpi")
            (folder / "libmpi.so.12").symlink_to(library)
            patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture
def mpi():
    need(shutil.which("mpiexec") and importlib.util.find_spec("mpi4py"), "mpiexec and mpi4py")
