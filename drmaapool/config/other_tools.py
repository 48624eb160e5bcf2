"""What to tell a user who wrote another tool's name for an option."""

from __future__ import annotations

from drmaapool.errors import bare_name

_JOBQUEUE = {
    "cores": "Use `cpus`, for one worker; a job has `workers_per_job` workers.",
    "job_cpu ncpus": "Use `cpus`, for one worker.",
    "job_mem mem": "Use `memory`, for one worker.",
    "n_workers": "Use `processes` on a pool, and pass `n_workers` to a Cluster directly.",
    "project": 'Use `account`. Where a project is another thing, use `native`: "-P NAME".',
    "job_name": "Use `name`.",
    "job_extra_directives job_extra submit_command_extra": "Use `native`.",
    "resource_spec": "Use `cpus`, `memory` and `gpus`, and `native` for the rest.",
    "job_directives_skip header_skip": "Use `native`: it replaces generated options that clash.",
    "job_script_prologue env_extra": "Use `prologue` for shell lines, and `env` for variables.",
    "job_script_epilogue": "Set a shell `trap` for EXIT in `prologue`.",
    "log_directory": "Use `log_dir`.",
    "shared_temp_directory": "Use `shared_dir`.",
    "local_directory": (
        "Workers use the job's scratch folder. To move it, set TMPDIR in `env`, or "
        "`local_directory` in a Cluster's `worker_options`."
    ),
    "config_name": "Use `profile`.",
    "job_cls submit_command cancel_command cancel_command_extra": (
        "Pass an instance of your own Backend subclass as `backend`."
    ),
    "protocol": "Use `security`.",
    "worker_command": "Use `python`, and `worker_class` in a Cluster's `worker_options`.",
    "worker_extra_args extra": "Use a Cluster's `worker_options`; workers follow `cpus`.",
    "shebang": "Jobs run under bash; put set-up in `prologue`.",
    "memory_per_core_property_name": "Use `memory_resource` in `backend_options`.",
    "death_timeout": "Leave it out: workers exit by themselves when the driver is gone.",
    "nanny": "Leave it out: workers that die are replaced.",
    "lsf_units use_stdin": "Leave it out: the backend sees to it.",
    "scheduler_cls": "Leave it out; a Cluster takes `scheduler_options`.",
    "dashboard_address": "It goes inside a Cluster's `scheduler_options`.",
    "silence_logs": "Set the levels of the `drmaapool` and `distributed` loggers.",
}
_DASK_DRMAA = {
    "template": "Use `name`, `native`, `env` and `log_dir`.",
    "nativeSpecification": "Use `native`.",
    "jobName": "Use `name`.",
    "jobEnvironment": "Use `env`.",
    "outputPath errorPath": "Use `log_dir`.",
    "workingDirectory": "Leave it out: workers start in the driver's working directory.",
    "remoteCommand args": "Use `python` and `prologue`.",
    "preexec_commands script copy_script": "Use `prologue`.",
    "hostname ip": "Use `host`.",
    "max_runtime": "Use `walltime`.",
    "diagnostics_port": "Use `dashboard_address` in a Cluster's `scheduler_options`.",
    "scheduler_port": "Use `port`.",
    "memory_fraction default_memory": "Use `memory`, for one worker.",
    "cleanup_interval": "Leave it out: jobs that end are noticed.",
}
_SUBMITIT = {
    "folder": "Use `log_dir`.",
    "cluster": "Use `backend`.",
    "timeout_min time": 'Use `walltime`, with a unit: "90min".',
    "mem_gb mem_per_cpu mem_per_gpu": 'Use `memory`, for one worker and with a unit: "4GB".',
    "cpus_per_task cpus_per_gpu": "Use `cpus`.",
    "gpus_per_node gpus_per_task num_gpus": "Use `gpus`.",
    "partition": "Use `queue`.",
    "slurm_account": "Use `account`.",
    "slurm_python": "Use `python`, or `container` for an image.",
    "tasks_per_node ntasks_per_node nodes": "Use `@resources(ranks=..., nodes=...)`.",
    "array_parallelism": "Use `processes`.",
    "setup local_setup": "Use `prologue`.",
    "teardown": "Set a shell `trap` for EXIT in `prologue`.",
    "srun_args use_srun": "A worker needs no srun; start ranks with `drmaapool.launch`.",
    "visible_gpus": "Use `gpus`, and set CUDA_VISIBLE_DEVICES for the driver.",
    "max_pickle_size_gb": "Leave it out: there is no such limit.",
    "additional_parameters constraint qos gres exclude exclusive nodelist comment dependency "
    "mail_type mail_user wckey": "Use `native`.",
    "max_num_timeout signal_delay_s": "Leave it out: jobs are replaced before their `walltime`.",
    "stderr_to_stdout": "Leave it out: a job has one log, in `log_dir`.",
}
_GRIDMAP = {
    "num_slots cpu": "Use `cpus`.",
    "mem_free h_vmem": "Use `memory`.",
    "gpu": "Use `gpus`.",
    "h_rt": "Use `walltime`.",
    "max_processes": "Use `processes`.",
    "local": 'Use `backend="local"`.',
    "require_cluster": "Name a `backend`: it never falls back to this machine.",
    "temp_dir cleanup": "Use `log_dir`: logs are kept when it is given.",
    "white_list resources": "Use `native`, or `@resources` on the function.",
    "par_env": "Use `parallel_environment` in `backend_options`.",
    "add_env copy_env": "Use `env`: workers have the driver's environment.",
    "interpreting_shell": "Jobs run under bash; put set-up in `prologue`.",
    "validation_level os_distribution os_minor completion_mail": "Use `native`.",
    "quiet": "Use `progress`.",
}
_TOOLS = {
    "dask-jobqueue": _JOBQUEUE,
    "dask-drmaa": _DASK_DRMAA,
    "submitit": _SUBMITIT,
    "gridmap": _GRIDMAP,
}


def other_tools_advice(name: str) -> str | None:
    """How to say here what ``name`` says to another tool."""
    # submitit takes its options with a prefix too.
    spellings = {bare_name(name), bare_name(name).removeprefix("slurm")}
    matches = {
        word: f"That is {tool}'s word. {advice}"
        for tool, table in _TOOLS.items()
        for words, advice in table.items()
        for word in words.split()
        if bare_name(word) in spellings
    }
    return matches.get(name) or next(iter(matches.values()), None)
