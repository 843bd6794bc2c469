"""A picture of decode rate against KL."""

from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from benchmarks.frontier.points import KINDS, MATRIX, OURS, THEIRS
from benchmarks.frontier.quality import MAIN

Figures = dict[str, Any]
Label = tuple[str, Figures, str]  # its text, its point and its colour

_COLOURS = "#d1495b", "#e08e0b", "#8e4a9e", "#2a9d8f"
_THEIR_COLOUR = "#2f5d8a"
_SIDES = (1, 1), (0, 1), (0, -1), (1, 0), (-1, 0), (-1, -1), (1, -1), (-1, 1)


def draw(results: Figures, path: Path) -> None:
    points = results["points"]
    missing = [p["name"] for p in points if not (p["speed"] and MAIN in p["quality"])]
    if missing or not points:
        raise SystemExit(f"run the other stages first; unmeasured: {'; '.join(missing) or 'all'}")
    figure = Figure(figsize=(8, 5), dpi=130, layout="constrained")
    FigureCanvasAgg(figure)
    axes = figure.add_subplot(xscale="log")
    labels = _draw_ours(axes, [p for p in points if p["engine"] == OURS])
    labels += _draw_theirs(axes, [p for p in points if p["engine"] == THEIRS])

    axes.margins(x=0.11)
    axes.set_ylim(0, 1.12 * max(_place(point)[1] for point in points))
    axes.set_xlabel(f"KL from the unquantized model on {results['text']}, nats (lower is better)")
    axes.set_ylabel("Decoded tokens a second")
    axes.set_title(f"{Path(results['model']).name}, {results['threads']} threads", loc="left")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="best", fontsize=9, edgecolor="0.85")
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    _write_labels(axes, labels)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def _place(point: Figures) -> tuple[float, float]:
    return point["quality"][MAIN]["kl"]["mean"], point["speed"]["tokens_per_second"]


def _plot(axes: Axes, points: list[Figures], style: str, **settings: Any) -> None:
    if points:
        axes.plot(*zip(*map(_place, points), strict=True), style, **settings)


def _draw_ours(axes: Axes, points: list[Figures]) -> list[Label]:
    labels = []
    for series, colour in zip(dict.fromkeys(p["series"] for p in points), cycle(_COLOURS)):
        curve = [point for point in points if point["series"] == series]
        _plot(axes, curve, "o-", color=colour, ms=5, label=f"{OURS}, {series}, by sparsity")
        labels += [(f"{point['sparsity']:g}", point, colour) for point in curve]
    auto = [point for point in points if point["auto"]]
    _plot(axes, auto, "o", color="black", mfc="none", ms=11, label="the level chosen by default")
    return labels


def _draw_theirs(axes: Axes, points: list[Figures]) -> list[Label]:
    labels = []
    for kind, shape in zip(KINDS, "<>vsD^p", strict=True):  # shapes tell crowded pairs apart
        pair = [point for point in points if point["series"] == kind]
        _plot(axes, pair, "-", color=_THEIR_COLOUR, lw=0.7, alpha=0.6)
        for point in pair:
            fill = _THEIR_COLOUR if point["name"].endswith(MATRIX) else "white"
            _plot(axes, [point], shape, color=_THEIR_COLOUR, mfc=fill)
        labels += [(kind, point, _THEIR_COLOUR) for point in pair[:1]]
    for fill, label in (("white", THEIRS), (_THEIR_COLOUR, f"{THEIRS} with an importance matrix")):
        axes.plot([], [], "s", color=_THEIR_COLOUR, mfc=fill, label=label)
    return labels


def _write_labels(axes: Axes, labels: list[Label]) -> None:
    """Each goes on the side of its point where it covers least."""
    taken = [axes.get_legend().get_window_extent()]
    for line in axes.lines:
        dots = axes.transData.transform(line.get_xydata())
        taken += [Bbox([dot - 7, dot + 7]) for dot in dots]
        if line.get_linestyle() != "None":
            between = np.linspace(dots[:-1], dots[1:], 30).reshape(-1, 2)
            taken += [Bbox([dot - 1, dot + 1]) for dot in between]
    for text, point, colour in labels:
        gap = 8 if point["auto"] else 5.5
        tries = [
            axes.annotate(
                text,
                _place(point),
                np.array([x, y]) * gap / np.hypot(x, y),
                textcoords="offset points",
                ha=("right", "center", "left")[x + 1],
                va=("top", "center", "bottom")[y + 1],
                color=colour,
                fontsize=9,
            )
            for x, y in _SIDES
        ]
        best = min(tries, key=lambda label: _covered(label.get_window_extent(), taken))
        taken.append(best.get_window_extent())
        for label in tries:
            if label is not best:
                label.remove()


def _covered(box: Bbox, others: list[Bbox]) -> float:
    overlaps = (Bbox.intersection(box, other) for other in others)
    return sum(overlap.width * overlap.height for overlap in overlaps if overlap is not None)
