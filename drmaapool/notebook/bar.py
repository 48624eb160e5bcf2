"""A map's progress bar in a notebook."""

from __future__ import annotations

import ipywidgets

from drmaapool.notebook import overview
from drmaapool.notebook.cells import cells
from drmaapool.notebook.output import WidgetOutput
from drmaapool.status import MapStatus, describe_map


class Bar:
    """Shown in the cell that started the map, whatever the kernel has done since."""

    def __init__(self, counts: MapStatus) -> None:
        picture = overview.bar(counts, "")
        self._widget = ipywidgets.HTML(picture)
        request = cells().request_at(counts.started)
        self._output = WidgetOutput(self._widget, picture, describe_map(counts), request)

    def draw(self, counts: MapStatus, jobs: str) -> None:
        self._widget.value = picture = overview.bar(counts, jobs)
        self._output.update(picture)

    def close(self, counts: MapStatus) -> None:
        # A page that was reloaded cannot be told to replace an output, and keeps the widget.
        self._widget.value = picture = overview.bar(counts, "")
        self._output.replace(picture, describe_map(counts))
