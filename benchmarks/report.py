"""The comparison as Markdown tables and as a plot."""

from __future__ import annotations

import textwrap

from benchmarks.rows import OURS, ROWS, Row, Target

Figures = dict[str, dict[str, float]]
"""By row, then by tool. A tool that took part in a row and is missing from it has failed."""


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:#.3g}"


def _cell(row: Row, peer: str, figures: dict[str, float], fraction: float) -> str:
    if peer not in row.sizes:
        return ""
    if peer not in figures:
        return "failed"
    size = row.size(peer, fraction)
    return _number(figures[peer]) + ("" if size == row.sizes[OURS] else f" (on {size})")


def _verdict(row: Row, target: Target, figures: dict[str, float]) -> list[str]:
    ratio = target.ratio(figures)
    if target.bound is None:
        wanted, met = f"none; beside {target.reference}", ""
    else:
        wanted = f"{'at least' if row.more_is_better else 'at most'} {target.bound:,g}"
        wanted += f" times {target.reference}" if target.reference else ""
        met = "yes" if ratio is not None and row.meets(ratio, target.bound) else "**no**"
    return [wanted, "", "not measured"] if ratio is None else [wanted, _number(ratio), met]


def _markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(figures: Figures, peers: list[str], fraction: float) -> str:
    lines = [["row", "work", "unit", *peers], ["---", "---", "---", *["---:"] * len(peers)]]
    for name, found in figures.items():
        row = ROWS[name]
        cells = [_cell(row, peer, found, fraction) for peer in peers]
        lines.append([f"`{name}`", row.title, row.unit, *cells])
    return _markdown(lines)


def verdicts(figures: Figures) -> str:
    lines = [["row", "target", "ratio", "met"], ["---", "---", "---:", "---"]]
    for name, found in figures.items():
        row = ROWS[name]
        lines += [[f"`{name}`", *_verdict(row, target, found)] for target in row.targets]
    return _markdown(lines)


def plot(figures: Figures, peers: list[str], fraction: float, path: str) -> None:
    from matplotlib.figure import Figure

    columns = min(2, len(figures))
    lines = -(-len(figures) // columns)
    figure = Figure(figsize=(6.5 * columns, 2.6 * lines), layout="constrained")
    for at, (name, found) in enumerate(figures.items(), 1):
        row, axes = ROWS[name], figure.add_subplot(lines, columns, at)
        shown = [peer for peer in reversed(peers) if peer in row.sizes]
        values = [found.get(peer, 0) for peer in shown]
        colours = ["#d55e00" if peer == OURS else "#8899aa" for peer in shown]
        bars = axes.barh(shown, values, color=colours)
        axes.bar_label(bars, [_cell(row, peer, found, fraction) for peer in shown], padding=3)
        axes.set_xlim(0, 1.35 * max(values, default=0) or 1)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.set_title(textwrap.fill(row.title.replace("`", ""), 60), loc="left")
        axes.set_xlabel(f"{row.unit}; {'more' if row.more_is_better else 'less'} is better")
    figure.savefig(path, dpi=100)
