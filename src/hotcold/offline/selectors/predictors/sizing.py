"""Each layer's predictor, at the width that the layer needs."""

from bisect import bisect_left
from collections.abc import Callable
from importlib.util import find_spec

from threadpoolctl import threadpool_limits

from hotcold.errors import InputError
from hotcold.offline.profiling.skew import skew
from hotcold.offline.selectors.predictors.judge import Judge, Verdict
from hotcold.offline.selectors.predictors.problem import Fitted, Problem

_PAYS = 0.9  # of the exact FFN's reads: a predictor misses firings, so a tie is a loss
_EXCESS = 2.25  # the goal of full effort: neurons selected over those that fire
_IDLE = 0.2  # and, which binds in dense layers, the share selected of those that do not

Found = tuple[Fitted, Verdict]


def require_trainer() -> None:
    """Fails unless full effort can run."""
    if find_spec("torch") is None:
        raise InputError('training predictors needs PyTorch: pip install "hotcold[train]"')


def widths(problem: Problem, most_width: int) -> list[int]:
    """The widths to choose from, each about 1.4 times the last."""
    most = max(1, min(most_width, problem.spec.width, problem.spec.count))
    step = 32 if most >= 96 else 16 if most >= 48 else min(8, most)
    top = most // step
    return [step * n for n in sorted({top, *(round(2 ** (i / 2)) for i in range(24))}) if n <= top]


def fit_predictor(problem: Problem, effort: str, most_width: int, threads: int) -> Fitted | None:
    """None if computing every gate is about as cheap, which only ReLU kinds can fall back on."""
    # SciPy is slow to import. Its BLAS must be loaded before threads are limited.
    from hotcold.offline.selectors.predictors.lowrank import LowRank

    if effort == "full":
        require_trainer()
    ladder = widths(problem, most_width)
    with threadpool_limits(threads):
        closed = LowRank(problem, ladder[-1])
        fits = {width: closed.cut(width) for width in ladder}
        judge = Judge(problem, fits[ladder[-1]].resting)
        found = {width: (fitted, judge(fitted)) for width, fitted in fits.items()}
        cheapest = min(ladder, key=lambda width: found[width][1].reads)
        if effort == "full":
            from hotcold.offline.selectors.predictors.mlp import Trainer, torch_threads

            with torch_threads(threads):
                trainer = Trainer(problem, fits[cheapest], judge)
                if not problem.spec.rectified:  # no true share to size it by
                    return trainer.train(fits[cheapest])[0]
                return _adapt(found, trainer.train, judge, skew(closed.counts))
    pays = found[cheapest][1].reads <= _PAYS * judge.exact_reads
    return fits[cheapest] if pays or not problem.spec.rectified else None


def _adapt(
    found: dict[int, Found], train: Callable[[Fitted], Found], judge: Judge, layer_skew: float
) -> Fitted | None:
    """The narrowest predictor that selects few enough neurons, or else about the most exact."""
    share, ladder = judge.true_share, list(found)
    goal = min(_EXCESS * share, share + _IDLE * (1 - share))
    # Training never loses to the closed form, so no width above one that suffices is tried.
    enough = [i for i, width in enumerate(ladder) if found[width][1].selected <= goal]
    low, high = 0, min(enough, default=len(ladder) - 1)
    # A layer with a fifth of its neurons firing, and all alike, starts at the widest.
    guess = ladder[-1] * (share / 0.2 * layer_skew / 0.8) ** 0.25
    index = min(high, bisect_left(ladder, guess))
    while low <= high:
        found[ladder[index]] = _, verdict = train(found[ladder[index]][0])
        low, high = (low, index - 1) if verdict.selected <= goal else (index + 1, high)
        index = (low + high + 1) // 2

    paying = [pair for pair in found.values() if pair[1].reads <= _PAYS * judge.exact_reads]
    least = min((verdict.selected for _, verdict in paying), default=0)
    limit = goal if least <= goal else 1.05 * least
    return next((fitted for fitted, verdict in paying if verdict.selected <= limit), None)
