"""``drmaapool run``: submit a script, so that the driver is itself a job."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

from drmaapool.cli.flags import Subparsers, add_option_flags, options_from
from drmaapool.errors import ConfigError, SubmitError
from drmaapool.units import parse_amount, parse_count_or_zero

if TYPE_CHECKING:
    from drmaapool.backends import Backend, JobRequest
    from drmaapool.config.options import Options

_NEEDS = ("cpus", "memory", "gpus", "disk")
_OPTIONS = (
    *_NEEDS,
    *("walltime", "queue", "account", "name", "backend", "via", "native", "backend_options"),
    *("prologue", "env", "python", "log_dir", "shared_dir", "profile", "ssh"),
)


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="submit a Python script as a job",
        usage="%(prog)s [FLAGS] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Submit a Python script as a job, and print the job's id and log. The flags "
        "are for that job, not for the pools that the script opens: what they call a worker is "
        "here the script, or with --nodes each node.",
    )
    parser.add_argument("-f", "--follow", action="store_true", help="Show the log until the end.")
    parser.add_argument(
        "--resubmit",
        metavar="N",
        default=0,
        help="Submit the script again when it reaches the walltime, up to N times.",
    )
    parser.add_argument("--nodes", metavar="N", help='Nodes, for backend="allocation".')
    parser.add_argument(
        "-m", dest="module", action="store_true", help="Run a module, as `python -m` does."
    )
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="What Python is to run."
    )
    add_option_flags(parser, _OPTIONS)
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.backends import QueueFull, Unavailable, choose_backend
    from drmaapool.config.options import load_options
    from drmaapool.run.follow import follow, last_job_status
    from drmaapool.run.script_run import ScriptRun

    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    words = _module_and_arguments(words) if args.module else _script_and_arguments(words)
    name = words[1] if args.module else os.path.basename(words[0])
    resubmit = parse_count_or_zero(args.resubmit, "--resubmit")
    nodes = None if args.nodes is None else parse_amount(args.nodes, "--nodes")
    given = options_from(args)
    if given.get("backend") == "allocation":
        raise ConfigError(
            '--backend names the batch system that takes the job. Give backend="allocation" to '
            "the script's pool, or pass --env DRMAAPOOL_BACKEND=allocation."
        )
    options = load_options({"name": name, **given}, for_pool=False)
    if options.ssh is not None:
        raise ConfigError(
            f"`ssh` is set ({options.sources['ssh']}), but `drmaapool run` needs the script and "
            f"its files on the cluster. Run it on {options.ssh}, or run the script here with "
            "python: its pools then reach the cluster over ssh."
        )
    # With any of these, the job may find modules that this process does not.
    if args.module and not (options.python or options.prologue or options.env):
        _check_module(name)
    # From the configuration, "allocation" is meant for the script's pools.
    backend = choose_backend(
        None if options.backend == "allocation" else options.backend, os.environ
    )
    request = _request(options, given, backend, nodes)
    if options.profile:
        options.env.setdefault("DRMAAPOOL_PROFILE", options.profile)
    script_run = ScriptRun.prepare(words, options, backend, request, resubmit)
    try:
        job_id = script_run.submit([])
    except BaseException as error:
        script_run.remove_folder()
        with contextlib.suppress(OSError):
            os.unlink(script_run.log)
        if isinstance(error, QueueFull | Unavailable):
            raise SubmitError(
                f"{backend.name} takes no job just now: {error}", cause="unavailable"
            ) from None
        raise
    last_job_status(script_run, backend, [job_id])
    print(f"job: {job_id}\nlog: {script_run.log}", flush=True)
    if not args.follow:
        return 0
    try:
        return follow(script_run, backend)
    except KeyboardInterrupt:
        print(f"\ndrmaapool: job {script_run.state().jobs[-1]} goes on.", file=sys.stderr)
        raise


def _script_and_arguments(words: list[str]) -> list[str]:
    if not words:
        raise ConfigError("Name the script: drmaapool run [FLAGS] script.py [ARGS]")
    if not os.path.isfile(words[0]):
        raise ConfigError(
            f"There is no file {words[0]!r}. Name a Python script: "
            "drmaapool run [FLAGS] script.py [ARGS]"
        )
    return [os.path.abspath(words[0]), *words[1:]]


def _module_and_arguments(words: list[str]) -> list[str]:
    if not words:
        raise ConfigError("Name the module: drmaapool run [FLAGS] -m package.module [ARGS]")
    if "/" in words[0] or "" in words[0].split(".") or words[0].endswith(".py"):
        raise ConfigError(
            f"-m takes a module's name, such as package.module, and not {words[0]!r}. "
            "To run a file, leave out -m."
        )
    return ["-m", *words]


def _check_module(name: str) -> None:
    """Refuse a module that is certain to be missing. None of it is imported here."""
    from drmaapool.sources.search import missing_for_main

    if missing := missing_for_main(name, os.getcwd()):
        raise ConfigError(
            f"There is no module {missing!r} in this folder or on Python's path. Check its name, "
            "run the command in the folder that holds it, or install it."
        )


def _request(
    options: Options, given: dict[str, Any], backend: Backend, nodes: int | None
) -> JobRequest:
    from drmaapool.backends import JobRequest

    # Only the flags count: the configuration's amounts are for a worker, not for a driver.
    needs = {name: getattr(options, name) for name in _NEEDS if name in given}
    if "disk" in needs and not backend.can_request_disk(options.backend_options):
        raise ConfigError(
            f"{backend.name} has no standard name for --disk. If the site has one, give "
            "--backend-options disk_resource=NAME."
        )
    return JobRequest(
        name=options.name,
        script="",
        **needs,
        walltime=options.walltime,
        queue=options.queue,
        account=options.account,
        ranks=nodes,
        nodes=nodes,
        native=options.native,
        options=options.backend_options,
    )
