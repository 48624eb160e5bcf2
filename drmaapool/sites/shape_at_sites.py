"""A call's shape in a pool whose sites each have their own options."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from drmaapool.errors import ConfigError, Error
from drmaapool.needs import Resources
from drmaapool.units import Size, format_duration


class ShapeAtSites(Resources):
    """Stands where a pool with one site has a shape. Its own fields say nothing.

    Args:
        shapes: By name, those of the sites that may run the call.
        unfit: Why each other site may not.
        walltimes: The option ``walltime`` of each site.
    """

    def __init__(
        self,
        shapes: Mapping[str, Resources],
        unfit: Mapping[str, Error],
        walltimes: Mapping[str, float | None],
    ) -> None:
        super().__init__()
        self.shapes, self.unfit, self._walltimes = shapes, unfit, walltimes
        self._hash = hash(tuple(shapes.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeAtSites) and self.shapes == other.shapes

    def __repr__(self) -> str:
        return ", ".join(f"{shape!r} at {site}" for site, shape in self.shapes.items())

    def without(self, site: str, walltime: float) -> ShapeAtSites | None:
        """For an item that is too long for this walltime at ``site``, if another may allow more."""
        longer = {
            name: shape
            for name, shape in self.shapes.items()
            if name != site and (self._walltimes[name] or math.inf) > walltime
        }
        why = ConfigError(f"An item needs more than a walltime of {format_duration(walltime)}.")
        unfit = {**dict.fromkeys(self.shapes.keys() - longer.keys(), why), **self.unfit}
        return ShapeAtSites(longer, unfit, self._walltimes) if longer else None


def shape_at(shape: Resources, site: str) -> Resources:
    """What a call of this shape asks of a site. The only site of a pool has no name."""
    return shape.shapes[site] if isinstance(shape, ShapeAtSites) else shape


def with_memory(shape: Resources, memory: Size) -> Resources:
    """The shape, with at least so much memory at every site."""
    if not isinstance(shape, ShapeAtSites):
        return dataclasses.replace(shape, memory=max(memory, shape.memory or memory))
    shapes = {site: with_memory(own, memory) for site, own in shape.shapes.items()}
    return ShapeAtSites(shapes, shape.unfit, shape._walltimes)


def elsewhere(shape: Resources, site: str, walltime: float) -> Resources | None:
    """The shape for an item that cannot fit in ``walltime`` at ``site``, if there is one."""
    return shape.without(site, walltime) if isinstance(shape, ShapeAtSites) else None
