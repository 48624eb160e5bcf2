"""What one ssh connection runs at the site: it starts the site's process, or joins it.

The site is a process of its own, so that it outlasts a connection.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import socket
import struct
import threading
from typing import Any, NamedTuple, NoReturn

from drmaapool.errors import Error
from drmaapool.ssh.bootstrap import INCOMING, OUTGOING
from drmaapool.ssh.calls import answer, portable
from drmaapool.ssh.site_socket import DRIVER_DIED, GREETING, is_same_user
from drmaapool.system.files import write_all
from drmaapool.system.framing import MessageSocket

_CHUNK = 256 * 1024


class SiteAddress(NamedTuple):
    """Where a site listens. ``goodbye`` ends the input of a connection whose driver has died."""

    host: str
    socket: str
    goodbye: str


class SiteGone(Error):
    """The site's process has ended."""


def start_site(service: str, setup: bytes, timeout: float) -> tuple[SiteAddress, Any]:
    """Start the site's process. Return its address and its service's greeting."""
    name = f"\0drmaapool-{secrets.token_hex(8)}"
    ours, theirs = map(MessageSocket, socket.socketpair())
    starter, held_until_exit = os.pipe()
    if os.fork() == 0:
        try:
            os.setsid()
            for descriptor in (INCOMING, OUTGOING, held_until_exit):
                os.close(descriptor)
            ours.close()
            from drmaapool.ssh.server import run

            run(name, service, setup, timeout, lambda hello: theirs.send((hello, None)), starter)
        except BaseException as error:
            theirs.send((None, portable(error)))
        finally:
            os._exit(0)
    theirs.close()
    with contextlib.closing(ours):
        try:
            greeting, failure = ours.receive()
        except EOFError:
            raise Error(
                f"The site's process on {socket.gethostname()} died at its start."
            ) from None
    if failure is not None:
        raise failure
    return SiteAddress(socket.gethostname(), name, secrets.token_hex(16)), greeting


def join_site(address: SiteAddress, received: int) -> NoReturn:
    """Answer with the site's greeting, and then pass bytes both ways until either end closes."""
    if address.host != socket.gethostname():
        raise Error(
            f"ssh has reached {socket.gethostname()}, and the site runs on {address.host}. "
            "Where a name stands for several login nodes, give `ssh` one of them."
        )
    try:
        site = _connect(address, received)
        answer(GREETING.unpack(site.recv(GREETING.size, socket.MSG_WAITALL)))
    except (OSError, struct.error):
        raise SiteGone from None
    threading.Thread(target=_to_site, args=(address, site), daemon=True).start()
    to_driver = threading.Thread(target=_to_driver, args=(site,), daemon=True)
    to_driver.start()
    poller = select.poll()
    poller.register(site, select.POLLHUP)
    poller.poll()
    to_driver.join(10)  # On a dead connection, a write may wait for a long time.
    os._exit(0)


def _connect(address: SiteAddress, received: int) -> socket.socket:
    site = socket.socket(socket.AF_UNIX)
    site.connect(address.socket)
    if not is_same_user(site):
        raise ConnectionRefusedError
    site.sendall(GREETING.pack(received, 0))
    return site


def _to_site(address: SiteAddress, site: socket.socket) -> None:
    goodbye, tail = address.goodbye.encode(), b""
    with contextlib.suppress(OSError):
        while data := os.read(INCOMING, _CHUNK):
            if (tail := (tail + data[-len(goodbye) :])[-len(goodbye) :]) == goodbye:
                _connect(address, DRIVER_DIED).close()
                break
            site.sendall(data)
    os._exit(0)


def _to_driver(site: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := site.recv(_CHUNK):
            write_all(lambda rest: os.write(OUTGOING, rest), data)
