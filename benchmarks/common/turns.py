"""Any number of engines timed as `hotcold bench` times its few: in turns, on the same text."""

import resource
from collections.abc import Mapping
from statistics import median
from typing import Any

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.measure.speed import (
    _LEAD,
    _PROBE_MIB,
    _bandwidth,
    _decode_rate,
    _Ours,
    _real_text,
    _Runner,
)
from hotcold.text.tokenizer import Tokenizer

Round = dict[str, dict[str, float]]  # each engine's figures, by its name


def timed_text(tokenizer: Tokenizer, decoded: int) -> list[int]:
    """A short prompt, and the tokens to decode after it."""
    return _real_text(tokenizer, _LEAD + decoded)


class Turns:
    def __init__(self, backend: CpuBackend, runners: Mapping[str, _Runner], text: list[int]):
        self._backend, self._runners, self._text = backend, runners, text
        self._probe = np.ones((_PROBE_MIB, 1 << 18), np.float32)
        for runner in runners.values():
            runner.prefill(text[:_LEAD])  # brings the weights into memory

    def round(self, number: int) -> Round:
        """Every other round runs backwards."""
        names = list(self._runners)[:: -1 if number % 2 else 1]
        return {name: self._turn(self._runners[name]) for name in names}

    def _turn(self, runner: _Runner) -> dict[str, float]:
        figures = {"bandwidth": _bandwidth(self._backend, self._probe)}
        faults = _disk_faults()
        figures["rate"] = _decode_rate(runner, self._text)
        figures["disk_faults"] = _disk_faults() - faults
        if isinstance(runner, _Ours):
            figures |= {"bytes": runner.usage.bytes_per_step, "skipped": runner.usage.skipped}
        return figures


def _disk_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def ratio(rounds: list[Round], name: str, baseline: str) -> float:
    return median(turns[name]["rate"] / turns[baseline]["rate"] for turns in rounds)


def summary(rounds: list[Round], name: str) -> dict[str, Any]:
    turns = [turns[name] for turns in rounds]
    rate = median(turn["rate"] for turn in turns)
    figures = {
        "tokens_per_second": rate,
        "runs": [turn["rate"] for turn in turns],
        "disk_faults": sum(turn.get("disk_faults", 0) for turn in turns),  # many: memory was short
    }
    if read := turns[-1].get("bytes"):
        figures |= {
            "skipped": turns[-1]["skipped"],
            "mb_per_token": read / 1e6,
            "gb_per_second": read * rate / 1e9,
            "share_of_bandwidth": median(read * t["rate"] / t["bandwidth"] / 1e9 for t in turns),
        }
    return figures


def bandwidth(rounds: list[Round]) -> float:
    """In GB/s."""
    return median(turn["bandwidth"] for turns in rounds for turn in turns.values())
