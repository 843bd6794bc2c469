"""The frontier's figures: each point beside the two anchors, and a Markdown table of them."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from benchmarks.common import turns
from benchmarks.frontier.points import ANCHORS, OURS
from benchmarks.frontier.quality import MAIN

Scores = dict[str, dict[str, list[dict[str, float]]]]  # by point, by text, a window at a time
Figures = dict[str, Any]


def compare(name: str, rounds: list[turns.Round], scores: Scores) -> Figures:
    anchors = [anchor for anchor in ANCHORS if anchor in scores and anchor != name]
    speed, quality = None, {}
    if rounds:
        ratios = {anchor: turns.ratio(rounds, name, anchor) for anchor in anchors}
        speed = turns.summary(rounds, name) | {"over": ratios}
    for text, windows in scores[name].items():
        quality[text] = {
            "kl": _estimate([window["kl"] for window in windows]),
            "top1": fmean(window["top1"] for window in windows),
            "windows": [window["kl"] for window in windows],
            # Windows differ far more than points do, so a difference is taken within each.
            "minus": {
                anchor: _estimate([a["kl"] - b["kl"] for a, b in zip(windows, other, strict=True)])
                for anchor in anchors
                if (other := scores[anchor].get(text))
            },
        }
    return {"speed": speed, "quality": quality}


def _estimate(values: Sequence[float]) -> dict[str, float | None]:
    error = stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return {"mean": fmean(values), "standard_error": error}


def table(results: Figures) -> str:
    points, parts = results["points"], []
    if results["rounds"]:
        parts.append(
            f"Decoding on {results['threads']} threads: medians of {results['rounds']} rounds of "
            f"{results['decode_tokens']} tokens, at a bandwidth of {results['bandwidth']:.0f} GB/s."
        )
        ratios = [f"Over {anchor}" for anchor in ANCHORS]
        header = "File, MB", "Tokens/s", *ratios, "MB read a token", "GB/s", "Of the bandwidth"
        parts.append(_markdown(header, map(_speed_row, points)))
        # A few faults are code being paged in; weights read from disk give one for every 4 MB.
        if slowed := [p["name"] for p in points if p["speed"]["disk_faults"] > 20]:
            parts.append(f"Memory was short: these read from disk while timed: {slowed}.")
    for text in dict.fromkeys(text for point in points for text in point["quality"]):
        scored = [point for point in points if text in point["quality"]]
        parts.append(
            f"KL on {len(scored[0]['quality'][text]['windows'])} windows of "
            f"{results['text'] if text == MAIN else text}, with standard errors over windows."
        )
        header = "KL", *(f"Minus {anchor}'s" for anchor in ANCHORS), "Same top token"
        parts.append(_markdown(header, (_quality_row(point, text) for point in scored)))
    return "\n\n".join(parts) + "\n"


def _label(point: Figures) -> str:
    if point["engine"] == OURS:
        return point["name"] + " (auto)" * point["auto"]
    return f"{point['engine']} {point['name']}"


def _speed_row(point: Figures) -> list[str]:
    speed = point["speed"]
    cells = [
        (point["file_mb"], "{:,.0f}"),
        (speed["tokens_per_second"], "{:.1f}"),
        *((speed["over"].get(anchor), "{:.2f}x") for anchor in ANCHORS),
        (speed.get("mb_per_token"), "{:,.0f}"),
        (speed.get("gb_per_second"), "{:.1f}"),
        (speed.get("share_of_bandwidth"), "{:.0%}"),
    ]
    return [_label(point), *("" if value is None else form.format(value) for value, form in cells)]


def _quality_row(point: Figures, text: str) -> list[str]:
    quality = point["quality"][text]
    differences = [_with_error(quality["minus"].get(anchor), "+") for anchor in ANCHORS]
    return [_label(point), _with_error(quality["kl"]), *differences, f"{quality['top1']:.1%}"]


def _with_error(estimate: Figures | None, sign: str = "") -> str:
    if not estimate:
        return ""
    error = estimate["standard_error"]
    return f"{estimate['mean']:{sign}.4f}" + ("" if error is None else f" ± {error:.4f}")


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = ("| " + " | ".join(row) + " |" for row in (["", *header], *rows))
    return "\n".join([first, "|---" * (len(header) + 1) + "|", *rest])
