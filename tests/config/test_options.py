import os
import re
from pathlib import Path

import pytest

from drmaapool.backends.base import Backend
from drmaapool.config.options import SPECS, ClusterOptions, Options, PoolOptions, load_options
from drmaapool.errors import ConfigError
from drmaapool.needs import Resources

pytestmark = pytest.mark.usefixtures("configure")


def load(**given):
    return load_options(given, for_pool=True)


def test_defaults(tmp_path):
    options = load(memory=None)
    assert options == Options()
    assert (options.name, options.idle_timeout, options.security) == ("drmaapool", 60, True)
    assert options.shared_dir == str(tmp_path / ".drmaapool")
    assert set(options.sources.values()) == {"default"}


def test_the_typed_keywords_and_the_manual_have_every_option():
    assert set(PoolOptions.__annotations__) == set(SPECS) - {"processes"}
    assert set(ClusterOptions.__annotations__) == {n for n in SPECS if not SPECS[n].pool_only}
    page = (Path(__file__).parents[2] / "docs" / "options.md").read_text()
    assert set(SPECS) <= set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))


@pytest.mark.parametrize(
    ("name", "value", "parsed"),
    [
        ("native", "-l 'a=b c' -V", ("-l", "a=b c", "-V")),
        ("native", ["-l a=b", "--exclusive"], ("-l", "a=b", "--exclusive")),
        ("native", ["--comment", "it's two words"], ("--comment", "it's two words")),
        ("native", ["-pe", "smp", 4], ("-pe", "smp", "4")),
        ("native", ["-pe", "smp 4"], ("-pe", "smp", "4")),
        ("prologue", "module load a\r\nmodule load b\n", ("module load a", "module load b")),
        ("env", {"A": 1, "B": Path("/x y")}, {"A": "1", "B": "/x y"}),
        ("env", "A=1 B='x y'", {"A": "1", "B": "x y"}),
        ("backend_options", {"gpu-resource": "g", "os": "8"}, {"gpu_resource": "g", "os": "8"}),
        ("backend_options", {"cpu_resource": "c"}, {"cpu_resource": "c"}),
        ("port", 9000, range(9000, 9001)),
        ("port", "9000-9100", range(9000, 9101)),
        ("port", "9000:9100", range(9000, 9101)),
        ("port", (9000, 9100), range(9000, 9101)),
        ("port", range(9000, 9100), range(9000, 9100)),
        ("port", 0, None),
        ("account", 123, "123"),
        ("gpus", 0, 0),
        ("security", False, False),
        ("idle_timeout", "2min", 120),
        ("item_timeout", float("inf"), None),
    ],
)
def test_spellings(name, value, parsed):
    assert getattr(load(**{name: value}), name) == parsed


def test_folders_are_absolute_and_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    assert load(log_dir=Path("logs")).log_dir == os.path.join(os.getcwd(), "logs")
    assert load(log_dir="~/logs").log_dir == str(tmp_path / "logs")
    assert load(shared_dir="$SCRATCH/pools").shared_dir == "/scratch/me/pools"


def test_objects_pass_through():
    from distributed import Security

    backend, security = Backend(), Security()
    options = load(backend=backend, security=security, cpus=2, memory="1GB", queue="q")
    assert options.backend is backend
    assert options.security is security
    assert options.needs == Resources(cpus=2, memory="1GB", queue="q")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"memroy": "1GB"}, "Did you mean `memory`"),
        ({"wall_time": None}, "Did you mean `walltime`"),
        ({"zzz": 1}, "The options are: account, "),
        ({"cores": 4}, "dask-jobqueue.*`cpus`"),
        ({"job_extra_directives": []}, "`native`"),
        ({"nativeSpecification": ""}, "dask-drmaa.*`native`"),
        ({"slurm_partition": "a"}, "submitit.*`queue`"),
        ({"cpu": 1}, "`cpus`"),
        ({"parallel_environment": "smp"}, "inside `backend_options`"),
        ({"backend_options": {"paralel_environment": "smp"}}, "`parallel_environment`"),
        ({"backend": Backend}, r"Write Backend\(\)"),
        ({"via": "ssh"}, '"drmaa" or "commands"'),
        ({"queue": "a\nb"}, "one line"),
        ({"native": "-l 'a"}, "cannot be split"),
        ({"native": "#SBATCH --exclusive"}, "must start with an option"),
        ({"env": {"A;B": "1"}}, "not a variable's name"),
        ({"env": {"A": None}}, "text or a number"),
        ({"port": "9100-9000"}, "rising range"),
        ({"port": 70000}, "65535"),
        ({"item_timeout": 0}, "more than zero"),
        ({"shared_dir": "$DRMAAPOOL_TEST_UNSET/x"}, "not set"),
        ({"memory": "8GB", "max_memory": "4GB"}, "less than"),
        ({"profile": "x"}, "There are no profiles"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(ConfigError, match=message):
        load(**given)


def test_a_cluster_refuses_a_pools_arguments_and_ignores_its_settings(monkeypatch):
    monkeypatch.setenv("DRMAAPOOL_RETRIES", "3")
    assert load_options({}, for_pool=False).retries == 0
    with pytest.raises(ConfigError, match="not of Cluster"):
        load_options({"retries": 1}, for_pool=False)
    with pytest.raises(ConfigError, match="workers_per_job"):
        load_options({"processes": 4}, for_pool=False)


def test_variables(monkeypatch):
    for name in ("JOB_NAME", "ARRAY_INDEX", "TEST_MEMORY", "UNRELATED"):
        monkeypatch.setenv(f"DRMAAPOOL_{name}", "1")
    monkeypatch.setenv("DRMAAPOOL_QUEUE", "")
    monkeypatch.setenv("DRMAAPOOL_PROGRESS", "off")
    assert load() == Options(progress=False)
    monkeypatch.setenv("DRMAAPOOL_MEMORY", "4096")
    with pytest.raises(ConfigError, match=r"DRMAAPOOL_MEMORY: .*no unit"):
        load()
    monkeypatch.setenv("DRMAAPOOL_MEMROY", "4GB")
    with pytest.raises(ConfigError, match=r"DRMAAPOOL_MEMROY: .*`memory`"):
        load()
