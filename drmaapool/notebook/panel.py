"""The live panel: an overview that redraws itself, with controls for the cluster's size."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import ipywidgets

from drmaapool.display import StatusSource, in_notebook
from drmaapool.errors import ConfigError, Error
from drmaapool.jobs.job import FINAL_STATES
from drmaapool.notebook import overview
from drmaapool.notebook.cells import cells
from drmaapool.notebook.clicks import clicks
from drmaapool.notebook.markup import tag
from drmaapool.notebook.output import WidgetOutput
from drmaapool.notebook.proxy import through_proxy
from drmaapool.notebook.sizing import Sizing
from drmaapool.notebook.view import View, ViewBuilder
from drmaapool.notebook.widgets import button, card, controls, show, styled

_PAUSE = 0.5
# With very many jobs a redraw takes longer. It then comes less often, to leave the driver its CPU.
_MOST_CPU = 0.02
_BUSY = "The buttons are off while a cell runs. With ipykernel 7 or newer they stay on."
_LEFT_OVER = "From an earlier run of a cell. Its jobs have not ended."

_open: dict[object, Panel] = {}


def panel_of(source: StatusSource) -> Panel:
    """The one panel of a pool or cluster, however often that is shown."""
    panel = _open.get(source.status)
    if panel is None:
        _watch_cells()
        panel = _open[source.status] = Panel(source)
        # Not the kernel's event loop, which stands still while a cell waits for its map.
        threading.Thread(target=panel.follow, name="drmaapool-panel", daemon=True).start()
    return panel


@functools.cache
def _watch_cells() -> None:
    def keep_in_sight(*_: object) -> None:
        for panel in list(_open.values()):
            panel.keep_in_sight()

    if in_notebook():
        cells().shell.events.register("post_run_cell", keep_in_sight)


class Panel:
    """The widgets that show one pool or cluster, until it closes.

    Attributes:
        widget: All of them, to display.
        outputs: Where they are displayed.
        on_close: Called, in the panel's thread, after the last redraw.
    """

    def __init__(self, source: StatusSource) -> None:
        self.outputs: list[WidgetOutput] = []
        self.on_close: Callable[[], object] | None = None
        self._views: ViewBuilder | None = ViewBuilder(source)
        self._view = view = self._views.look()
        self._parts = [ipywidgets.HTML() for _ in overview.parts(view)]
        self._logs: dict[str, Any] = {}
        self._log_list = ipywidgets.VBox()
        self._notice = notice = ipywidgets.HTML()
        self._busy = ipywidgets.HTML(tag("span.dim", _BUSY))
        self._sizing = Sizing(self._source, notice)
        self._link = styled(ipywidgets.HTML(), "end")
        self._dashboard = button("Dashboard", "Start dask's dashboard", self._show_link, notice)
        show(self._link, False)
        show(self._dashboard, not view.status.sites)
        self._controls = controls(*self._sizing.groups, styled(self._dashboard, "end"), self._link)
        close = button("Close", "End its work and its jobs", lambda: self._source().close(), notice)
        self._left_over = controls(ipywidgets.HTML(tag("b", _LEFT_OVER)), close)
        clicks().answer(self._left_over)
        self._buttons = [*self._sizing.buttons, self._dashboard, close]
        styled(self._controls, "part")
        self.widget = card(*self._parts, self._controls, self._busy, notice, self._log_list)
        self._draw(view)

    def display(self, text: str, *above: Any) -> None:
        widget = ipywidgets.VBox([*above, self.widget])
        self.outputs.append(WidgetOutput(widget, overview.page(self._view), text))

    def keep_in_sight(self) -> None:
        """Show it in the current cell if it has jobs, and its last output has been cleared."""
        views = self._views
        self.outputs = [output for output in self.outputs if not cells().is_cleared(output.run)]
        if views is None or self.outputs:
            return
        status = views.source.status()
        has_jobs = any(job.state not in FINAL_STATES for job in status.jobs)
        kept = status.state == "open" and (has_jobs or status.min_workers)
        if kept or any(each.active for each in status.maps):
            self.display(repr(status), self._left_over)

    def follow(self) -> None:
        """Redraw until the pool or cluster has closed, and then let go of it."""
        views = self._views
        assert views is not None
        try:
            while True:
                began = time.thread_time()
                self._draw(view := views.look())
                if view.status.state == "closed":
                    break
                time.sleep(max(_PAUSE, (time.thread_time() - began) / _MOST_CPU))
        finally:
            # ipywidgets keeps every widget, and through the buttons this panel, for ever.
            self._views = None
            del _open[views.source.status]
        self._notice.value = ""
        if self.on_close is not None:
            self.on_close()

    def _source(self) -> StatusSource:
        views = self._views
        if views is None:
            raise Error("It has closed.")
        return views.source

    def _draw(self, view: View) -> None:
        self._view, status = view, view.status
        for widget, part in zip(self._parts, overview.parts(view), strict=True):
            widget.value = part  # Sent only if it differs.
        self._draw_logs(view)
        self._sizing.follow(status)
        # A cluster that is the user's own has its own controls.
        has_controls, delayed = status.state == "open" and not status.shared, clicks().delayed
        show(self._controls, has_controls)
        show(self._busy, has_controls and delayed)
        show(self._left_over, status.state != "closed")
        for each in self._buttons:
            each.disabled = delayed
        picture = overview.page(view)
        for output in self.outputs:
            output.update(picture, last=status.state == "closed")

    def _draw_logs(self, view: View) -> None:
        """Each log is a widget, so that it stays open as its text grows and other jobs fail."""
        listed = {job.id for job, _ in view.logs}
        logs = {k: log for k, log in self._logs.items() if k in listed or log.selected_index == 0}
        for job, text in view.logs:
            if job.id not in logs:
                log = ipywidgets.Accordion([ipywidgets.HTML()], titles=[overview.log_title(job)])
                logs[job.id] = styled(log, "log")
                clicks().answer(log)
            logs[job.id].children[0].value = overview.log(job, text)
        self._logs, self._log_list.children = logs, tuple(logs.values())

    def _show_link(self) -> None:
        link = self._source().cluster().dashboard_link
        if not link:
            raise ConfigError("This cluster's `scheduler_options` turn the dashboard off.")
        self._link.value = overview.dashboard(through_proxy(link))
        show(self._dashboard, False)
        show(self._link, True)
