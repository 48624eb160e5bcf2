"""The dashboard's address for a browser that reaches this host only through Jupyter's server."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
from pathlib import Path
from urllib.parse import urlsplit

from drmaapool.display import in_notebook


def through_proxy(link: str) -> str:
    """A link to loopback as jupyter-server-proxy serves it, where that is the way to go.

    The server's packages may not be the kernel's. But a server under a base URL, as on JupyterHub
    and Open OnDemand, is on another machine than the browser, and has no other way to offer.
    """
    address = urlsplit(link)
    if address.hostname != "127.0.0.1" or not in_notebook():
        return link
    base = _base_url()
    if base == "/" and not importlib.util.find_spec("jupyter_server_proxy"):
        return link
    return f"{base}proxy/{address.port}{address.path}" if base else link


def _base_url() -> str:
    """That of the server which started this kernel; empty if none did."""
    from jupyter_core.paths import jupyter_runtime_dir

    record = Path(jupyter_runtime_dir(), f"jpserver-{os.environ.get('JPY_PARENT_PID')}.json")
    with contextlib.suppress(OSError, ValueError, KeyError):
        return str(json.loads(record.read_bytes())["base_url"])
    return os.environ.get("JUPYTERHUB_SERVICE_PREFIX", "")
