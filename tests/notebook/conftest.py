import pytest


@pytest.fixture
def jupyter(here, monkeypatch):
    """A new folder, with Jupyter and IPython kept away from the user's own settings."""
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        folder = here / f".{name.lower()}"
        folder.mkdir()
        monkeypatch.setenv(name, str(folder))
    return here
