"""What a Cluster refuses, and what it says to users of other tools."""

import inspect
import os
import re
from pathlib import Path

import dask
import pytest

import drmaapool
from drmaapool.config.options import SPECS, load_options
from drmaapool.config.other_tools import other_tools_advice
from tests.cluster.clusters import connected
from tests.systems import wait_until

MIGRATION = Path(__file__).parents[2] / "docs/migration.md"

# From the signatures of each tool's classes and functions.
FOREIGN = {
    "dask-jobqueue": """cores job_cpu job_mem ncpus mem project job_name job_extra_directives
        job_extra job_directives_skip header_skip job_script_prologue env_extra job_script_epilogue
        log_directory shared_temp_directory local_directory config_name job_cls protocol
        worker_command worker_extra_args extra shebang resource_spec death_timeout nanny lsf_units
        use_stdin scheduler_cls silence_logs dashboard_address submit_command_extra
        cancel_command_extra memory_per_core_property_name""",
    "dask-drmaa": """template cleanup_interval hostname script preexec_commands copy_script ip
        jobName args outputPath errorPath workingDirectory nativeSpecification jobEnvironment
        remoteCommand memory_fraction scheduler_port max_runtime""",
    "submitit": """folder cluster timeout_min mem_gb nodes cpus_per_task gpus_per_node
        tasks_per_node slurm_partition slurm_account slurm_array_parallelism slurm_setup
        slurm_teardown slurm_constraint slurm_qos slurm_gres slurm_exclude slurm_mem_per_cpu
        slurm_additional_parameters slurm_signal_delay_s slurm_srun_args slurm_max_num_timeout
        stderr_to_stdout""",
    "gridmap": """cleanup mem_free num_slots temp_dir white_list quiet local max_processes
        interpreting_shell copy_env add_env validation_level os_distribution os_minor gpu h_vmem
        h_rt resources completion_mail require_cluster par_env""",
}


@pytest.mark.parametrize("tool", FOREIGN)
def test_another_tools_word_is_answered_and_is_on_the_migration_page(tool):
    ours = {*SPECS, *inspect.signature(drmaapool.Cluster).parameters}
    page = set(re.findall(r"\w+", MIGRATION.read_text()))
    for name in FOREIGN[tool].split():
        with pytest.raises(drmaapool.ConfigError, match=f"That is {tool}'s word") as caught:
            load_options({name: 1}, for_pool=False)
        if used := re.search(r"Use (?:`\w+` in )?`(\w+)`", str(caught.value)):
            assert used[1] in ours
        assert name in page


def test_no_argument_of_the_installed_dask_jobqueue_is_unknown():
    jobqueue = pytest.importorskip("dask_jobqueue")
    kinds = [getattr(jobqueue, f"{n}Cluster").job_cls for n in ("SLURM", "PBS", "SGE", "LSF")]
    takers = [jobqueue.JobQueueCluster, jobqueue.core.Job, *kinds]
    theirs = {name for taker in takers for name in inspect.signature(taker).parameters}
    ours = {*SPECS, *inspect.signature(drmaapool.Cluster).parameters, "scheduler"}
    assert not [n for n in theirs - ours if not n.endswith("kwargs") and not other_tools_advice(n)]


@pytest.mark.compat
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"n_workers": -1}, "n_workers=-1"),
        ({"processes": 2}, "workers_per_job"),
        ({"scheduler_options": "fast"}, "must be a mapping"),
        ({"scheduler_options": {"idle_timeot": 1}}, "Did you mean `idle_timeout`"),
        ({"scheduler_options": {"jupyter": True}}, "any user"),
        ({"scheduler_options": {"dashboard_address": "0.0.0.0:8787"}}, "loopback only"),
        ({"scheduler_options": {"port": 9000}, "port": 9001}, "given twice"),
        ({"worker_options": {"nthread": 1}}, "Did you mean `nthreads`"),
        ({"worker_options": {"name": "a"}}, "named after their jobs"),
        ({"worker_options": {"plugins": [object()]}}, "register_plugin"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_made(given, message, here):
    with pytest.raises(drmaapool.ConfigError, match=message):
        drmaapool.Cluster(backend="local", **given)
    assert not os.listdir(here)


def test_bad_sizes_are_refused_and_change_nothing(here):
    with drmaapool.Cluster(backend="local") as cluster:
        for method, given, message in [
            (cluster.scale, {}, "needs a number"),
            (cluster.scale, {"n": 1.5}, "whole number"),
            (cluster.scale, {"n": True}, "whole number"),
            (cluster.scale, {"jobs": -1}, "jobs=-1"),
            (cluster.scale, {"memory": "4GB"}, "Give the Cluster `memory`"),
            (cluster.adapt, {"minimum": 3, "maximum_jobs": 2}, "more than the maximum"),
            (cluster.adapt, {"minimum": 1, "maximum_job": 2}, "Did you mean `maximum_jobs`"),
            (cluster.adapt, {"minimum": 1, "interval": "soon"}, "interval"),
        ]:
            with pytest.raises(drmaapool.ConfigError, match=message):
                method(**given)
        assert not cluster.plan


def test_the_spellings_that_the_migration_page_gives_work(here):
    options = {
        "prologue": "trap 'touch epilogue' EXIT",
        "env": {"FAST": here / "fast"},
        "worker_options": {"local_directory": "$FAST", "worker_class": "distributed.Worker"},
    }
    with drmaapool.Cluster(1, backend="local", **options) as cluster:
        cluster.wait_for_workers(1)
        (worker,) = cluster.scheduler_info["workers"].values()
        assert worker["local_directory"].startswith(str(here / "fast"))
        assert "touch epilogue" in cluster.job_script()
    wait_until((here / "epilogue").exists, 20)


@pytest.mark.compat
def test_a_workers_config_adds_to_dasks(here):
    config = {"distributed": {"worker": {"memory": {"target": 0.5}}}, "array.chunk-size": "7MiB"}
    keys = ["distributed.worker.memory.target", "distributed.worker.memory.spill"]
    with connected(1, backend="local", worker_options={"config": config}) as (_, client):
        found = client.submit(lambda: [dask.config.get(key) for key in [*keys, "array.chunk-size"]])
        assert found.result() == [0.5, 0.7, "7MiB"]
