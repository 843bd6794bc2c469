"""How well a predictor selects on held-out tokens, and what it makes a token read."""

from typing import NamedTuple

import numpy as np

from hotcold.offline.selectors.predictors.problem import Fitted, Problem, spread

RECALL = 0.96  # on the tokens that choose a predictor, so that other text gets 95%
_BINS = 4096


class Verdict(NamedTuple):
    selected: float  # the share of neurons, at RECALL
    reads: float  # the predictor's weights and the selected ones, in units of the gate matrix


def threshold_for(scores: np.ndarray, worth: np.ndarray, recall: float) -> float:
    """About the highest threshold whose selection holds that share of the worth."""
    if not worth.any():
        return float("inf")
    if worth.dtype == bool:
        return float(np.quantile(scores[worth], 1 - recall, method="lower"))
    # Bins in place of a sort. Far scores join the outer bins, so that the others stay narrow.
    low, high = np.quantile(spread(scores, 64), [0.001, 0.999]).tolist()
    step = max(high - low, 1e-6) / _BINS
    bins = np.clip((scores - low) / step, 0, _BINS).astype(np.intp)
    lost = np.cumsum(np.bincount(bins.ravel(), worth.ravel()))
    last = int(np.searchsorted(lost, (1 - recall) * lost[-1], side="right"))
    return low + last * step if last else float(scores.min())


class Judge:
    """Compares one layer's predictors on the same tokens."""

    def __init__(self, problem: Problem, resting: np.ndarray) -> None:
        self._spec = problem.spec
        self._x = problem.sample(problem.held_out)
        self._worth = problem.worth(self._x, resting)
        self.true_share = np.count_nonzero(self._worth) / self._worth.size
        # What a ReLU kind reads with no predictor: every gate, and the rest of what fires.
        self.exact_reads = self._ffn_reads(1)

    def __call__(self, fitted: Fitted) -> Verdict:
        spec = self._spec
        scores = fitted.scores(self._x)
        selected = float(np.mean(scores >= threshold_for(scores, self._worth, RECALL)))
        live = np.count_nonzero(fitted.hidden(self._x)) / len(self._x)  # a zero's row is not read
        own = fitted.width / spec.count + float(live) / spec.width
        return Verdict(selected, own + self._ffn_reads(selected))

    def _ffn_reads(self, selected: float) -> float:
        spec = self._spec
        after_gate = 2 if spec.gated else 1  # any up projection, and down
        return selected + after_gate * (self.true_share if spec.rectified else selected)
