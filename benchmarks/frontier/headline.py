"""Draws the README's picture: the default beside llama.cpp's Q4_K_M, from two kept reports."""

import argparse
import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.frontier.points import MATRIX, OURS, THEIRS
from benchmarks.frontier.quality import MAIN

_RIVAL = "Q4_K_M" + MATRIX
_LABELS = f"{OURS}, default settings", f"{THEIRS}, Q4_K_M with an importance matrix"
_COLOURS = "#d1495b", "#2f5d8a"
_TEXTS = {MAIN: "wiki", "code": "code", "chat": "chat"}

Pairs = dict[str, tuple[float, float]]  # ours and theirs, by what they measure


def _rates(rows: list[dict]) -> tuple[float, float]:
    """`bench` lists our rows, the chosen level last, and then llama.cpp's."""
    ours, theirs = rows[-2:]
    return ours["tokens_per_second"], theirs["tokens_per_second"]


def _bars(axes: Axes, title: str, pairs: Pairs, form: str) -> None:
    for side, (label, colour) in enumerate(zip(_LABELS, _COLOURS, strict=True)):
        places = [place + 0.42 * (side - 0.5) for place in range(len(pairs))]
        heights = [pair[side] for pair in pairs.values()]
        bars = axes.bar(places, heights, 0.4, color=colour, label=label)
        axes.bar_label(bars, fmt=form, padding=2, fontsize=9)
    axes.set_title(title, fontsize=10)
    axes.set_xticks(range(len(pairs)), pairs)
    axes.set_yticks([])
    axes.tick_params(length=0)
    axes.margins(x=0.1 / len(pairs), y=0.12)
    axes.spines[["top", "right", "left"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quality", type=Path, help="the JSON file of the frontier benchmark")
    parser.add_argument("speed", type=Path, help="the output of `hotcold bench --against --json`")
    parser.add_argument("--picture", type=Path, default=Path("docs/headline.png"))
    options = parser.parse_args()
    quality, speed = (json.loads(path.read_text()) for path in (options.quality, options.speed))
    ours = next(point for point in quality["points"] if point["auto"])
    theirs = next(point for point in quality["points"] if point["name"] == _RIVAL)
    kls = {
        label: (ours["quality"][text]["kl"]["mean"], theirs["quality"][text]["kl"]["mean"])
        for text, label in _TEXTS.items()
    }

    figure = Figure(figsize=(9, 3.4), dpi=130, layout="constrained")
    decode, prefill, kl, size = figure.subplots(1, 4, width_ratios=(1, 1, 2.7, 1))
    _bars(decode, "Decode\n(higher is better)", {"tokens/s": _rates(speed["decode"])}, "{:.1f}")
    _bars(prefill, "Prefill\n(higher is better)", {"tokens/s": _rates(speed["prefill"])}, "{:.1f}")
    _bars(kl, "KL from the unquantized model, nats\n(lower is better)", kls, "{:.3f}")
    _bars(size, "File\n(lower is better)", {"MB": (ours["file_mb"], theirs["file_mb"])}, "{:,.0f}")
    figure.suptitle(f"{Path(quality['model']).name}, {speed['threads']} threads")
    figure.legend(
        *kl.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(options.picture)
