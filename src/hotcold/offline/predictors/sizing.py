"""Each layer's predictor, at the width that the layer needs."""

from importlib.util import find_spec

import numpy as np
from threadpoolctl import threadpool_limits

from hotcold.errors import InputError
from hotcold.offline.predictors.judge import Judge
from hotcold.offline.predictors.lowrank import LowRank
from hotcold.offline.predictors.problem import Fitted, Problem

_PAYS = 0.9  # of the exact FFN's reads: a predictor misses firings, so a tie is a loss


def require_trainer() -> None:
    """Fails unless full effort can run."""
    if find_spec("torch") is None:
        raise InputError("training predictors needs PyTorch: pip install 'hotcold[train]'")


def skew(counts: np.ndarray) -> float:
    """The share of neurons that gives 80% of firings: 0.8 if all are alike, or if none fires."""
    totals = np.cumsum(np.sort(counts)[::-1], dtype=np.float64)
    if not totals[-1]:
        return 0.8
    return (int(np.searchsorted(totals, 0.8 * totals[-1])) + 1) / len(counts)


def widths(problem: Problem, most_width: int) -> list[int]:
    """The widths to choose from, each about 1.4 times the last."""
    most = max(1, min(most_width, problem.config.width, problem.config.ffn_width))
    step = 32 if most >= 96 else 16 if most >= 48 else min(8, most)
    top = most // step
    return [step * n for n in sorted({top, *(round(2 ** (i / 2)) for i in range(24))}) if n <= top]


def fit_predictor(problem: Problem, effort: str, most_width: int, threads: int) -> Fitted | None:
    """None if computing every gate is about as cheap, which only ReLU kinds can fall back on."""
    if effort == "full":
        require_trainer()
    ladder = widths(problem, most_width)
    with threadpool_limits(threads):
        closed = LowRank(problem, ladder[-1])
        judge = Judge(problem, closed.resting)
        verdicts = {width: judge(closed.cut(width)) for width in ladder}
        width = min(ladder, key=lambda width: verdicts[width].reads)
    if problem.config.rectified and verdicts[width].reads > _PAYS * judge.exact_reads:
        return None
    return closed.cut(width)
