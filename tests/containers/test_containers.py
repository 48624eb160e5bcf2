"""Workers in a real Apptainer container."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

import drmaapool
from drmaapool import (
    Cluster,
    ConfigError,
    Executor,
    ItemCrashed,
    ItemTimeout,
    Pool,
    WorkerStartError,
    resources,
)
from tests.containers.calls import (
    allocate,
    in_both,
    is_importable,
    look_around,
    place_of,
    start_a_daemon_and_wait,
    triple,
)
from tests.routes import SGE, SLURM, on
from tests.systems import command, is_alive, wait_until

pytestmark = pytest.mark.usefixtures("here")


def processes_in(path):
    wait_until(path.exists)
    return [psutil.Process(int(pid)) for pid in path.read_text().split()]


def wait_until_gone(processes):
    wait_until(lambda: not any(is_alive(process.pid) for process in processes))


@on(SLURM, SGE)
def test_a_map_imports_a_package_that_only_the_image_has(route, image, here):
    assert not is_importable("only_in_image")
    with Pool(1, container=image, cpus=2, memory="300MB", **route.options) as pool:
        assert pool.map(triple, range(20)) == [3 * x for x in range(20)]
        job, folder, scratch = pool.apply(look_around)
        (listed,) = pool.status().jobs
        if route is SGE:  # Its limit is on address space, of which the runtime has its own.
            assert pool.apply(allocate, (100,))
            with pytest.raises(MemoryError):
                pool.apply(allocate, (1000,))
            assert scratch == job.scratch
        else:
            assert route.recorded(listed.id)["memory"] == (300 + 256) * 1024**2
    assert (job.backend, job.job_id, job.cpus_per_host) == (route.backend, listed.id, (2,))
    assert (folder, (here / "from-the-worker").read_text()) == (str(here), "here")
    wait_until(lambda: not route.is_live(listed.id))


def test_the_image_has_its_own_packages_and_the_user_s_variables(image, here, monkeypatch):
    outer = here / "on, the path"
    outer.mkdir()
    for name in ("in_both", "only_outside"):
        (outer / f"{name}.py").write_text("PLACE = 'outside'\n")
    monkeypatch.setenv("PYTHONPATH", str(outer), prepend=os.pathsep)
    monkeypatch.syspath_prepend(outer)
    monkeypatch.syspath_prepend(here / "the script's folder")
    monkeypatch.setenv("APPTAINER_CLEANENV", "1")
    env = {"SET_BY_IMAGE": "user", "TEXT": "$(exit 1) `a` 'b' \"c\",d=e\n"}
    with Pool(1, backend="local", container=image, env=env, prologue="export EARLY=1") as pool:
        assert pool.apply(in_both) == "image"
        assert pool.map(place_of, ["yaml", "only_outside"]) == ["image", "outside"]
        assert pool.map(is_importable, ["numpy", "hypothesis"]) == [False, False]
        assert pool.map(os.getenv, [*env, "EARLY"]) == [*env.values(), "1"]


def test_calls_print_crash_time_out_and_are_stopped_as_elsewhere(image, here, capsys):
    with Pool(1, backend="local", container=image, output="driver") as pool:
        pool.apply(print, ("said in the image",))
        with pytest.raises(ItemCrashed, match="SIGSEGV"):
            pool.apply(signal.raise_signal, (signal.SIGSEGV,))
        with pytest.raises(ItemTimeout):
            pool.map(time.sleep, [600], item_timeout=0.2)
        pool.apply_async(start_a_daemon_and_wait, (here / "pids",))
        started = processes_in(here / "pids")
        above = [each for each in started[0].parents() if each.pid > 1][:2]
        assert "runtime parent" in " ".join(above[1].cmdline())
    wait_until_gone(started + above)
    assert "said in the image" in capsys.readouterr().out


@on(SLURM)
def test_a_job_with_gpus_is_given_the_driver_s_files(route, image, here, monkeypatch):
    (here / "bin").mkdir()
    (here / "bin/nvidia-smi").write_text("a stand-in")
    (here / "bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{here}/bin:{os.environ['PATH']}:/sbin")
    with Executor(1, container=image, gpus=1, **route.options) as executor:
        assert executor.submit(Path("/usr/bin/nvidia-smi").read_text).result() == "a stand-in"
        assert len(executor.submit(drmaapool.job_info).result().gpu_ids) == 1


def test_an_image_file_runs_with_or_without_fuse(image, here):
    uncompressed = "--mksquashfs-args=-noI -noD -noF"
    built = command("apptainer", "build", uncompressed, "tools.sif", image)
    assert built.returncode == 0, built.stderr
    env = {"APPTAINER_TMPDIR": here}
    with Pool(1, backend="local", container="tools.sif", env=env) as pool:
        assert pool.apply(triple, (2,)) == 6


def test_ranks_on_one_node_run_in_the_image(image):
    @resources(ranks=2)
    def ranks():
        program = "import os, only_in_image; print(only_in_image.triple(int(os.environ['RANK'])))"
        return drmaapool.launch(["python3", "-c", program], capture_output=True, text=True).stdout

    with Pool(1, backend="local", container=image) as pool:
        assert sorted(pool.apply(ranks).split()) == ["0", "3"]


def test_a_stage_has_its_own_image(image):
    inside = resources(container=image, env={"SET_BY_IMAGE": "stage"})
    with Pool(2, backend="local") as pool:
        with pytest.raises(ConfigError, match=r"Cannot read the image .*absent\.sif"):
            pool.map(resources(container="absent.sif")(triple), [1])
        assert pool.map(inside(triple), [1, 2]) == [3, 6]
        assert pool.apply(inside(os.getenv), ("SET_BY_IMAGE",)) == "stage"
        assert not pool.apply(is_importable, ("only_in_image",))


def test_a_cluster_s_workers_run_in_an_image_without_dask(image, here):
    # Here dask runs beside the calls, and so takes the image's `yaml`.
    usable = here / "image"
    shutil.copytree(image, usable, symlinks=True, copy_function=os.link)
    (usable / "tools/packages/yaml.py").unlink()
    with Cluster(1, backend="local", container=usable) as cluster, cluster.get_client() as client:
        assert client.gather(client.map(triple, range(3))) == [0, 3, 6]


def test_doctor_tries_the_image(image):
    words = [sys.executable, "-m", "drmaapool"]
    flags = ["--backend=local", f"--container={image}", "--python=/tools/bin/python3"]
    report = json.loads(command(*words, "doctor", "--json", *flags).stdout)
    assert report["ok"], report["steps"]
    (step,) = (step for step in report["steps"] if step["name"] == "python")
    assert f"in {image}" in step["detail"]


def test_a_missing_image_is_an_error_before_any_job(here):
    with pytest.raises(ConfigError, match=f"Cannot read the image {here}/absent.sif"):
        Pool(1, backend="local", container="absent.sif", prologue="module load apptainer")
    assert not os.listdir(here / "shared")


def test_a_missing_runtime_is_an_error(here, monkeypatch):
    folders = [path for path in os.get_exec_path() if not shutil.which("apptainer", path=path)]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    beside = os.pathsep.join([*folders, os.path.dirname(sys.executable)])
    if shutil.which("singularity", path=beside) or not shutil.which("bash"):
        pytest.skip("the runtime is installed where it cannot be hidden")
    with pytest.raises(ConfigError, match="needs apptainer or singularity"):
        Pool(1, backend="local", container=here)
    # A prologue may load it, so then only a job can tell.
    pool = Pool(1, backend="local", container=here, prologue="true")
    with pool, pytest.raises(WorkerStartError, match="needs apptainer or singularity"):
        pool.apply(os.getpid)


def test_a_python_that_the_image_lacks_is_named(image):
    pool = Pool(1, backend="local", container=image, python="/opt/absent/python")
    with pool, pytest.raises(WorkerStartError, match=r"(?s)option `python`.*/opt/absent/python"):
        pool.apply(os.getpid)


def test_a_python_of_another_version_is_refused(here):
    from drmaapool.jobs import in_image

    (here / "spec.json").write_text(json.dumps({"python_version": "3.4", "python": None}))
    result = command(sys.executable, in_image.__file__, "spec.json", "-V")
    assert result.returncode == 1
    assert "Use an image with Python 3.4" in result.stderr


@pytest.mark.parametrize(
    "python",
    [
        "singularity exec tools.sif python",
        "/site/bin/apptainer exec tools.sif python",
        "/usr/bin/env python3",
        "/site/bin/python -u",
        ["apptainer", "exec", "tools.sif", "python"],
    ],
)
def test_a_command_given_as_python_points_to_container(python):
    with pytest.raises(ConfigError, match=r"not a command.*container="):
        Pool(1, backend="local", python=python)
