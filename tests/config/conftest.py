import os

import dask
import pytest


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Hide the user's own settings, and return a function that writes a configuration file."""
    for name in list(os.environ):
        if name.startswith(("DRMAAPOOL_", "DASK_")):
            monkeypatch.delenv(name)
    for name in ("HOME", "DASK_ROOT_CONFIG", "DASK_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path))

    def write(text, name="drmaapool.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    with dask.config.set(drmaapool={}):
        yield write
