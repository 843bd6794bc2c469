"""What `Score` gives, for several models at once, added up over slices of the vocabulary."""

from collections.abc import Sequence

import numpy as np

from hotcold.config import ModelConfig
from hotcold.offline.quality.score import Score
from hotcold.offline.quality.sliced import head_of, log_totals, target_logits
from hotcold.parts.common.weights import OuterWeights

# What is known of a token's logits within some slices: the logarithm of their exponentials' sum,
# the largest and whose it is, the target's, and the source's expectation of its lead over them.
_TOTAL, _PEAK, _BEST, _TARGET, _LEAD = _FIGURES = range(5)


class Scoring:
    def __init__(self, config: ModelConfig, hidden: np.ndarray, targets: np.ndarray) -> None:
        """`hidden` is (models, tokens, width), after the last layer, and the source is the first
        model. `targets` has each token's successor."""
        self._config, self.hidden, self.targets = config, hidden, targets
        self.sums = np.zeros((len(_FIGURES), *hidden.shape[:2]))
        self.sums[[_TOTAL, _PEAK]] = -np.inf

    def of_slice(self, rows: slice, source: OuterWeights, packed: OuterWeights) -> np.ndarray:
        """For `add`, from heads that have only these rows. Any thread may call it."""
        sums, head = np.empty_like(self.sums), head_of(self._config, packed)
        truth = head_of(self._config, source).logits(self.hidden[0])
        chances = np.exp(truth - truth.max(axis=1, keepdims=True))
        total = chances.sum(axis=1, dtype=float)
        for model, hidden in enumerate(self.hidden):
            logits, own = head.logits(hidden) if model else truth, sums[:, model]
            own[_TOTAL], own[_PEAK] = log_totals(logits), logits.max(axis=1)
            own[_BEST] = rows.start + logits.argmax(axis=1)
            own[_TARGET] = target_logits(logits, self.targets, rows)
            own[_LEAD] = (chances * (truth - logits)).sum(axis=1, dtype=float) / total
        return sums

    def add(self, more: np.ndarray) -> None:
        sums = self.sums
        totals = np.logaddexp(sums[_TOTAL], more[_TOTAL])
        share = np.exp(more[_TOTAL, 0] - totals[0])  # of the source's chances so far
        sums[_LEAD] += share * (more[_LEAD] - sums[_LEAD])
        sums[_BEST] = np.where(more[_PEAK] > sums[_PEAK], more[_BEST], sums[_BEST])
        sums[_PEAK] = np.maximum(sums[_PEAK], more[_PEAK])
        sums[_TARGET] += more[_TARGET]
        sums[_TOTAL] = totals

    def scores(self) -> Sequence[Score]:
        """Each model's, once every slice has been added."""
        totals, _, best, targets, lead = self.sums
        figures = lead - totals[0] + totals, best == best[0], totals - targets
        each = np.sum(figures, axis=2).T.tolist()
        return [Score(len(self.targets), kl, agreed, surprise) for kl, agreed, surprise in each]
