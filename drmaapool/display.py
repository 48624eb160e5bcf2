"""The hooks by which Jupyter shows a pool, a cluster, a map's progress or a report.

Jupyter looks for them on the object itself, while the drawing is in `drmaapool.notebook`, a higher
layer. So these hooks import it when they are called. This is the one import that points upward,
and the import contract in ``pyproject.toml`` names it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from drmaapool.status import MapStatus, Status


class StatusSource(NamedTuple):
    """All that a display gets of a pool or cluster. It does not keep a dropped pool open.

    Attributes:
        kind: The title to show.
        is_pool: Whether work decides when jobs are submitted.
        status: Returns the status. It is equal for a pool and for that pool's cluster.
        cluster: Returns the dask cluster, for which a pool starts its scheduler.
        started_cluster: Returns the same if it runs already, and else ``None``.
        close: Ends its work and its jobs.
        set_bounds: Sets the fewest and the most workers of a pool that has no one dask cluster.
    """

    kind: str
    is_pool: bool
    status: Callable[[], Status]
    cluster: Callable[[], Any]
    started_cluster: Callable[[], Any]
    close: Callable[[], object]
    set_bounds: Callable[[int, int], object] | None = None

    @classmethod
    def of_cluster(cls, cluster: Any) -> StatusSource:
        def close() -> None:
            if cluster.asynchronous:
                cluster.loop.add_callback(cluster.close)
            else:
                cluster.close()

        kind = type(cluster).__name__
        return cls(kind, False, cluster.status_report, lambda: cluster, lambda: cluster, close)


class ProgressBar(Protocol):
    """Shows one map. ``jobs`` is a line on the pool's jobs."""

    def draw(self, counts: MapStatus, jobs: str) -> None: ...

    def close(self, counts: MapStatus) -> None: ...


class HasPanel:
    """A base for what shows as a live panel, or else as plain HTML."""

    def _status_source(self) -> StatusSource:
        raise NotImplementedError

    def _ipython_display_(self, **kwargs: Any) -> None:
        import drmaapool.notebook

        drmaapool.notebook.display(self._status_source(), repr(self))

    def _repr_html_(self, cluster_status: Any = None) -> str:
        return html(self._status_source())


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def notebook_bar() -> Callable[[MapStatus], ProgressBar] | None:
    """What makes a map's bar in this notebook, if there is one that can show widgets."""
    if not in_notebook():
        return None
    import drmaapool.notebook

    return drmaapool.notebook.bar_class()


def html(shown: Any) -> str:
    """A `StatusSource` or a report, as HTML."""
    import drmaapool.notebook

    return drmaapool.notebook.html(shown)
