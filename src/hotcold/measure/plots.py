"""The paper's picture: the share of firings against the share of neurons, or of experts."""

import io
from pathlib import Path

import numpy as np

from hotcold import store
from hotcold.errors import InputError
from hotcold.formats.container import check_writable, replacing
from hotcold.formats.packed import PackedFile
from hotcold.measure.layers import profiles
from hotcold.offline.profiling.skew import skew
from hotcold.system.paths import long_path

_SUFFIXES = (".png", ".svg", ".pdf")


def plot_skew(packed: PackedFile, path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path} must end in one of {', '.join(_SUFFIXES)}")
    check_writable(path := long_path(path))
    units, events = ("experts", "picks") if packed.config.routed else ("neurons", "firings")
    if not packed.config.ffn_units:
        raise InputError(f"{packed.path} has neither neurons nor experts to plot")
    counts = profiles(packed)
    if not any(layer.any() for layer in counts.values()):
        raise InputError(f"{packed.path} has no firing counts: `prepare --calibrate` makes them")
    try:
        from matplotlib import colormaps, colors, ticker
        from matplotlib.cm import ScalarMappable
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError('--plot needs matplotlib: pip install "hotcold[plot]"') from error

    figure = Figure(figsize=(6.4, 4.4), layout="constrained")
    axes = figure.add_subplot(xlim=(0, 1), ylim=(0, 1.005))
    shades = ScalarMappable(colors.Normalize(0, max(1, *counts)), colormaps["viridis"])
    for layer, shade in zip(counts.values(), shades.to_rgba(np.array(list(counts))), strict=True):
        axes.plot(*_curve(layer), color=shade, linewidth=0.8)
    whole = np.concatenate(list(counts.values()))
    label = f"all layers: {skew(whole):.0%} of {units} give 80% of {events}"
    axes.plot(*_curve(whole), color="black", linewidth=2, label=label)
    axes.plot([0, skew(whole), skew(whole)], [0.8, 0.8, 0], color="black", linestyle=":")
    axes.set(xlabel=f"Share of {units}, hottest first", ylabel=f"Share of {events}")
    axes.set_title(store.last_name(store.source_of(packed)), parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1))
    axes.legend(loc="lower right", framealpha=1)
    figure.colorbar(shades, ax=axes, label="Layer", ticks=ticker.MaxNLocator(integer=True))
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower())
    with replacing(path) as file:
        file.write(picture.getvalue())


def _curve(counts: np.ndarray, points: int = 400) -> tuple[np.ndarray, np.ndarray]:
    totals = np.concatenate([[0], np.cumsum(np.sort(counts)[::-1], dtype=np.float64)])
    shares = np.linspace(0, 1, points)
    return shares, np.interp(shares, np.linspace(0, 1, len(totals)), totals / (totals[-1] or 1))
