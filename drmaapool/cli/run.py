"""``drmaapool run``: submit a script, so that the driver is itself a job."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

from drmaapool.cli.flags import Subparsers, add_option_flags, options_from
from drmaapool.errors import ConfigError, SubmitError
from drmaapool.parsers import parse_count, parse_count_or_zero

if TYPE_CHECKING:
    from drmaapool.backends import Backend, JobRequest
    from drmaapool.options import Options

_NEEDS = ("cpus", "memory", "gpus", "disk")
_OPTIONS = (
    *_NEEDS,
    *("walltime", "queue", "account", "name", "backend", "via", "native", "backend_options"),
    *("prologue", "env", "python", "log_dir", "shared_dir", "profile"),
)


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="submit a Python script as a job",
        usage="%(prog)s [FLAGS] SCRIPT [ARGS ...]",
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
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="What Python is to run."
    )
    add_option_flags(parser, _OPTIONS)
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.backends import QueueFull, Unavailable, choose_backend
    from drmaapool.driver.errand import Errand
    from drmaapool.driver.follow import follow, look
    from drmaapool.options import load_options

    words = _script_and_arguments(args.words)
    resubmit = parse_count_or_zero(args.resubmit, "--resubmit")
    nodes = None if args.nodes is None else parse_count(args.nodes, "--nodes")
    given = options_from(args)
    if given.get("backend") == "allocation":
        raise ConfigError(
            '--backend names the batch system that takes the job. Give backend="allocation" to '
            "the script's pool, or pass --env DRMAAPOOL_BACKEND=allocation."
        )
    options = load_options({"name": os.path.basename(words[0]), **given}, for_pool=False)
    # From the configuration, "allocation" is meant for the script's pools.
    backend = choose_backend(
        None if options.backend == "allocation" else options.backend, os.environ
    )
    request = _request(options, given, backend, nodes)
    if options.profile:
        options.env.setdefault("DRMAAPOOL_PROFILE", options.profile)
    errand = Errand.prepare(words, options, backend, request, resubmit)
    try:
        job_id = errand.submit([])
    except BaseException as error:
        errand.tidy()
        with contextlib.suppress(OSError):
            os.unlink(errand.log)
        if isinstance(error, QueueFull | Unavailable):
            raise SubmitError(f"{backend.name} takes no job just now: {error}") from None
        raise
    look(errand, backend, [job_id])
    print(f"job: {job_id}\nlog: {errand.log}", flush=True)
    if not args.follow:
        return 0
    try:
        return follow(errand, backend)
    except KeyboardInterrupt:
        print(f"\ndrmaapool: job {errand.progress().jobs[-1]} goes on.", file=sys.stderr)
        raise


def _script_and_arguments(words: list[str]) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise ConfigError("Name the script: drmaapool run [FLAGS] script.py [ARGS]")
    if not os.path.isfile(words[0]):
        raise ConfigError(
            f"There is no file {words[0]!r}. Name a Python script: "
            "drmaapool run [FLAGS] script.py [ARGS]"
        )
    return [os.path.abspath(words[0]), *words[1:]]


def _request(
    options: Options, given: dict[str, Any], backend: Backend, nodes: int | None
) -> JobRequest:
    from drmaapool.backends import JobRequest

    # The configuration's amounts are one worker's, and say nothing of what a driver needs.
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
