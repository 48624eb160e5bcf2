"""`native`, `prologue` and `env` in a function's needs. tests/containers has `container`."""

import dataclasses
import os
import pickle
from pathlib import Path

import pytest

import drmaapool
from drmaapool import ConfigError, Pool, Resources, WorkerStartError, resources
from drmaapool.jobs.template import dask_resource
from drmaapool.needs import merge, needs_of
from tests.dask_clusters import local_cluster
from tests.routes import SGE, SLURM, on

pytestmark = pytest.mark.usefixtures("here")

SECRET = "s3cr3t $(exit 1) 'value'"


def variables(*names):
    return drmaapool.job_info().job_id, [os.environ.get(name) for name in names]


@on(SLURM, SGE)
def test_a_stage_s_set_up_adds_to_the_pool_s(route):
    account, limit = ("--account=", "--time=10") if route is SLURM else ("-A ", "-l h_rt=600")
    stage = resources(native=f"{account}stage", prologue="export A=$A,$B,stage", env={"C": "stage"})
    pool = Pool(
        2,
        native=f"{account}pool {limit}",
        idle_timeout=600,
        prologue="export A=pool",
        env={"B": "env", "C": "pool"},
        **route.options,
    )
    with pool:
        calls = [pool.apply_async(each, "ABC") for each in (variables, stage(variables))]
        (plain_job, plain), (stage_job, staged) = (call.get() for call in calls)
        records = [route.recorded(job) for job in (plain_job, stage_job)]
    assert (plain, staged) == (["pool", "env", "pool"], ["pool,env,stage", "env", "stage"])
    assert [(r["account"], r["walltime"]) for r in records] == [("pool", 600), ("stage", 600)]


def test_values_of_env_choose_the_job_and_are_not_shown_or_recorded(here):
    def by_item(value):
        return Resources(env={"TOKEN": value}, native=["--comment=two\\ words"])

    def read(_):
        return os.environ["TOKEN"]

    with Pool(2, backend="local", log_dir="logs") as pool:
        values = [SECRET, "other"] * 3
        assert pool.map(read, values, resources=by_item) == values
        workers = pool.cluster.scheduler.workers.values()
        shown = repr([pool.status(), *(worker.resources for worker in workers)])
    report = pool.report()
    files = [*Path(report.run.path).rglob("*"), *(here / "logs").rglob("*")]
    stored = "".join(path.read_text() for path in files if path.is_file())
    assert "TOKEN" in stored
    assert "s3cr3t" not in f"{shown} {stored} {report} {report.usage!r}"
    for use in drmaapool.load_report(report.run.path).usage:
        assert (list(use.asked.env), use.asked.native) == (["TOKEN"], ("--comment=two words",))


def test_a_prologue_that_fails_ends_only_its_own_calls():
    broken = resources(prologue=["true", "false"])(abs)
    with Pool(2, backend="local", prologue=["true"] * 3) as pool:
        with pytest.raises(WorkerStartError, match="line 2 of the prologue in the call's"):
            pool.map(broken, [-1])
        assert pool.map(abs, [-1]) == [1]


def test_inline_and_rerun_set_the_function_s_variables():
    @resources(env={"STAGE": "own"})
    def fail(_):
        raise ValueError(os.environ["STAGE"])

    with Pool(backend="inline", env={"STAGE": "pool"}) as pool:
        assert str(pool.map(fail, [0], errors="return")[0]) == "own"
        with pytest.raises(ValueError, match="own"):
            pool.report().failures[0].rerun()
    assert "STAGE" not in os.environ


def test_a_dask_cluster_of_the_user_s_cannot_take_a_set_up():
    cluster = local_cluster(0)
    with cluster, Pool(cluster=cluster) as pool, pytest.raises(ConfigError, match="`env` needs"):
        pool.map(resources(env={"A": 1})(abs), [1])


def test_decorators_and_a_map_s_resources_add_up():
    inner = resources(native=["-x 'a b'"], prologue="one", env={"A": 1, "B": 1}, container="a.sif")
    outer = resources(native="-y", prologue="two\nthree", env="B=2")
    call = Resources(native="-z", env={"C": Path("/3")}, container=Path("b.sif"))
    merged = merge(Resources(cpus=2), needs_of(outer(inner(abs))), call)
    assert merged.native == ("-x", "a b", "-y", "-z")
    assert merged.prologue == ("one", "two", "three")
    assert (merged.env, merged.container) == ({"A": "1", "B": "2", "C": "/3"}, "b.sif")
    for copy in (dataclasses.replace(merged), pickle.loads(pickle.dumps(merged))):
        assert (copy, hash(copy), dask_resource(copy)) == (
            merged,
            hash(merged),
            dask_resource(merged),
        )


def test_needs_without_a_set_up_are_as_they_were():
    needs = Resources(cpus=2, native="", prologue=[], env={})
    assert (repr(needs), dask_resource(needs)) == ("Resources(cpus=2)", "worker(cpus=2)")
    assert b"native" not in pickle.dumps(needs)


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({"native": "sbatch -x"}, "must start with an option"),
        ({"prologue": {"a": 1}}, "must be a string or a list"),
        ({"env": {"1A": "x"}}, "not a variable's name"),
        ({"env": {"A": "x" * 200_000}}, "which is the limit"),
        ({"container": ""}, "not empty"),
        ({"ranks": 2, "launcher": Resources(env={"A": 1})}, "Give `env` beside `ranks`"),
    ],
)
def test_a_bad_set_up_is_refused_where_it_is_written(needs, message):
    with pytest.raises(ConfigError, match=message):
        resources(**needs)
