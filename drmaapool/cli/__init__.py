"""The ``drmaapool`` command.

Each command is a module with ``add_parser(subparsers)``, which sets ``func`` to a function from
the parsed arguments to an exit status. That function imports what is slow, so that help is quick.
"""

from __future__ import annotations

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from drmaapool import __version__
from drmaapool.cli.flags import Parser
from drmaapool.errors import ConfigError, Error

_COMMANDS = ("doctor", "sync", "map", "run", "cluster", "jobs", "logs", "steer", "report", "clean")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = build_parser()
    args = parser.parse_args(argv)
    if "func" not in args:
        parser.print_help(sys.stderr)
        return 2
    try:
        status: int = args.func(args)
        sys.stdout.flush()
    except Error as error:
        print(f"drmaapool: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("drmaapool: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE  # The reader has had enough, as `head` does.
    finally:
        _drop_unwritable_output()
    return status


def _drop_unwritable_output() -> None:
    """Python would try it once more as it exits, and then change the exit status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def build_parser() -> Parser:
    parser = Parser(
        prog="drmaapool",
        description="Run work on Grid Engine, Torque, PBS, Slurm, LSF or this machine.",
        epilog="`drmaapool COMMAND --help` describes a command. On a new cluster, start with "
        "`drmaapool doctor`.",
    )
    parser.add_argument("--version", action="version", version=f"drmaapool {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in _COMMANDS:
        importlib.import_module(f"{__name__}.{name}").add_parser(subparsers)
    return parser
