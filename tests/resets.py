"""Resetting this process's own TCP connections, as a firewall would."""

import ctypes
import socket

import psutil

_LIBC = ctypes.CDLL(None)


def connections(port, *, own_end="laddr", internal=False):
    """This process's connections at or to a port; unless ``internal``, those to other processes."""
    process = psutil.Process()
    found = (getattr(process, "net_connections", None) or process.connections)("tcp")
    found = [each for each in found if each.status == psutil.CONN_ESTABLISHED]
    ours = {each.laddr for each in found}
    return [
        each
        for each in found
        if getattr(each, own_end).port == port and (internal or each.raddr not in ours)
    ]


def reset(connection):
    """Linux answers a `connect` to no address by sending a reset and failing the socket."""
    nowhere = socket.AF_UNSPEC.to_bytes(16, "little")
    _LIBC.connect(connection.fd, nowhere, len(nowhere))


def port_of(address):
    return int(address.rpartition(":")[2])
