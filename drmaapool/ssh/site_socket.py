"""The Unix socket on which a site's process listens. It has no file, so none can be left."""

from __future__ import annotations

import os
import socket
import struct

GREETING = struct.Struct("!qd")
"""How many packets an end has received, or `DRIVER_DIED`, and that end's monotonic clock."""

DRIVER_DIED = -1


def is_same_user(connection: socket.socket) -> bool:
    """Any user can connect to such a socket, or take its name once it is free."""
    option = vars(socket)["SO_PEERCRED"]  # A site is Linux, but a Mac imports this module too.
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, option, 12))
    return bool(user == os.geteuid())
