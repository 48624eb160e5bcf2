"""The panel's controls for the number of workers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ipywidgets

from drmaapool.display import StatusSource
from drmaapool.errors import ConfigError
from drmaapool.limits import check_kept
from drmaapool.notebook.markup import tag
from drmaapool.notebook.widgets import button, controls
from drmaapool.status import Status
from drmaapool.units import parse_count

_PROPOSED_MAXIMUM = 32


class _Number:
    """A box that follows the pool or cluster, but keeps what was typed until the bounds change."""

    def __init__(self, tooltip: str) -> None:
        self.box = ipywidgets.BoundedIntText(max=10**9, tooltip=tooltip, continuous_update=True)
        self._proposed = 0

    def propose(self, value: int, *, insist: bool) -> None:
        if insist or self.box.value == self._proposed:
            self.box.value = self._proposed = value


class Sizing:
    """Scale and Adapt, with their numbers.

    Attributes:
        groups: The widgets to show.
        buttons: The two among them.
    """

    def __init__(self, source: Callable[[], StatusSource], notice: Any) -> None:
        self._source = source
        self._bounds: tuple[int, float] | None = None
        self._range = (0, _PROPOSED_MAXIMUM)
        self._count = _Number("Workers")
        self._minimum = _Number("Fewest workers")
        self._maximum = _Number("Most workers")
        scale = button("Scale", "Keep this many workers", self._scale, notice)
        adapt = button("Adapt", "Follow the work, between these numbers", self._adapt, notice)
        workers, to = (ipywidgets.HTML(tag("span.dim", word)) for word in ("Workers", "to"))
        self.buttons = [scale, adapt]
        self.groups = [
            controls(workers, self._count.box, scale),
            controls(self._minimum.box, to, self._maximum.box, adapt),
        ]

    def follow(self, status: Status) -> None:
        least, most = bounds = status.min_workers, status.size
        changed, self._bounds = bounds != self._bounds, bounds
        if least == most or math.isinf(most):
            self._range = (self._range[0] if least == most else least, max(least, self._range[1]))
        else:
            self._range = (least, int(most))
        count = least if least == most else max(least, status.workers, 1)
        self._count.propose(count, insist=changed)
        self._minimum.propose(self._range[0], insist=changed)
        self._maximum.propose(self._range[1], insist=changed)

    def _scale(self) -> None:
        source, count = self._source(), self._count.box.value
        if source.set_bounds:
            source.set_bounds(check_kept(count), count or int(source.status().size))
        elif source.is_pool and count:
            # A pool's own `scale` sets only its floor.
            source.cluster().adapt(minimum=count, maximum=count)
        else:
            source.cluster().scale(count)

    def _adapt(self) -> None:
        least, most = self._minimum.box.value, self._maximum.box.value
        if least > most:
            raise ConfigError(f"The fewest workers ({least}) cannot exceed the most ({most}).")
        if set_bounds := self._source().set_bounds:
            set_bounds(check_kept(least), parse_count(most, "maximum"))
        else:
            self._source().cluster().adapt(minimum=least, maximum=most)
