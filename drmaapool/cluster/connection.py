"""The file through which another process finds a cluster and its keys."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from dataclasses import asdict
from typing import Any

from distributed import Client
from distributed.comm import get_address_host, get_address_host_port

from drmaapool.config.options import load_options
from drmaapool.errors import ConfigError
from drmaapool.jobs.addresses import LOOPBACK
from drmaapool.jobs.folder import find_private
from drmaapool.jobs.spec import CONTACT_FILE, Contact
from drmaapool.protocol.security import Security
from drmaapool.system.files import write_atomically
from drmaapool.system.ownership import exposure, exposure_of_open

_FORMAT = "drmaapool-connection"
_VERSION = 1
_CONNECT_SECONDS = 4.0


def _text(contact: Contact) -> str:
    return json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(contact)}, indent=2) + "\n"


def write_file(path: str, contact: Contact) -> None:
    """Write the file whole, and never for a moment readable by others."""
    try:
        write_atomically(path, _text(contact))
    except OSError as error:
        raise ConfigError(f"Cannot write the connection file {path}: {error.strerror}.") from None


def remove_file(path: str, contact: Contact) -> None:
    """Remove the file, unless another cluster has since written its own there."""
    with contextlib.suppress(OSError, UnicodeError), open(path, encoding="utf-8") as file:
        if file.read() == _text(contact):
            os.unlink(path)


def connect(path: str | os.PathLike[str], **client_options: Any) -> Client:
    """Connect to a cluster that another process holds.

    Args:
        path: A file that `Cluster.write_connection_file` wrote, or the ``scheduler_address``
            of one of your clusters in ``shared_dir``.
        client_options: Passed on to dask's ``Client``.

    Raises:
        ConfigError: There is no such file or cluster, the file is not a connection file, or
            another user could have written it or replaced the keys.
        ConnectionError: The cluster has closed, or cannot be reached from this host.
    """
    path = os.path.expanduser(path)
    contact = _look_up(path) if path.startswith(("tls://", "tcp://")) else _read(path)
    keys = contact.security.get("tls_ca_file")
    if keys and not os.access(keys, os.R_OK):
        raise ConnectionError(
            f"Cannot read the keys of the cluster in {path}. It has closed, or this host does not "
            f"share {os.path.dirname(keys)}."
        )
    if keys and (why := exposure(keys)):
        raise ConfigError(
            f"The keys of the cluster in {path} could be another user's, since {why}. "
            "If the cluster has closed, remove that file."
        )
    options = {"security": Security(**contact.security), **client_options}
    return Client(_reachable_address(contact), **options)


def _read(path: str) -> Contact:
    try:
        with open(path, encoding="utf-8") as file:
            why = exposure_of_open(file.fileno(), path)
            fields = None if why else json.load(file)
    except OSError as error:
        raise ConfigError(
            f"Cannot read the connection file {path}: {error.strerror}. "
            "`cluster.write_connection_file(path)` writes one, and `close` removes it."
        ) from None
    except ValueError:
        fields = None
    if why:
        raise ConfigError(
            f"The connection file could lead to another user's cluster, since {why}. "
            "Write it again with `cluster.write_connection_file(path)`."
        )
    if isinstance(fields, dict) and fields.get("format") == _FORMAT:
        if fields.get("version") != _VERSION:
            raise ConfigError(
                f"{path} is a connection file of version {fields.get('version')!r}, and this "
                f"drmaapool reads version {_VERSION}. Use the same drmaapool in both processes."
            )
        with contextlib.suppress(KeyError, TypeError, ValueError):
            return Contact(list(fields["addresses"]), fields["hostname"], dict(fields["security"]))
    raise ConfigError(
        f"{path} is not a connection file. `cluster.write_connection_file(path)` writes one."
    )


def _look_up(address: str) -> Contact:
    shared = load_options({}, for_pool=False).shared_dir
    # Newest first: a driver that was killed may have had the same port.
    for folder in map(os.path.dirname, reversed(find_private(shared, f"*/{CONTACT_FILE}"))):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            contact = Contact.read(folder)
            if contact and address in contact.addresses:
                return contact
    raise ConfigError(
        f"No cluster in {shared} has the address {address}. If it has another `shared_dir`, "
        "set DRMAAPOOL_SHARED_DIR, or use `cluster.write_connection_file(path)`."
    )


def find_keys(address: str) -> Security | None:
    """The keys of the user's own `Cluster` that has this address, if there is one."""
    with contextlib.suppress(ConfigError):
        return Security(**_look_up(address).security)
    return None


def _reachable_address(contact: Contact) -> str:
    """The first of the scheduler's addresses that answers from this host."""
    loopback = [each for each in contact.addresses if get_address_host(each) == LOOPBACK]
    others = [each for each in contact.addresses if each not in loopback]
    same_host = socket.gethostname() == contact.hostname
    problems = []
    for address in loopback + others if same_host else others or loopback:
        try:
            socket.create_connection(get_address_host_port(address), _CONNECT_SECONDS).close()
        except OSError as error:
            problems.append(f"\n  {address}: {error.strerror or 'no answer'}")
        else:
            return address
    raise ConnectionError(
        f"The cluster on {contact.hostname} has closed, or cannot be reached from here. "
        f"Tried:{''.join(problems)}"
    )
