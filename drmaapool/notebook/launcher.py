"""The form that starts a cluster."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ipywidgets

from drmaapool.config.options import SPECS, Options, load_options
from drmaapool.display import StatusSource, in_notebook
from drmaapool.notebook import choices, markup
from drmaapool.notebook.markup import Html, tag
from drmaapool.notebook.output import WidgetOutput
from drmaapool.notebook.panel import Panel, panel_of
from drmaapool.notebook.widgets import button, card, controls, errors_to, show, styled
from drmaapool.units import Duration, Size, format_duration, format_size, parse_count_or_zero

if TYPE_CHECKING:
    from drmaapool.cluster.cluster import Cluster

# Each typed option's label, and the hint in its empty field.
_FIELDS = {
    "queue": ("Queue", "default"),
    "account": ("Account", "default"),
    "walltime": ("Walltime", "such as 2h"),
    "cpus": ("CPUs per worker", "default"),
    "memory": ("Memory per worker", "such as 4GB"),
    "gpus": ("GPUs per worker", "none"),
    "prologue": ("Prologue", "shell lines to run first, such as: module load python"),
}
_COUNTS = ("cpus", "gpus")
_HEAD = tag("div.head", tag("b", "New cluster"))


class Form:
    """What `form` returns. Display it to use it."""

    def __init__(self, n_workers: int, options: Mapping[str, Any]) -> None:
        self._cluster: Cluster | None = None
        self._panel: Panel | None = None
        self._outputs: list[WidgetOutput] = []
        self._running = False
        given = {name: value for name, value in options.items() if value is not None}
        self._fixed = {k: v for k, v in given.items() if k not in (*_FIELDS, "backend")}
        parsed = load_options(given, for_pool=False)
        # With `ssh`, this machine's backends and queues say nothing about the site's.
        self._remote = bool(parsed.ssh)
        backends = [parsed.backend] if self._remote else choices.backends(parsed.backend)
        offered = [(getattr(one, "name", one) or "the site's", one or "") for one in backends]
        self._backend = ipywidgets.Dropdown(options=offered, description="Backend")
        self._queues = ipywidgets.Dropdown(description="Queue")
        self._workers = ipywidgets.Text(str(n_workers), description="Workers")
        configured = load_options(self._fixed, for_pool=False)
        self._texts = {
            name: _field(name, _text(parsed, name) if name in given else "", configured)
            for name in _FIELDS
        }
        self._default_queue = configured.queue
        *texts, prologue = self._texts.values()
        self._inputs = [
            self._backend,
            self._queues,
            *texts[:3],
            self._workers,
            *texts[3:],
            prologue,
        ]
        self._code, self._script, self._notice = (ipywidgets.HTML() for _ in range(3))
        self._start = button("Start", "Start the cluster", self._start_cluster, self._notice)
        self._start.button_style = "primary"
        self._stop = button(
            "Close", "Close the cluster and end its jobs", self._close_cluster, self._notice
        )
        self._preview = ipywidgets.ToggleButton(description="Job script", tooltip="Preview it")
        self._card = card(
            ipywidgets.HTML(_HEAD),
            styled(ipywidgets.GridBox(self._inputs), "part", "fields"),
            # Above all that changes size: a click that ends an edit must not see its button move.
            styled(controls(self._start, self._stop, self._preview), "part"),
            self._notice,
            self._code,
            self._script,
        )
        self._widget = ipywidgets.VBox([self._card])
        self._offer_queues()
        self._set_running(False)
        self._refresh()
        self._backend.observe(self._change_backend, "value")
        self._queues.observe(self._choose_queue, "value")
        for widget in (self._workers, *self._texts.values()):
            widget.continuous_update = False
        for widget in (self._workers, *self._texts.values(), self._preview):
            widget.observe(lambda _: self._refresh(), "value")

    @property
    def cluster(self) -> Cluster | None:
        """The cluster that the form started last, or ``None`` before the first."""
        return self._cluster

    def __repr__(self) -> str:
        return "<drmaapool's form, which needs a notebook that shows ipywidgets>"

    def _ipython_display_(self) -> None:
        if not in_notebook():
            print(repr(self))
            return
        output = WidgetOutput(self._widget, self._picture(), repr(self))
        self._outputs.append(output)
        if self._panel is not None:
            self._panel.outputs.append(output)

    def _picture(self) -> Html:
        return markup.card(_HEAD, Html(self._code.value))

    def _arguments(self) -> tuple[int, dict[str, Any]]:
        options = {"backend": self._backend.value} if self._backend.value else {}
        for name, field in self._texts.items():
            if text := field.value.strip():
                value = SPECS[name].parse(text, name)
                options[name] = value if name in _COUNTS else text
        return parse_count_or_zero(self._workers.value, "n_workers"), options | self._fixed

    def _refresh(self) -> None:
        code = script = ""
        with errors_to(self._notice):
            n_workers, options = self._arguments()
            code = tag("pre", choices.python(n_workers, options))
            if self._preview.value:
                script = tag("pre", choices.job_script(options))
        self._code.value, self._script.value = code, script
        for output in () if self._running else self._outputs:
            output.update(self._picture(), last=True)

    def _change_backend(self, _: object) -> None:
        self._texts["queue"].value = ""
        self._offer_queues()
        self._refresh()

    def _offer_queues(self) -> None:
        """A list where the site gives one, and else a field to type in."""
        typed = self._texts["queue"]
        chosen, names = typed.value, [] if self._remote else choices.queues(self._backend.value)
        labels = {"": f"default ({self._default_queue})" if self._default_queue else "default"}
        labels |= {name: name for name in (*names, chosen) if name}
        self._queues.options = [(label, name) for name, label in labels.items()]
        self._queues.value = chosen
        show(self._queues, bool(names))
        show(typed, not names)

    def _choose_queue(self, _: object) -> None:
        self._texts["queue"].value = self._queues.value or ""

    def _start_cluster(self) -> None:
        if self._running:  # A double click.
            return
        self._set_running(True)
        self._stop.disabled = True
        try:
            from drmaapool.cluster.cluster import Cluster

            n_workers, options = self._arguments()
            self._cluster = Cluster(n_workers, **options)
        except BaseException:
            self._set_running(False)
            raise
        panel = self._panel = panel_of(StatusSource.of_cluster(self._cluster))
        panel.on_close = lambda: self._set_running(False)
        panel.outputs.extend(self._outputs)
        self._widget.children = [self._card, panel.widget]
        self._stop.disabled = False

    def _close_cluster(self) -> None:
        self._stop.disabled = True
        if self._cluster is not None:
            self._cluster.close()

    def _set_running(self, running: bool) -> None:
        self._running = running
        for widget in self._inputs:
            widget.disabled = running
        show(self._start, not running)
        show(self._stop, running)


def _field(name: str, text: str, configured: Options) -> Any:
    label, hint = _FIELDS[name]
    common = {
        "description": label,
        "placeholder": _text(configured, name) or hint,
        "tooltip": SPECS[name].help,
    }
    if name == "prologue":
        return styled(ipywidgets.Textarea(text, rows=2, **common), "wide")
    return ipywidgets.Text(text, **common)


def _text(options: Options, name: str) -> str:
    value = getattr(options, name)
    if isinstance(value, Size):
        return format_size(value)
    if isinstance(value, Duration):
        return format_duration(value)
    if isinstance(value, tuple):
        return "\n".join(value)
    return "" if value is None else str(value)
