"""The two ways to run a set of neurons: by input thresholds, or by the paper's predictors."""

import numpy as np

from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.operators import Array, Backend
from hotcold.parts.common.part import LoadedPart
from hotcold.parts.common.sites import load_sites
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.tally import Firings, Tally
from hotcold.parts.common.weights import SETTINGS, Cutoff, LayerWeights, Neurons, Predictor, Site

_ALL = Cutoff(0)  # a zero's row is still never read, but does not count as skipped
_NONZERO = Cutoff(float(np.finfo(np.float32).tiny))


class ThresholdNeurons(LoadedPart):
    """Stored by input channel, so that the rows of small inputs are skipped."""

    def __init__(
        self,
        backend: Backend,
        spec: NeuronSpec,
        weights: LayerWeights,
        setting: float,
        tally: Firings,
    ) -> None:
        self.backend, self.spec, self.tally = backend, spec, tally
        self.sites = load_sites(backend, weights, spec.sites, setting)
        self.first_site = self.sites[0]

    def run(
        self, x: Array, residual: Array, batch: Batch, states: LayerStates, add_to: Array | None
    ) -> Array:
        gate_up, down = self.sites
        x = gate_up.project(x, batch)
        self.tally.add_firings(self.spec, *self.spec.halves(x))
        return self.backend.project_activated(
            down.handle, x, self.spec, down.cutoff, batch.sparse, add_to
        )


class LoadedPredictor:
    def __init__(self, backend: Backend, weights: Predictor, setting: float) -> None:
        self.backend, self.relu, self.normed = backend, weights.relu, weights.normed
        self.first, self.second = map(backend.load_site, (weights.first, weights.second))
        self.threshold = float(np.interp(setting, SETTINGS, weights.thresholds))

    def scores(self, x: Array) -> Array:
        """(tokens, neurons)."""
        flags = self.backend.flags(len(x), False)
        x = self.backend.project(self.first, x, _ALL, flags)
        if self.relu:
            x = self.backend.activate(x, None, "relu")
        return self.backend.project(self.second, x, _ALL, flags)

    def rules_out(self, x: Array, residual: Array, sparse: Array) -> Array:
        """(tokens, neurons). Dense tokens keep every neuron. A NaN goes on, to end in an error."""
        return (self.scores(x if self.normed else residual) < self.threshold) & sparse[:, None]


def load_predictor(backend: Backend, neurons: Neurons, setting: float) -> LoadedPredictor | None:
    if neurons.predictor and setting > 0:
        return LoadedPredictor(backend, neurons.predictor, setting)
    return None


class NeuronSet:
    """Neurons whose rows one device can read: all of a layer's, or that device's share."""

    def __init__(
        self, backend: Backend, spec: NeuronSpec, neurons: Neurons, down: Site, tally: Firings
    ) -> None:
        self.backend, self.spec, self.tally, load = backend, spec, tally, backend.load
        self.gate = backend.load_rows(neurons.gate.rows), load(neurons.gate.bias)
        self.up = neurons.up and (backend.load_rows(neurons.up.rows), load(neurons.up.bias))
        self.down, self.resting = backend.load_site(down), load(down.centre)

    def run(self, x: Array, active: Array | None, add_to: Array | None) -> Array:
        """The sum over each token's active neurons, or over all."""
        ops, spec = self.backend, self.spec
        gate, up = ops.dot(self.gate[0], x, active, self.gate[1]), None
        if self.up:
            needed = gate > spec.relu_threshold if spec.rectified else active
            up = ops.dot(self.up[0], x, needed, self.up[1])
        self.tally.add_firings(spec, gate, up)
        values = ops.activate(gate, up, spec.activation, spec.relu_threshold)
        del gate, up  # a GPU's scratch is counted
        if active is not None and not spec.rectified:
            values = ops.where(active, values, self.resting)
        return ops.project(self.down, values, _NONZERO, ops.flags(len(x), True), add_to)


class PredictedNeurons(LoadedPart):
    """Stored by neuron, so that only those predicted to fire are read."""

    def __init__(
        self,
        backend: Backend,
        spec: NeuronSpec,
        weights: LayerWeights,
        setting: float,
        tally: Tally,
    ) -> None:
        assert weights.neurons
        self.tally, self.predictor = tally, load_predictor(backend, weights.neurons, setting)
        self.neurons = NeuronSet(backend, spec, weights.neurons, weights.sites["down"], tally)

    def run(
        self, x: Array, residual: Array, batch: Batch, states: LayerStates, add_to: Array | None
    ) -> Array:
        return self.neurons.run(x, self.predict(x, batch.sparse, residual), add_to)

    def predict(self, x: np.ndarray, sparse: np.ndarray, residual: np.ndarray) -> np.ndarray | None:
        """Each token's active neurons, or None for all."""
        if self.predictor is None or not sparse.any():
            return None
        ruled_out: np.ndarray = self.predictor.rules_out(x, residual, sparse)
        self.tally.add_ruled_out(ruled_out)
        return ~ruled_out
