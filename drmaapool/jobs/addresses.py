"""Where the driver listens, and which addresses it offers to workers."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import random
import socket
import urllib.parse
from collections.abc import Iterator
from typing import NamedTuple

from drmaapool.config.options import Options
from drmaapool.errors import ConfigError

LOOPBACK = "127.0.0.1"
# Interfaces that lead to containers on this host, and so are tried last.
_BRIDGES = ("docker", "virbr", "br-", "cni", "podman")


class ListenHosts(NamedTuple):
    """The addresses to listen on, likeliest first, and a name to offer before them."""

    addresses: list[str]
    name: str | None = None


def _interfaces() -> dict[str, list[str]]:
    """The usable addresses of each interface that is up: IPv4, or else IPv6."""
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        v4 = [entry.address for entry in entries if entry.family == socket.AF_INET]
        v6 = [e.address for e in entries if e.family == socket.AF_INET6 and "%" not in e.address]
        if name in up and (v4 or v6):
            found[name] = v4 or v6
    return found


def _every_address() -> list[str]:
    interfaces = sorted(_interfaces().items(), key=lambda pair: pair[0].startswith(_BRIDGES))
    addresses = [address for _, found in interfaces for address in found]
    outward = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
    return [*dict.fromkeys(outward), LOOPBACK]


def listen_hosts(options: Options, *, loopback_only: bool) -> ListenHosts:
    """Read ``host`` and ``interface``. With neither, the driver listens on every interface."""
    if loopback_only or options.host == "localhost":
        return ListenHosts([LOOPBACK])
    if options.interface:
        interfaces = _interfaces()
        if options.interface not in interfaces:
            raise ConfigError(
                f"This host has no working interface {options.interface!r}. It has: "
                f"{', '.join(interfaces)}. Without `interface`, workers find their own way."
            )
        return ListenHosts(interfaces[options.interface])
    try:
        address = ipaddress.ip_address(options.host or "0.0.0.0")
    except ValueError:
        # A name may resolve to loopback here, and to the right address on the nodes.
        return ListenHosts(_every_address(), options.host)
    if address.is_unspecified:
        return ListenHosts(_every_address())
    try:
        bind(str(address), 0).close()
    except OSError:
        raise ConfigError(
            f"host={options.host!r} is not an address of this host, which has: "
            f"{', '.join(_every_address())}. Without `host`, workers find their own way."
        ) from None
    return ListenHosts([str(address)])


def node_addresses(interface: str | None, driver: list[str]) -> list[str]:
    """Where a job listens for its other nodes: on ``interface``, or else toward the driver.

    Args:
        driver: The URLs at which the driver listens.
    """
    if found := _interfaces().get(interface or ""):
        return found
    found = []
    for url in driver:
        # The list may start with a name, and a node has no route to some of the addresses.
        with contextlib.suppress(ValueError, OSError):
            address = ipaddress.ip_address(urllib.parse.urlsplit(url).hostname or "")
            family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((str(address), 1))  # It sends nothing, and only chooses the route.
                found.append(probe.getsockname()[0])
    outward = [address for address in found if not ipaddress.ip_address(address).is_loopback]
    return list(dict.fromkeys(outward or found)) or _every_address()


def bind(address: str, port: int) -> socket.socket:
    """A socket that listens there."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family)


def free_ports(addresses: list[str], ports: range | None) -> Iterator[int]:
    """Ports that were just now free on all of ``addresses``. Raises when they run out."""
    # In random order, so that drivers which start together don't race for the first.
    for port in random.Random().sample(ports, len(ports)) if ports else [0] * 20:
        try:
            with contextlib.ExitStack() as bound:
                for address in addresses:
                    port = bound.enter_context(bind(address, port)).getsockname()[1]
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
        else:
            yield port
    span = f" from {ports[0]} to {ports[-1]}" if ports else ""
    raise ConfigError(f"No port{span} is free on this host. Give `port` a wider range.")
