"""dask's TLS settings, with sockets whose failure does not spread to the others.

From OpenSSL 3.4 on, as in conda's Pythons, a connection that is reset leaves an error in its
thread's queue. Python does not clear that queue, and so reports the error for every connection
that is read next: one dead job would cut all the others off.
"""

from __future__ import annotations

import contextlib
import ssl
import weakref
from collections.abc import Callable
from typing import Any

import distributed

_SCRATCH = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class _Socket(ssl.SSLSocket):
    def close(self) -> None:
        # tornado closes a socket that has failed before it turns to any other.
        try:
            super().close()
        finally:
            # There is no call that clears the queue, but this one does so as it fails.
            with contextlib.suppress(ssl.SSLError):
                _SCRATCH.set_ciphers("no such cipher")


class Security(distributed.Security):
    """What every scheduler, worker and client of a cluster is given."""

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return self._arguments(super().get_connection_args, role)

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return self._arguments(super().get_listen_args, role)

    def _arguments(self, make: Callable[[str], dict[str, Any]], role: str) -> dict[str, Any]:
        """Read the keys only once: their files may be gone when a job connects again."""
        made, key = _ARGUMENTS.setdefault(self, {}), (make.__name__, role)
        if key not in made:
            made[key] = make(role)
            if context := made[key].get("ssl_context"):
                context.sslsocket_class = _Socket
        return dict(made[key])


# Not an attribute, since a `Security` is pickled and a context cannot be.
_ARGUMENTS: weakref.WeakKeyDictionary[Security, dict[tuple[str, str], dict[str, Any]]] = (
    weakref.WeakKeyDictionary()
)
