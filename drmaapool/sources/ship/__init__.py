"""The option `ship`: further modules, files and folders, from the driver's disk to a job's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from drmaapool.sources.ship.pack import Shipment


def read_shipment(entries: Sequence[str]) -> Shipment | None:
    """What these entries name; ``None`` if there are none. Raises `ConfigError`."""
    if not entries:
        return None
    from drmaapool.sources.ship.pack import Shipment

    return Shipment(entries)
