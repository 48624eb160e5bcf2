"""Which of a job's nodes each rank goes on."""

from __future__ import annotations

from collections.abc import Mapping

from drmaapool.backends.base import Backend
from drmaapool.errors import ConfigError
from drmaapool.worker.ranks.plan import Team


def lay_out(team: Team, backend: Backend, host: str, environ: Mapping[str, str]) -> dict[str, int]:
    """How many ranks each node takes. ``host``, which has the launcher, comes first."""
    if team.layout:
        return team.layout
    room = backend.room_for_ranks(environ, team.cpus)
    if len(room) <= 1:
        return {host: team.ranks}
    room = {host: 0} | room
    if len(room) == team.nodes:
        return dict.fromkeys(room, team.ranks // len(room))
    room[host] = max(0, room[host] + -team.launcher_cpus // team.cpus)
    layout, left = {}, team.ranks
    for node, count in room.items():
        if count and left:
            layout[node] = min(count, left)
            left -= layout[node]
    if left:
        raise ConfigError(
            f"This job has room for {team.ranks - left} of its {team.ranks} ranks, at "
            f"{team.cpus} CPUs each on {', '.join(room)}. Does `native` or the parallel "
            "environment split a rank's CPUs between nodes?"
        )
    return layout
