"""Pools, clusters and reports in Jupyter. Only `form` is public."""

from __future__ import annotations

import importlib.util
import sys
from typing import TYPE_CHECKING

from drmaapool.display import StatusSource, in_notebook
from drmaapool.notebook import overview, summary
from drmaapool.notebook.markup import STYLE, card
from drmaapool.notebook.proxy import through_proxy
from drmaapool.notebook.view import ViewBuilder
from drmaapool.pool.report import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from drmaapool.config.options import ClusterOptions
    from drmaapool.notebook.bar import Bar
    from drmaapool.notebook.launcher import Form

__all__ = ["form"]


def form(n_workers: int = 1, **options: Unpack[ClusterOptions]) -> Form:
    """A form that chooses a backend, queue and resources, and starts a `Cluster`.

    It previews the job script and shows the equivalent Python. Once started, the cluster is the
    form's ``cluster``.

    Args:
        n_workers: The number of workers to propose.
        **options: The fields' first values. Options that have no field go to the cluster as given.
    """
    if not _has_widgets():
        raise ModuleNotFoundError(
            "The form needs ipywidgets. Run `pip install ipywidgets`, and restart Jupyter.",
            name="ipywidgets",
        )
    from drmaapool.notebook.launcher import Form

    return Form(n_workers, options)


def html(shown: StatusSource | Report) -> str:
    """A pool, executor, cluster or report as it stands now, as HTML that needs no script."""
    if isinstance(shown, Report):
        return STYLE + summary.page(shown)
    view = ViewBuilder(shown).look()
    if view.status.state == "new":
        return STYLE + card("This cluster has not started. Await it first.")
    # Asking for the link opens the dashboard to this host's users.
    cluster = None if view.status.state == "closed" else shown.started_cluster()
    return STYLE + overview.page(view, through_proxy(getattr(cluster, "dashboard_link", "")))


def display(source: StatusSource, text: str) -> None:
    """Show it in the current cell: as a live panel where that can work, else as HTML or text."""
    from IPython.display import publish_display_data

    if not in_notebook():
        publish_display_data({"text/plain": text})
    elif _can_be_live() and source.status().state not in ("new", "closed"):
        from drmaapool.notebook.panel import panel_of

        panel_of(source).display(text)
    else:
        publish_display_data({"text/html": html(source), "text/plain": text})


def bar_class() -> type[Bar] | None:
    """What shows a map's progress in a cell, if widgets can be shown."""
    if not _can_be_live():
        return None
    from drmaapool.notebook.bar import Bar
    from drmaapool.notebook.clicks import clicks

    try:
        # Now, so that the cell which starts a map is known, and a reloaded page gets the bar.
        clicks()
    except (AttributeError, TypeError):
        return None  # A kernel of another build must not keep a pool from opening.
    return Bar


def _can_be_live() -> bool:
    return "ipykernel" in sys.modules and _has_widgets()


def _has_widgets() -> bool:
    return importlib.util.find_spec("ipywidgets") is not None
