"""``drmaapool map``: xargs for a cluster."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import drmaapool
from drmaapool.cli.flags import POOL_OPTIONS, Subparsers, add_option_flags, options_from
from drmaapool.errors import ConfigError, Error, TooManyFailures

if TYPE_CHECKING:
    from drmaapool.cli.map.command import Command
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
        "--path-placeholders",
        action="store_true",
        help="As in GNU parallel, {.} is the item without its extension, {/} its file name, {//} "
        "its folder, and {/.} its file name without the extension.",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="Print the commands that would run, and run none."
    )
    parser.add_argument(
        "--checkpoint", metavar="FILE", help="Keep outputs here, so a rerun does only the rest."
    )
    for name, help_text in {
        "--inputs": "A file or folder that the command reads, such as {}. With --checkpoint, an "
        "item runs again when it has changed.",
        "--outputs": "A file or folder that the command writes, such as {}.gz. With --checkpoint, "
        "an item runs again when it is gone.",
    }.items():
        parser.add_argument(
            name, action="append", metavar="PATH", help=f"{help_text} May be repeated."
        )
    add_option_flags(parser, POOL_OPTIONS)
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from drmaapool.cli.map.output import OutcomePrinter
    from drmaapool.cli.map.template import parse_command

    if not args.operands:
        raise ConfigError("Give a command and its items: drmaapool map 'gzip {}' *.txt")
    options = options_from(args)
    command = parse_command(args.operands[0], args.placeholder, parts=args.path_placeholders)
    checkpoint = _checkpoint(args, command)
    items = _items(args)
    if not items:
        print("drmaapool: there are no items", file=sys.stderr)
        return 0
    warnings.formatwarning = lambda message, *_, **__: f"drmaapool: {message}\n"
    if args.dry_run:
        _check_options(options)
        _dry_run(command, items, checkpoint)
        return 0
    printer = OutcomePrinter(items)
    try:
        with drmaapool.Pool(**options, output="log") as pool:
            outcomes = pool.imap(command, items, errors="return", checkpoint=checkpoint)
            for first in outcomes:
                printer.write(_with_those_ready(first, outcomes))
    except Error as error:
        printer.write_last(error)
        if not isinstance(error, TooManyFailures):
            raise
    finally:
        if printer.failures:
            print(printer.summary(), file=sys.stderr)
    return 1 if printer.failures else 0


def _checkpoint(args: argparse.Namespace, command: Command) -> drmaapool.Checkpoint | None:
    from drmaapool.cli.map.placeholders import WHOLE, slots_in

    if args.checkpoint is None:
        if args.inputs or args.outputs:
            raise ConfigError(
                "--inputs and --outputs say when a stored output is out of date. Add "
                "--checkpoint FILE, in which to store them."
            )
        return None
    # With the command in the key, no other command's output is taken for this one's.
    meaning: tuple[str, ...] = command.text, args.placeholder
    if slots_in(command.marked) - {WHOLE}:
        meaning += ("--path-placeholders",)
    return drmaapool.Checkpoint(
        args.checkpoint,
        key=lambda item: (*meaning, item),
        reuse_changed=True,
        inputs=_paths(args, "--inputs", args.inputs),
        outputs=_paths(args, "--outputs", args.outputs),
    )


def _paths(
    args: argparse.Namespace, flag: str, patterns: list[str] | None
) -> Callable[[str], list[str]] | None:
    from drmaapool.cli.map.placeholders import fill, mark

    if not patterns:
        return None
    if "" in patterns:
        raise ConfigError(f"{flag} needs a path, such as {args.placeholder}.")
    marked = [mark(pattern, args.placeholder, parts=True) for pattern in patterns]
    for pattern, with_parts in zip(patterns, marked, strict=True):
        if with_parts != mark(pattern, args.placeholder, parts=args.path_placeholders):
            raise ConfigError(f"{flag} {pattern!r} needs --path-placeholders.")
    return lambda item: [fill(each, item) for each in marked]


def _check_options(given: dict[str, Any]) -> None:
    """Raise what a pool would for its settings, without asking a batch system or a site."""
    from drmaapool.backends.registry import INLINE, named
    from drmaapool.config.options import load_options

    options = load_options(given, for_pool=True)
    if isinstance(options.backend, str) and options.backend != INLINE and not options.ssh:
        named(options.backend)


def _dry_run(command: Command, items: list[str], checkpoint: drmaapool.Checkpoint | None) -> None:
    from drmaapool.cli.map.output import print_commands

    stored: Counter[str] = Counter()
    if checkpoint and os.path.exists(os.path.expanduser(checkpoint.path)):
        stored.update(item for item, _ in checkpoint.results(items))
    waiting = []
    for item in items:
        if stored[item]:
            stored[item] -= 1
        else:
            waiting.append(item)
    print_commands(map(command.shown, waiting))
    print(f"drmaapool: {len(waiting):,} of {len(items):,} items would run", file=sys.stderr)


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


def _with_those_ready(
    first: Outcome, outcomes: IMapIterator[tuple[bytes, bytes]]
) -> Iterator[Outcome]:
    """The outcomes that need no waiting for, so that output is flushed only before a wait."""
    import multiprocessing

    yield first
    with contextlib.suppress(multiprocessing.TimeoutError, StopIteration):
        for _ in range(_MOST_AT_ONCE):
            yield outcomes.next(timeout=0)
