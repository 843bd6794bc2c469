"""An FFN stored by neuron, which reads only the neurons that its predictor expects to fire."""

import numpy as np

from hotcold.backends.protocol import Array, Backend, arrays_of
from hotcold.formats.weights import SETTINGS, Cutoff, LayerWeights, Neurons, Predictor, Site
from hotcold.layer_spec import FfnSpec
from hotcold.model.batch import Batch
from hotcold.model.tally import Firings, Tally

_ALL = Cutoff(0)  # a zero's row is still never read, but does not count as skipped
_NONZERO = Cutoff(float(np.finfo(np.float32).tiny))


class LoadedPredictor:
    def __init__(self, backend: Backend, weights: Predictor, setting: float) -> None:
        self.backend, self.relu, self.normed = backend, weights.relu, weights.normed
        self.first, self.second = map(backend.load_site, (weights.first, weights.second))
        self.threshold = float(np.interp(setting, SETTINGS, weights.thresholds))
        self.arrays = arrays_of(backend)

    def scores(self, x: Array) -> Array:
        """(tokens, neurons)."""
        flags = self.arrays.flags(len(x), False)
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
    """Neurons whose rows one unit can read: all of an FFN's, or that unit's share."""

    def __init__(
        self, backend: Backend, spec: FfnSpec, neurons: Neurons, down: Site, tally: Firings
    ) -> None:
        self.backend, self.arrays = backend, arrays_of(backend)
        self.spec, self.tally, load = spec, tally, self.arrays.load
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
            values = self.arrays.where(active, values, self.resting)
        return ops.project(self.down, values, _NONZERO, self.arrays.flags(len(x), True), add_to)


class NeuronFfn:
    """The paper's neuron-aware FFN: it reads the rows of the neurons predicted to fire."""

    def __init__(
        self,
        backend: Backend,
        spec: FfnSpec,
        weights: LayerWeights,
        setting: float,
        tally: Tally,
    ) -> None:
        assert weights.neurons
        self.tally, self.predictor = tally, load_predictor(backend, weights.neurons, setting)
        self.neurons = NeuronSet(backend, spec, weights.neurons, weights.sites["down"], tally)

    def run(self, x: Array, residual: Array, batch: Batch, add_to: Array | None) -> Array:
        return self.neurons.run(x, self.predict(x, batch.sparse, residual), add_to)

    def predict(self, x: np.ndarray, sparse: np.ndarray, residual: np.ndarray) -> np.ndarray | None:
        """Each token's active neurons, or None for all."""
        if self.predictor is None or not sparse.any():
            return None
        ruled_out: np.ndarray = self.predictor.rules_out(x, residual, sparse)
        self.tally.ruled_out += int(np.count_nonzero(ruled_out))
        return ~ruled_out
