"""Finding the one among the driver's addresses that answers with its certificate."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import random
import socket
import ssl
import time
from typing import Any

from distributed.comm import Comm, connect, get_address_host_port

from drmaapool.jobs.spec import Contact
from drmaapool.system.polling import wait_until_async

# Each address is first tried this many seconds after the one before it.
_STAGGER = 0.25
_CONNECT_SECONDS = 4.0
_NO_ANSWER_SECONDS = 8.0
# After a break, a refusal may come from a firewall that is being reloaded.
_REFUSED_SECONDS = 10.0
_HANDSHAKE_SECONDS = 30.0
# A driver that accepts connections and then says nothing is alive, but stopped or busy.
_SILENT_DRIVER_SECONDS = 600.0
# OpenSSL's codes for "not yet valid" and "expired".
_CERTIFICATE_DATES = (9, 10)


class DriverUnreachable(Exception):
    """Nothing answered. The text lists what was tried."""


async def read_contact(folder: str) -> Contact:
    """Wait for the driver, which submits jobs before its scheduler is up."""
    try:
        if contact := await wait_until_async(lambda: Contact.read(folder), 120, longest=1):
            return contact
    except FileNotFoundError:
        raise DriverUnreachable("The driver has closed.") from None
    raise DriverUnreachable(f"The driver never wrote its address in {folder}.")


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(get_address_host_port(address)[0]).is_loopback
    except ValueError:
        return False


async def dial(contact: Contact, node: str, **arguments: Any) -> tuple[str, Comm]:
    """Return the address that works from this node, and a connection to it."""
    loopback = [address for address in contact.addresses if _is_loopback(address)]
    others = [address for address in contact.addresses if address not in loopback]
    same_host = socket.gethostname() == contact.hostname
    problems: dict[str, str] = {}
    for addresses in [loopback, others] if same_host else [others or loopback]:
        problems |= dict.fromkeys(addresses, "")
        if found := await _first_to_answer(addresses, problems, arguments):
            return found
    tried = "".join(f"\n  {address}: {problem}" for address, problem in problems.items())
    advice = (
        "If the driver still runs, a firewall may be in the way: "
        "give `port` a range that is open, or run the driver as a job."
        if others or same_host
        else "The driver listens on loopback only: leave out `host` and `interface`."
    )
    raise DriverUnreachable(
        f"Cannot connect from {node} to the driver on {contact.hostname}. Tried:{tried}\n{advice}"
    )


async def redial(address: str, arguments: dict[str, Any], timeout: float) -> Comm:
    """Connect again to an address that has worked. It may be out of reach for ``timeout`` s."""
    try:
        return await _connect(address, arguments, timeout, min(timeout, _REFUSED_SECONDS))
    except (OSError, asyncio.TimeoutError) as error:
        raise ConnectionError(_describe(error)) from None


async def _first_to_answer(
    addresses: list[str], problems: dict[str, str], arguments: dict[str, Any]
) -> tuple[str, Comm] | None:
    async def attempt(rank: int, address: str) -> tuple[str, Comm] | None:
        await asyncio.sleep(rank * _STAGGER)
        try:
            return address, await _connect(address, arguments, _NO_ANSWER_SECONDS)
        except (OSError, asyncio.TimeoutError) as error:
            problems[address] = _describe(error)
            return None

    attempts = [asyncio.ensure_future(attempt(*pair)) for pair in enumerate(addresses)]
    try:
        for outcome in asyncio.as_completed(attempts):
            if found := await outcome:
                return found
        return None
    finally:
        for task in attempts:
            task.cancel()


async def _connect(
    address: str, arguments: dict[str, Any], timeout: float, refused_timeout: float = 0
) -> Comm:
    """Connect to one address, and try again for as long as its failure may pass.

    A refusal is final by default, since the driver listens before it writes its addresses.
    """
    began = time.monotonic()
    while True:
        limit = timeout
        try:
            if address.startswith(("tcp://", "tls://")):
                await _probe(address, arguments.get("ssl_context"))
            limit = _SILENT_DRIVER_SECONDS
            call = connect(address, timeout=_HANDSHAKE_SECONDS, **arguments)
            comm: Comm = await asyncio.wait_for(call, _HANDSHAKE_SECONDS)
            return comm
        except ssl.SSLCertVerificationError:
            raise
        except (OSError, asyncio.TimeoutError) as error:
            if isinstance(error, ConnectionRefusedError):
                limit = refused_timeout
            if time.monotonic() - began >= limit:
                raise
        await asyncio.sleep(random.uniform(0.5, 1.5))


async def _probe(address: str, context: ssl.SSLContext | None) -> None:
    """Try TCP and TLS, to learn why they fail. dask's ``connect`` retries, and hides the cause."""
    loop = asyncio.get_running_loop()
    opening = loop.create_connection(asyncio.Protocol, *get_address_host_port(address))
    transport, protocol = await asyncio.wait_for(opening, _CONNECT_SECONDS)
    note = f"drmaapool: waiting for {address}, which took the call but is silent"
    reminder = loop.call_later(_NO_ANSWER_SECONDS, lambda: print(note, flush=True))
    try:
        if context is not None and address.startswith("tls://"):
            await loop.start_tls(
                transport, protocol, context, ssl_handshake_timeout=_SILENT_DRIVER_SECONDS
            )
    finally:
        reminder.cancel()
        transport.abort()


def _describe(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _CERTIFICATE_DATES:
            return f"{error.verify_message}; this node's clock says {time.asctime()}"
        return "something else answers there, with another certificate"
    if isinstance(error, ssl.SSLError):
        return f"something else answers there ({error.reason})"
    if isinstance(error, socket.gaierror):
        return str(error.strerror)
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if isinstance(error, ConnectionResetError):
        return "something took the call and hung up"
    return str(error) or "no answer"
