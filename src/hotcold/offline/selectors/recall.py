"""A predictor's thresholds, and what it catches and skips at each."""

from typing import NamedTuple

import numpy as np

from hotcold.formats.manifest import Prediction
from hotcold.offline.profiling.profile import RESIDUAL, Recording
from hotcold.parts.common.neurons import LoadedPredictor
from hotcold.parts.common.operators import Backend
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import SETTINGS, LayerWeights, Predictor

_MOST_TOKENS = 2048
# The share of firings that a ReLU's predictor may miss. At the reported setting it is 4%, which
# leaves a recall of 95% on text that had no part in choosing the threshold.
_MISSED = 0.04 * (SETTINGS / 0.3) ** 2


def reported_setting(rectified: bool) -> float:
    """Where recall is reported: near 95% for a ReLU, and otherwise at half of the neurons."""
    return 0.3 if rectified else 0.5


class Outcomes(NamedTuple):
    """The arrays are (tokens, neurons), in the stored order."""

    spec: NeuronSpec
    scores: np.ndarray  # infinite without a predictor
    gate_open: np.ndarray
    fired: np.ndarray

    def fit_thresholds(self) -> np.ndarray:
        """Equal recall in every layer for a ReLU; otherwise a setting is the share to rule out."""
        by_recall = self.spec.rectified and self.fired.any()
        scores = np.sort(self.scores[self.fired] if by_recall else self.scores, axis=None)
        return np.take(scores, ((_MISSED if by_recall else SETTINGS) * len(scores)).astype(int))

    def rows_skipped(self, predictor: Predictor | None) -> np.ndarray:
        """The share of the FFN's weights that go unread at each of SETTINGS."""
        thresholds = np.where(SETTINGS > 0, predictor.thresholds if predictor else 0, -np.inf)
        by_matrix = [self.scores]  # the scores of the rows that are read unless ruled out
        if self.spec.rectified:
            needed = [self.gate_open, self.fired] if self.spec.gated else [self.fired]
            by_matrix += [self.scores[rows] for rows in needed]
        read = [
            scores.size - np.searchsorted(np.sort(scores, axis=None), thresholds.astype(np.float32))
            for scores in by_matrix
        ]
        return np.asarray(1 - np.mean(read, axis=0) / self.scores.size)

    def assess(self, predictor: Predictor) -> Prediction:
        setting = reported_setting(self.spec.rectified)
        predicted = self.scores >= np.interp(setting, SETTINGS, predictor.thresholds)
        masks = self.fired, predicted, self.fired & predicted
        return Prediction(*(float(mask.mean()) for mask in masks))


def observe(
    backend: Backend,
    spec: NeuronSpec,
    source: LayerWeights,
    order: np.ndarray,
    predictor: Predictor | None,
    seen: Recording,
    tokens: np.ndarray,
) -> Outcomes:
    """The stored predictor's scores for the flagged tokens, beside the source's firings."""
    chosen = np.flatnonzero(tokens)
    chosen = chosen[:: -(-len(chosen) // _MOST_TOKENS)]
    first, x = source.sites["gate_up"], seen.inputs["gate_up"][chosen]
    gate, up = spec.halves(first.rows.axpy(x) + first.bias)
    if predictor:
        x = x if predictor.normed else seen.inputs[RESIDUAL][chosen]
        scores = LoadedPredictor(backend, predictor, 0).scores(x)
    else:
        scores = np.full(gate.shape, np.inf, np.float32)
    gate_open, fired = gate > spec.relu_threshold, spec.fires(gate, up)
    return Outcomes(spec, scores, gate_open[:, order], fired[:, order])
