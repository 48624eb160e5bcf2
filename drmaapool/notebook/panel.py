"""The live panel: an overview that redraws itself, with controls for the cluster's size."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import ipywidgets

from drmaapool.cluster.fleet import Fleet
from drmaapool.errors import ConfigError
from drmaapool.notebook import overview
from drmaapool.notebook.markup import tag
from drmaapool.notebook.subject import Subject, View
from drmaapool.notebook.widgets import button, card, errors_to, show, styled

_PAUSE = 0.5
# With very many jobs a redraw takes longer. It then comes less often, to leave the driver its CPU.
_MOST_CPU = 0.02
_PROPOSED_MAXIMUM = 32

_open: dict[Fleet, Panel] = {}


def panel_of(subject: Subject) -> Panel:
    """The one panel of a pool or cluster, however often that is shown."""
    panel = _open.get(subject.fleet)
    if panel is None:
        panel = _open[subject.fleet] = Panel(subject)
        # Not the kernel's event loop, which stands still while a cell waits for its map.
        threading.Thread(target=panel.follow, name="drmaapool-panel", daemon=True).start()
    return panel


class Panel:
    """The widgets that show one subject, until it closes.

    Attributes:
        widget: All of them, to display.
        on_close: Called, in the panel's thread, after the last redraw.
    """

    def __init__(self, subject: Subject) -> None:
        self.on_close: Callable[[], object] | None = None
        self._subject: Subject | None = subject
        view = subject.look()
        self._parts = [ipywidgets.HTML(part) for part in overview.parts(view)]
        self._notice = ipywidgets.HTML()
        least, most = view.bounds
        proposed = max(least, _PROPOSED_MAXIMUM) if least == most or math.isinf(most) else most
        self._count = _number(least or 1, "Workers")
        self._minimum = _number(0 if least == most else least, "Fewest workers")
        self._maximum = _number(int(proposed), "Most workers")
        self._link = styled(ipywidgets.HTML(), "end")
        self._dashboard = button("Dashboard", "Start dask's dashboard", self._start_dashboard)
        show(self._link, False)
        controls = [
            ipywidgets.HTML(tag("span.dim", "Workers")),
            self._count,
            button("Scale", "Keep this many workers", self._scale),
            styled(self._minimum, "apart"),
            ipywidgets.HTML(tag("span.dim", "to")),
            self._maximum,
            button("Adapt", "Follow the work, between these numbers of workers", self._adapt),
            styled(self._dashboard, "end"),
            self._link,
        ]
        self._controls = styled(ipywidgets.HBox(controls), "part", "controls")
        self.widget = card(*self._parts, self._controls, self._notice)

    def follow(self) -> None:
        """Redraw until the subject has closed, and then let go of it."""
        subject = self._subject
        assert subject is not None
        try:
            while True:
                began = time.thread_time()
                self._draw(view := subject.look())
                if view.phase == "closed":
                    break
                time.sleep(max(_PAUSE, (time.thread_time() - began) / _MOST_CPU))
        finally:
            # ipywidgets keeps every widget, and through the buttons this panel, for ever.
            self._subject = None
            del _open[subject.fleet]
        self._notice.value = ""
        if self.on_close is not None:
            self.on_close()

    def _draw(self, view: View) -> None:
        for widget, part in zip(self._parts, overview.parts(view), strict=True):
            widget.value = part  # Sent only if it differs.
        show(self._controls, view.phase == "open")

    def _scale(self) -> None:
        self._act(lambda cluster: cluster.scale(self._count.value))

    def _adapt(self) -> None:
        self._act(self._adapt_between)

    def _adapt_between(self, cluster: Any) -> None:
        least, most = self._minimum.value, self._maximum.value
        if least > most:
            raise ConfigError(f"The fewest workers ({least}) cannot exceed the most ({most}).")
        cluster.adapt(minimum=least, maximum=most)

    def _start_dashboard(self) -> None:
        self._dashboard.disabled = True
        self._act(self._show_link)
        self._dashboard.disabled = False

    def _show_link(self, cluster: Any) -> None:
        link = cluster.dashboard_link
        if not link:
            raise ConfigError("This cluster's `scheduler_options` turn the dashboard off.")
        self._link.value = overview.dashboard(link)
        show(self._dashboard, False)
        show(self._link, True)

    def _act(self, action: Callable[[Any], object]) -> None:
        subject = self._subject
        if subject is not None:
            with errors_to(self._notice):
                action(subject.cluster())


def _number(value: int, tooltip: str) -> Any:
    return ipywidgets.BoundedIntText(value, min=0, max=max(value, 10**6), tooltip=tooltip)
