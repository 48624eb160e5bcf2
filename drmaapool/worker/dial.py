"""Finding the one among the driver's addresses that answers with its certificate."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import random
import socket
import time
from typing import Any

from distributed.comm import Comm, connect, get_address_host_port

from drmaapool.worker.spec import Contact

_STAGGER = 0.25
_CONNECT_SECONDS = 4.0
_NO_ANSWER_SECONDS = 8.0
# A driver that accepts connections and then says nothing is alive, but stopped or busy.
_PATIENCE_SECONDS = 600.0


class DriverUnreachable(Exception):
    """Nothing answered. The text lists what was tried."""


async def read_contact(folder: str) -> Contact:
    """Wait for the driver, which submits jobs before its scheduler is up."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < 120:
        contact = Contact.read(folder)
        if contact is not None:
            return contact
        await asyncio.sleep(min(1.0, 0.005 + waited / 20))
    raise DriverUnreachable(f"The driver never wrote its address in {folder}.")


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(get_address_host_port(address)[0]).is_loopback
    except ValueError:
        return False


async def dial(contact: Contact, folder: str, node: str, **arguments: Any) -> tuple[str, Comm]:
    """Return the address that works from this node, and a connection to it."""
    loopback = [address for address in contact.addresses if _is_loopback(address)]
    others = [address for address in contact.addresses if address not in loopback]
    rounds = (
        [loopback, others] if socket.gethostname() == contact.hostname else [others or loopback]
    )
    problems: dict[str, str] = {}
    began = time.monotonic()
    while True:
        for addresses in rounds:
            found = await _race(addresses, problems, arguments)
            if found is not None:
                return found
        if time.monotonic() - began > _NO_ANSWER_SECONDS or not os.path.isdir(folder):
            break
        await asyncio.sleep(random.uniform(0.5, 1.5))
    tried = "".join(f"\n  {address}: {problem}" for address, problem in problems.items())
    raise DriverUnreachable(
        f"Cannot connect from {node} to the driver on {contact.hostname}. Tried:{tried}\n"
        "If a firewall is in the way, give `port` a range that is open, or run the driver as a job."
    )


async def _race(
    addresses: list[str], problems: dict[str, str], arguments: dict[str, Any]
) -> tuple[str, Comm] | None:
    async def attempt(rank: int, address: str) -> tuple[str, Comm] | None:
        await asyncio.sleep(rank * _STAGGER)
        try:
            # dask's connect retries a refusal until its time is up, and hides the cause.
            knock = asyncio.open_connection(*get_address_host_port(address))
            (await asyncio.wait_for(knock, _CONNECT_SECONDS))[1].close()
            call = connect(address, timeout=_PATIENCE_SECONDS, **arguments)
            return address, await asyncio.wait_for(call, _PATIENCE_SECONDS)
        except (asyncio.TimeoutError, TimeoutError):
            problems[address] = "no answer"
        except Exception as error:
            errno = getattr(error, "errno", None) or 0
            problems[address] = os.strerror(errno) if errno > 0 else str(error.__cause__ or error)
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
