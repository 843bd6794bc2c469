"""Draws the README's picture: KL against file size, ours beside llama.cpp's types."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.frontier.points import MATRIX, OURS, THEIRS
from benchmarks.frontier.quality import MAIN

Figures = dict[str, Any]


def _draw(axes: Axes, points: list[Figures], label: str, colour: str, above: bool) -> None:
    points = sorted(points, key=lambda point: point["file_mb"])
    places = [(point["file_mb"], point["quality"][MAIN]["kl"]["mean"]) for point in points]
    axes.plot(*zip(*places, strict=True), "o-", color=colour, ms=5, label=label)
    for point, place in zip(points, places, strict=True):
        axes.annotate(
            point["series"],
            place,
            (4, 4) if above else (-4, -4),
            textcoords="offset points",
            ha="left" if above else "right",
            va="bottom" if above else "top",
            color=colour,
            fontsize=9,
        )


def _panel(axes: Axes, report: Figures) -> None:
    scored = [point for point in report["points"] if MAIN in point["quality"]]
    theirs = [point for point in scored if point["name"].endswith(MATRIX)]
    _draw(
        axes, [p for p in scored if p["auto"]], f"{OURS}, with its own skipping", "#d1495b", False
    )
    _draw(axes, theirs, f"{THEIRS}, with an importance matrix", "#2f5d8a", True)
    axes.set(yscale="log", xlabel="File, MB", title=Path(report["model"]).name)
    axes.margins(x=0.2, y=0.14)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "reports", type=Path, nargs="+", help="JSON files of the frontier benchmark"
    )
    parser.add_argument("--picture", type=Path, default=Path("docs/headline.png"))
    options = parser.parse_args()
    figure = Figure(figsize=(2.6 + 4 * len(options.reports), 4), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(options.reports), squeeze=False)[0]
    for axes, path in zip(panels, options.reports, strict=True):
        _panel(axes, json.loads(path.read_text()))
    panels[0].set_ylabel("KL from the unquantized model, nats")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(options.picture)
