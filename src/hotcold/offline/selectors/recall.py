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


class Outcomes(NamedTuple):
    """(tokens, neurons), in the stored order."""

    scores: np.ndarray  # infinite without a predictor
    gate_open: np.ndarray
    fired: np.ndarray


def reported_setting(rectified: bool) -> float:
    """Where recall is reported: near 95% for a ReLU, and otherwise at half of the neurons."""
    return 0.3 if rectified else 0.5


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
    gate, up = spec.halves(x @ first.rows.decode() + first.bias)
    fired = spec.fires(gate, up)[:, order]
    if predictor:
        x = x if predictor.normed else seen.inputs[RESIDUAL][chosen]
        scores = LoadedPredictor(backend, predictor, 0).scores(x)
    else:
        scores = np.full(gate.shape, np.inf, np.float32)
    return Outcomes(scores, (gate > spec.relu_threshold)[:, order], fired)


def fit_predictor_thresholds(spec: NeuronSpec, outcomes: Outcomes) -> np.ndarray:
    """Equal recall in every layer for a ReLU; otherwise a setting is the share to rule out."""
    by_recall = spec.rectified and outcomes.fired.any()
    scores = np.sort(outcomes.scores[outcomes.fired] if by_recall else outcomes.scores, axis=None)
    return np.take(scores, ((_MISSED if by_recall else SETTINGS) * len(scores)).astype(int))


def rows_skipped(spec: NeuronSpec, outcomes: Outcomes, predictor: Predictor | None) -> np.ndarray:
    """The share of the FFN's weights that go unread at each of SETTINGS."""
    thresholds = np.where(SETTINGS > 0, predictor.thresholds if predictor else 0, -np.inf)

    def read(scores: np.ndarray) -> np.ndarray:
        below = np.searchsorted(np.sort(scores, axis=None), thresholds.astype(np.float32))
        return np.asarray((scores.size - below) / outcomes.scores.size)

    gate = read(outcomes.scores)
    if not spec.rectified:
        return np.asarray(1 - gate)
    matrices = [gate, read(outcomes.scores[outcomes.fired])]
    if spec.gated:
        matrices.insert(1, read(outcomes.scores[outcomes.gate_open]))
    return np.asarray(1 - np.mean(matrices, axis=0))


def assess(spec: NeuronSpec, outcomes: Outcomes, predictor: Predictor) -> Prediction:
    threshold = np.interp(reported_setting(spec.rectified), SETTINGS, predictor.thresholds)
    predicted = outcomes.scores >= threshold
    masks = outcomes.fired, predicted, outcomes.fired & predicted
    return Prediction(*(float(np.count_nonzero(mask) / mask.size) for mask in masks))
