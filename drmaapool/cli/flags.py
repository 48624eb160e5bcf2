"""The options as flags, derived from their one declaration."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn, Protocol

from drmaapool.config.options import SPECS, Options

# No command has a use for `output`: `map` prints each item's output itself.
POOL_OPTIONS = tuple(name for name in SPECS if name != "output")
CLUSTER_OPTIONS = tuple(name for name, spec in SPECS.items() if not spec.pool_only)
# Those that say where a user's pools are.
PLACE_OPTIONS = ("shared_dir", "profile", "ssh", "python")

# Keeps the options apart from a command's own arguments, whatever those are called.
_PREFIX = "option:"
_SHORT = {"processes": "-P"}


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, which a later flag would make ambiguous, and has short errors."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self._has_operands = False

    def add_operands(self, **settings: Any) -> None:
        """Gather in ``operands`` the words around the flags, and all that follow ``--``."""
        self._has_operands = True
        self.add_argument("operands", nargs="*", **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        # argparse takes only the first run of such words, and its intermixed mode loses `--`.
        if not self._has_operands:
            return super().parse_known_args(args, namespace)
        end = args.index("--") if "--" in args else len(args)
        namespace, rest = super().parse_known_args(args[:end], namespace)
        for word in rest:
            if word.startswith("-"):
                self.error(
                    f"there is no flag {word}. Put the whole command in quotes, and -- before "
                    "items that start with a dash."
                )
        namespace.operands = [*namespace.operands, *rest, *args[end + 1 :]]
        return namespace, []

    def error(self, message: str) -> NoReturn:
        if message == "argument --native: expected one argument":
            message += ". Join a value that starts with a dash to the flag: --native=--exclusive"
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


class Subparsers(Protocol):
    """What ``add_subparsers`` returns. argparse has no public name for its class."""

    def add_parser(self, name: str, **settings: Any) -> Parser: ...


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_option_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Give ``parser`` a flag for each named option, such as `POOL_OPTIONS`."""
    group = parser.add_argument_group(
        "options for the jobs", "A flag beats DRMAAPOOL_<OPTION>, the profile and drmaapool.yaml."
    )
    defaults = Options()
    for name in names:
        spec = SPECS[name]
        settings: dict[str, Any] = {"metavar": spec.metavar, "help": spec.help}
        if spec.metavar == "BOOL":
            settings = {"action": argparse.BooleanOptionalAction, "help": spec.help}
        elif isinstance(getattr(defaults, name), tuple | dict):
            settings |= {"action": "append", "help": f"{spec.help} May be repeated."}
        spellings = filter(None, [_SHORT.get(name), flag(name)])
        group.add_argument(*spellings, dest=_PREFIX + name, **settings)


def options_from(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as keyword arguments for a pool or a cluster."""
    given = {name: getattr(args, _PREFIX + name, None) for name in SPECS}
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        SPECS[name].parse(value, flag(name))  # So that an error names the flag, and comes early.
    return given
