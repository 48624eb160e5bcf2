"""Which of a job's nodes each rank goes on."""

from __future__ import annotations

from collections.abc import Mapping

from drmaapool.backends.base import Backend
from drmaapool.errors import ConfigError
from drmaapool.ranks.spec import RankResources


def lay_out(
    resources: RankResources, backend: Backend, host: str, environ: Mapping[str, str]
) -> dict[str, int]:
    """How many ranks each node takes. ``host``, which has the launcher, comes first."""
    if resources.layout:
        return resources.layout
    room = backend.room_for_ranks(environ, resources.cpus)
    if len(room) <= 1:
        return {host: resources.ranks}
    room = {host: 0} | room
    if len(room) == resources.nodes:
        return dict.fromkeys(room, resources.ranks // len(room))
    room[host] = max(0, room[host] + -resources.launcher_cpus // resources.cpus)
    layout, left = {}, resources.ranks
    for node, count in room.items():
        if count and left:
            layout[node] = min(count, left)
            left -= layout[node]
    if left:
        raise ConfigError(
            f"This job has room for {resources.ranks - left} of its {resources.ranks} ranks, at "
            f"{resources.cpus} CPUs each on {', '.join(room)}. Does `native` or the parallel "
            "environment split a rank's CPUs between nodes?"
        )
    return layout
