"""An FFN stored by input channel, which skips the rows of small inputs."""

from hotcold.backends.protocol import Array, Backend
from hotcold.formats.weights import LayerWeights
from hotcold.layer_spec import FfnSpec
from hotcold.model.batch import Batch
from hotcold.model.tally import Firings


class ThresholdFfn:
    def __init__(
        self, backend: Backend, spec: FfnSpec, weights: LayerWeights, setting: float, tally: Firings
    ) -> None:
        self.backend, self.spec, self.tally = backend, spec, tally
        self.sites = [backend.load_site(weights.sites[site.name]) for site in spec.sites]
        self.cutoffs = [weights.cutoff(site, setting) for site in spec.sites]

    def run(self, x: Array, residual: Array, batch: Batch, add_to: Array | None) -> Array:
        x = self.backend.project(self.sites[0], x, self.cutoffs[0], batch.sparse)
        self.tally.add_firings(self.spec, *self._halves(x))
        return self.down(x, batch, add_to)

    def down(self, gate_up: Array, batch: Batch, add_to: Array | None) -> Array:
        ops, spec = self.backend, self.spec
        x = ops.activate(*self._halves(gate_up), spec.activation, spec.relu_threshold)
        return ops.project(self.sites[1], x, self.cutoffs[1], batch.sparse, add_to)

    def _halves(self, x: Array) -> tuple[Array, Array | None]:
        return x[:, : self.spec.neurons], x[:, self.spec.neurons :] if self.spec.gated else None
