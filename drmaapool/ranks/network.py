"""The connections between a launch's coordinator and its ranks' supervisors."""

from __future__ import annotations

import contextlib
import socket
import ssl
import time
from collections.abc import Mapping
from typing import Any

from drmaapool.jobs.addresses import bind, free_ports
from drmaapool.ranks.spec import LaunchSpec

_CONNECT_SECONDS = 30.0
_ONE_ADDRESS_SECONDS = 4.0
# The coordinator may be shaking hands with thousands of other ranks.
_HANDSHAKE_SECONDS = 120.0


def listen(addresses: list[str], ports: range | None) -> list[socket.socket]:
    """A listener on each address, all at one port. Raises `ConfigError` if none is free."""
    candidates = free_ports(addresses, ports)
    while True:
        port = next(candidates)
        # Another process may have taken the port since.
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            listeners = [undo.enter_context(bind(address, port)) for address in addresses]
            undo.pop_all()
            return listeners


def tls_context(security: Mapping[str, Any], *, listening: bool) -> ssl.SSLContext | None:
    """Mutual TLS with the keys of the pool's workers; ``None`` if the pool has no TLS.

    dask would make the same context, but importing it takes each rank a second.
    """
    if not security["require_encryption"]:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if listening else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(security["tls_ca_file"])
    context.load_cert_chain(security["tls_worker_cert"], security.get("tls_worker_key"))
    if ciphers := security.get("tls_ciphers"):
        context.set_ciphers(ciphers)
    if lowest := security.get("tls_min_version"):
        context.minimum_version = ssl.TLSVersion(lowest)
    if highest := security.get("tls_max_version"):
        context.maximum_version = ssl.TLSVersion(highest)
    return context


def call_coordinator(spec: LaunchSpec) -> socket.socket:
    """Connect to the first of its addresses that answers with the pool's certificate."""
    context = tls_context(spec.security, listening=False)
    deadline = time.monotonic() + _CONNECT_SECONDS
    problems: dict[str, OSError] = {}
    addresses = spec.addresses
    while addresses and time.monotonic() < deadline:
        for address in addresses:
            try:
                connection = socket.create_connection((address, spec.port), _ONE_ADDRESS_SECONDS)
                connection.settimeout(_HANDSHAKE_SECONDS)
                connection = context.wrap_socket(connection) if context else connection
            except OSError as error:
                problems[address] = error
            else:
                connection.settimeout(None)
                keep_alive(connection)
                return connection
        addresses = [each for each in addresses if isinstance(problems[each], TimeoutError)]
    raise ConnectionError("; ".join(f"{at}, port {spec.port}: {p}" for at, p in problems.items()))


def keep_alive(connection: socket.socket) -> None:
    """Have the kernel break the connection about a minute after the other node has died."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
