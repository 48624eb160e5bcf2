"""Pools, clusters and reports in Jupyter. Only `form` is public."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

from drmaapool.notebook import overview, summary
from drmaapool.notebook.markup import STYLE, card
from drmaapool.notebook.subject import Subject
from drmaapool.pool.report import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from drmaapool.notebook.launcher import Form
    from drmaapool.options import ClusterOptions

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


def html(shown: Any) -> str:
    """A pool, executor, cluster or report as it stands now, as HTML that needs no script."""
    if isinstance(shown, Report):
        return STYLE + summary.page(shown)
    if not Subject.exists(shown):
        return STYLE + card("This cluster has not started. Await it first.")
    subject = Subject(shown)
    return STYLE + overview.page(subject.look(), subject.dashboard_link())


def display(shown: Any) -> None:
    """Show it in the current cell: as a live panel where that can work, else as `html` does."""
    from IPython.core.getipython import get_ipython
    from IPython.display import publish_display_data

    bundle: dict[str, Any] = {"text/plain": repr(shown)}
    if hasattr(get_ipython(), "kernel"):
        bundle = (_live(shown) or {"text/html": html(shown)}) | bundle
    publish_display_data(bundle)


def _live(shown: Any) -> dict[str, Any] | None:
    if isinstance(shown, Report) or not _has_widgets() or not Subject.exists(shown):
        return None
    subject = Subject(shown)
    if subject.closed:
        return None
    from drmaapool.notebook.panel import panel_of

    # The HTML is what a saved or exported notebook shows.
    still = STYLE + overview.page(subject.look())
    return {**panel_of(subject).widget._repr_mimebundle_(), "text/html": still}


def _has_widgets() -> bool:
    return importlib.util.find_spec("ipywidgets") is not None
