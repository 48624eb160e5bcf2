"""``drmaapool map``: xargs for a cluster."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import drmaapool
from drmaapool.cli.flags import POOL_OPTIONS, Subparsers, add_option_flags, options_from
from drmaapool.errors import ConfigError

if TYPE_CHECKING:
    from drmaapool.cli.map.output import Outcome
    from drmaapool.pool.results import IMapIterator

_MOST_AT_ONCE = 1000


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "map",
        help="run a command on each item, as xargs does, in batch jobs",
        usage="%(prog)s [options] COMMAND [ITEM ...]",
        description="Run COMMAND on each item, and print each item's output whole and in order. "
        "The exit status is 1 if an item failed.",
        epilog="Example: drmaapool map --processes 100 --memory 4GB 'java -jar tool.jar {}' *.dat",
    )
    parser.add_operands(
        metavar="COMMAND ITEM",
        help="The command, in quotes, with {} for the item; then the items. Without items here "
        "or --items, they are the lines of standard input.",
    )
    parser.add_argument("--items", metavar="FILE", help="Read the items from this file's lines.")
    parser.add_argument(
        "-0", "--null", action="store_true", help="Zero bytes separate the items, not line ends."
    )
    parser.add_argument(
        "-I", "--placeholder", default="{}", metavar="TEXT", help="What stands for the item."
    )
    parser.add_argument(
        "--checkpoint", metavar="FILE", help="Keep outputs here, so a rerun does only the rest."
    )
    add_option_flags(parser, POOL_OPTIONS)
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.map.output import Printer
    from drmaapool.cli.map.template import parse_command

    if not args.operands:
        raise ConfigError("Give a command and its items: drmaapool map 'gzip {}' *.txt")
    options = options_from(args)
    command = parse_command(args.operands[0], args.placeholder)
    items = _items(args)
    if not items:
        print("drmaapool: there are no items", file=sys.stderr)
        return 0
    checkpoint = None
    if args.checkpoint is not None:
        # With the command in the key, no other command's output is taken for this one's.
        checkpoint = drmaapool.Checkpoint(
            args.checkpoint,
            key=lambda item: (command.text, args.placeholder, item),
            reuse_changed=True,
        )
    printer = Printer(items)
    try:
        with drmaapool.Pool(**options) as pool:
            for ready in _as_ready(
                pool.imap(command, items, errors="return", checkpoint=checkpoint)
            ):
                printer.write(ready)
    finally:
        if printer.failures:
            print(printer.summary(), file=sys.stderr)
    return 1 if printer.failures else 0


def _items(args: argparse.Namespace) -> list[str]:
    from drmaapool.cli.map.items import read_items

    items: list[str] = args.operands[1:]
    if args.placeholder in items:
        raise ConfigError("Put the whole command in quotes: drmaapool map 'gzip -9 {}' *.txt")
    if items and args.items is not None:
        raise ConfigError(
            f"There are both --items and items after the command ({items[0]!r}). Give one or the "
            "other, and put the whole command in quotes."
        )
    if not items and args.items is None and (sys.stdin is None or sys.stdin.isatty()):
        raise ConfigError("Give items: after the command, with --items, or on standard input.")
    return items or read_items("-" if args.items is None else args.items, null=args.null)


def _as_ready(outcomes: IMapIterator[tuple[bytes, bytes]]) -> Iterator[list[Outcome]]:
    """The outcomes in runs, so that output is flushed before each wait and no more often."""
    import multiprocessing

    for first in outcomes:
        ready: list[Outcome] = [first]
        try:
            with contextlib.suppress(multiprocessing.TimeoutError, StopIteration):
                while len(ready) < _MOST_AT_ONCE:
                    ready.append(outcomes.next(timeout=0))
        except drmaapool.Error:
            yield ready
            raise
        yield ready
