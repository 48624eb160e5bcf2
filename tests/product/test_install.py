"""The package, outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.product.pages import CHECKOUT, samples
from tests.scripts import run_script


def run(*words, **options):
    result = subprocess.run(words, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*identity, "commit", "--message=All"]):
        run("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


def files_of(package):
    paths = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(package) for path in paths}


@pytest.mark.parametrize("publish", [built_wheel, git_url])
def test_an_installed_copy_runs_the_readmes_example(publish, here, monkeypatch):
    source, site = here / "source", here / "site"
    shutil.copytree(CHECKOUT / "drmaapool", source / "drmaapool")
    for name in ("README.md", "pyproject.toml", "setup.cfg", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("DRMAAPOOL_BACKEND", "local")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, publish(source))
    assert files_of(site / "drmaapool") == files_of(CHECKOUT / "drmaapool")
    example = samples(CHECKOUT / "README.md")[0] + "print(drmaapool.__path__[0])"
    assert run_script(here, example).stdout == f"[4, 168, 9592]\n{site / 'drmaapool'}\n"
    assert "doctor" in run(site / "bin/drmaapool", "--help")


@pytest.mark.compat
def test_importing_loads_nothing_heavy_and_starts_nothing(here):
    script = """
        import sys, threading
        import drmaapool

        drmaapool.job_info(), drmaapool.resources(cpus=2)(abs)
        print(sorted({"dask", "distributed", "drmaa", "numpy"} & set(sys.modules)))
        import psutil
        print(threading.active_count(), psutil.Process().children())
    """
    assert run_script(here, script).stdout == "[]\n1 []\n"
