"""Where a command does its work: on this machine, or on the login node that `ssh` names."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from drmaapool.cli.flags import options_from
from drmaapool.config.options import Options, load_options, options_at_site
from drmaapool.config.parsers import parse_folder
from drmaapool.config.site_options import shared_dir_here
from drmaapool.errors import Error
from drmaapool.ssh import packages
from drmaapool.ssh.calls import answer, interrupted_by_hang_up
from drmaapool.ssh.login import Login, log_in

P = ParamSpec("P")
T = TypeVar("T")


class _Printed(NamedTuple):
    stream: str
    text: str


class Place:
    """This machine or a login node. The first call logs in, and later ones use that login."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._login: Login | None = None

    def call(
        self, function: Callable[Concatenate[Options, P], T], /, *arguments: P.args, **_: P.kwargs
    ) -> T:
        """Call one of drmaapool's functions there, with the options as they hold there first.

        What it prints is printed here.
        """
        if self.options.ssh is None:
            return function(self.options, *arguments, **_)
        if self._login is None:
            packages.check(self.options.ssh, self.describe(), used=())
        assert self._login is not None
        settings = self.options.for_site(), self.options.at_site
        reply = self._login.call(f"{__name__}:serve", *settings, function, arguments, patience=None)
        while isinstance(reply, _Printed):
            print(reply.text, end="", file=getattr(sys, reply.stream), flush=True)
            reply = self._login.receive(None)
        return reply  # type: ignore[no-any-return]

    def describe(self, *, everything: bool = False) -> packages.Interpreter:
        """The login node's interpreter."""
        self._login = self._login or log_in(self.options)
        found: packages.Interpreter = self._login.call(f"{packages.__name__}:describe", everything)
        return found

    def close(self) -> None:
        if self._login is not None:
            self._login.close()
            self._login = None


def options_of(args: argparse.Namespace) -> Options:
    """With `sites`, their ``shared_dir`` is the one in which this machine has the whole pool."""
    given = options_from(args)
    options = load_options(given, for_pool=True)
    if not options.sites:
        return options
    flag = given.get("shared_dir")
    folder = parse_folder(flag, "--shared-dir") if flag else shared_dir_here(options)
    return dataclasses.replace(options, shared_dir=folder)


def place_of(args: argparse.Namespace) -> contextlib.closing[Place]:
    return contextlib.closing(Place(options_of(args)))


def at_each_site(sites: Mapping[str, Options], command: Callable[[Options], int]) -> int:
    """Run a command for each site, under its name, whatever becomes of the others."""
    status = 0
    for name, options in sites.items():
        print(f"\n== {name} ==", flush=True)
        try:
            status = max(status, command(options))
        except Error as error:
            sys.stdout.flush()
            print(f"drmaapool: {name}: {error}", file=sys.stderr)
            status = max(status, 1)
    return status


def serve(
    parsed: Mapping[str, Any],
    unparsed: Mapping[str, Any],
    function: Callable[..., T],
    arguments: tuple[Any, ...],
) -> T:
    """The login node's end of `Place.call`."""
    with (
        interrupted_by_hang_up(),
        contextlib.redirect_stdout(_Forwarder("stdout")),
        contextlib.redirect_stderr(_Forwarder("stderr")),
    ):
        return function(options_at_site(parsed, unparsed, for_pool=True), *arguments)


class _Forwarder(io.StringIO):
    _sending = threading.Lock()

    def __init__(self, stream: str) -> None:
        super().__init__()
        self._stream = stream

    def write(self, text: str) -> int:
        with self._sending, contextlib.suppress(OSError):
            answer(_Printed(self._stream, text))
        return len(text)
