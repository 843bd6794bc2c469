"""A layer's feed-forward network, by input channel or by neuron."""

from typing import Protocol

import numpy as np

from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig
from hotcold.formats.weights import SETTINGS, Cutoff, LayerWeights, Predictor
from hotcold.model.tally import Tally

_ALL = Cutoff(0)  # a zero's row is still never read, but does not count as skipped
_NONZERO = Cutoff(float(np.finfo(np.float32).tiny))


class Ffn(Protocol):
    def run(
        self, x: np.ndarray, residual: np.ndarray, sparse: np.ndarray, add_to: np.ndarray | None
    ) -> np.ndarray:
        """The FFN of x, which is the residual after its norm."""


class ThresholdFfn:
    """Skips the rows of small inputs."""

    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        weights: LayerWeights,
        setting: float,
        tally: Tally,
    ) -> None:
        self.backend, self.config, self.tally = backend, config, tally
        self.sites = [backend.load_site(weights.sites[name]) for name in ("gate_up", "down")]
        self.cutoffs = [weights.cutoff(name, setting) for name in ("gate_up", "down")]

    def run(
        self, x: np.ndarray, residual: np.ndarray, sparse: np.ndarray, add_to: np.ndarray | None
    ) -> np.ndarray:
        ops, config, width = self.backend, self.config, self.config.ffn_width
        x = ops.project(self.sites[0], x, self.cutoffs[0], sparse)
        gate, up = x[:, :width], x[:, width:] if config.gated else None
        self.tally.add_firings(config, gate, up)
        x = ops.activate(gate, up, config.activation, config.relu_threshold)
        return ops.project(self.sites[1], x, self.cutoffs[1], sparse, add_to)


class LoadedPredictor:
    def __init__(self, backend: Backend, weights: Predictor, setting: float) -> None:
        self.backend, self.relu, self.normed = backend, weights.relu, weights.normed
        self.first, self.second = map(backend.load_site, (weights.first, weights.second))
        self.threshold = float(np.interp(setting, SETTINGS, weights.thresholds))

    def scores(self, x: np.ndarray) -> np.ndarray:
        """(tokens, neurons)."""
        flags = np.zeros(len(x), bool)
        x = self.backend.project(self.first, x, _ALL, flags)
        if self.relu:
            x = self.backend.activate(x, None, "relu")
        return self.backend.project(self.second, x, _ALL, flags)


class NeuronFfn:
    """The paper's neuron-aware FFN: it reads the rows of the neurons predicted to fire."""

    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        weights: LayerWeights,
        setting: float,
        tally: Tally,
    ) -> None:
        assert weights.neurons
        self.backend, self.config, self.tally = backend, config, tally
        self.neurons = neurons = weights.neurons
        self.gate = backend.load_rows(neurons.gate.rows)
        self.up = neurons.up and backend.load_rows(neurons.up.rows)
        self.down = backend.load_site(weights.sites["down"])
        self.resting = weights.sites["down"].centre
        self.predictor = None
        if neurons.predictor and setting > 0:
            self.predictor = LoadedPredictor(backend, neurons.predictor, setting)

    def run(
        self, x: np.ndarray, residual: np.ndarray, sparse: np.ndarray, add_to: np.ndarray | None
    ) -> np.ndarray:
        ops, config, neurons = self.backend, self.config, self.neurons
        active = self.predict(x, sparse, residual)
        gate, up = ops.dot(self.gate, x, active, neurons.gate.bias), None
        if neurons.up:
            needed = gate > config.relu_threshold if config.rectified else active
            up = ops.dot(self.up, x, needed, neurons.up.bias)
        self.tally.add_firings(config, gate, up)
        values = ops.activate(gate, up, config.activation, config.relu_threshold)
        if active is not None and not config.rectified:
            values = np.where(active, values, self.resting)
        return ops.project(self.down, values, _NONZERO, np.ones(len(x), bool), add_to)

    def predict(self, x: np.ndarray, sparse: np.ndarray, residual: np.ndarray) -> np.ndarray | None:
        """Each token's active neurons, or None for all. Dense tokens keep every neuron."""
        if self.predictor is None or not sparse.any():
            return None
        scores = self.predictor.scores(x if self.predictor.normed else residual)
        active = ~(scores < self.predictor.threshold)  # a NaN goes on, to end in an error
        active[~sparse] = True
        self.tally.ruled_out += active.size - int(np.count_nonzero(active))
        return active
