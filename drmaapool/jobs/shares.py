"""Dividing an allocation's nodes among workers. No node serves two jobs at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from drmaapool.backends.values import Node, Share
from drmaapool.errors import ConfigError
from drmaapool.needs import Resources
from drmaapool.units import format_size


def set_aside(nodes: Sequence[Node], host: str | None, launcher: Resources | None) -> list[Node]:
    """What is left for workers once the driver, on ``host``, has its own."""
    left = []
    for node in nodes:
        if launcher and node.host == host:
            if (rest := _less(node, launcher)) is None:
                raise ConfigError(
                    f"launcher={launcher!r} is more than the job has on {_describe([node])}."
                )
            node = rest
        if node.cpus:
            left.append(node)
    if not left:
        raise ConfigError(
            f"launcher={launcher!r} leaves no CPU for a worker. Leave `launcher` out, or ask for "
            "a larger job."
        )
    return left


def divide(
    nodes: Sequence[Node], shape: Resources, *, most: int | None, most_per_node: int | None
) -> list[Share]:
    """The jobs of this shape that fit side by side, the largest first."""
    shares = []
    if (shape.nodes or 1) == 1:
        room = [_fitting(node, _together(shape)) for node in nodes]
        counts = _spread([min(n, most_per_node or n) for n in room], most)
        shares = [Share((n.host,), count) for n, count in zip(nodes, counts, strict=True) if count]
    if not shares and shape.ranks and shape.nodes != 1:
        shares = _spanning(nodes, shape, shape.ranks)
    return sorted(shares, key=lambda share: -share.workers)


def no_room(nodes: Sequence[Node], shape: Resources) -> ConfigError:
    return ConfigError(
        f"{shape!r} does not fit in this allocation, whose workers have {_describe(nodes)}. "
        "Ask for less, or for a larger job."
    )


def _spanning(nodes: Sequence[Node], shape: Resources, ranks: int) -> list[Share]:
    """Group the nodes so that each group has room for one call's ranks."""
    per_node = ranks // shape.nodes if shape.nodes else None
    shares, group = [], dict[str, int]()
    for node in nodes:
        rest = node if group or not shape.launcher else _less(node, shape.launcher)
        room = _fitting(rest, shape) if rest else 0
        if room >= (per_node or 1):
            group[node.host] = min(per_node or room, ranks - sum(group.values()))
        if sum(group.values()) == ranks:
            shares.append(Share(tuple(group), 1, tuple(group.values())))
            group = {}
    return shares


def _together(shape: Resources) -> Node:
    """What one call takes when all of its ranks are on one node."""
    ranks, own = shape.ranks or 1, shape.launcher or Resources()
    return Node(
        "",
        ranks * (shape.cpus or 1) + (own.cpus or 0),
        ranks * (shape.memory or 0) + (own.memory or 0),
        ranks * (shape.gpus or 0) + (own.gpus or 0),
    )


def _fitting(node: Node, need: Node | Resources) -> int:
    count = node.cpus // (need.cpus or 1)
    if need.memory and node.memory is not None:
        count = min(count, node.memory // need.memory)
    if need.gpus:
        count = min(count, (node.gpus or 0) // need.gpus)
    return count


def _less(node: Node, need: Resources) -> Node | None:
    if not _fitting(node, need):
        return None
    return replace(
        node,
        cpus=node.cpus - (need.cpus or 1),
        memory=node.memory and node.memory - (need.memory or 0),
        gpus=node.gpus and node.gpus - (need.gpus or 0),
    )


def _spread(room: list[int], most: int | None) -> list[int]:
    """Spread ``most`` workers as evenly as the nodes' room allows."""
    if most is None or sum(room) <= most:
        return room
    counts = [0] * len(room)
    for done, index in enumerate(sorted(range(len(room)), key=lambda i: (room[i], -i))):
        counts[index] = min(room[index], most // (len(room) - done))
        most -= counts[index]
    return counts


def _describe(nodes: Sequence[Node]) -> str:
    parts = []
    for node in nodes[:4]:
        memory = "" if node.memory is None else f", {format_size(node.memory)}"
        parts.append(f"{node.host} ({node.cpus} CPUs, {node.gpus or 0} GPUs{memory})")
    return ", ".join(parts) + (f" and {len(nodes) - 4} more nodes" if len(nodes) > 4 else "")
