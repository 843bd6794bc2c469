"""The ordinary layer and its parts, with the few steps that a GPU does in fewer launches."""

from collections.abc import Iterable

from torch import Tensor

from hotcold.backends.gpu.backend import GpuBackend
from hotcold.backends.gpu.delta import GpuDelta
from hotcold.backends.protocol import Handle
from hotcold.formats.weights import LayerWeights, Norm
from hotcold.layer_spec import DeltaSpec
from hotcold.model.batch import Batch
from hotcold.model.ffns.threshold import ThresholdFfn
from hotcold.model.layer import Layer
from hotcold.model.mixers.attention import Attention
from hotcold.placement.memory import snapshot_slots


class GpuThresholdFfn(ThresholdFfn):
    backend: GpuBackend

    def down(self, gate_up: Tensor, batch: Batch, add_to: Tensor | None) -> Tensor:
        site, cutoff = self.sites[1], self.cutoffs[1]
        return self.backend.project_activated(
            site, gate_up, self.spec, cutoff, batch.sparse, add_to
        )


class GpuAttention(Attention):
    backend: GpuBackend

    def norm_heads(self, heads: Tensor, norm: Norm) -> None:
        self.backend.norm_in_place(heads, norm, self.spec.norm_eps)


class GpuDeltaNet:
    """The stage keeps the snapshots of all such layers together: see `recurrent.py`."""

    def __init__(
        self, gpu: GpuBackend, spec: DeltaSpec, weights: LayerWeights, setting: float, slots: int
    ) -> None:
        assert weights.delta and gpu.arena
        self.backend, self.spec = gpu, spec
        self.sites = [gpu.load_site(weights.sites[site.name]) for site in spec.sites]
        self.cutoffs = [weights.cutoff(site, setting) for site in spec.sites]
        self._rates = gpu.load_rows(weights.delta.rates)
        self.delta = GpuDelta(gpu.arena, spec, weights.delta, slots)

    def new_state(self, capacity: int) -> None:
        return None

    def copy_state(self, source: Handle, target: Handle, length: int) -> None:
        raise TypeError("sequences on a GPU share their snapshots through the stage")

    def run(
        self, x: Tensor, batch: Batch, states: Iterable[Tensor], add_to: Tensor | None
    ) -> Tensor:
        """The one state is the step's table."""
        gpu, (table,) = self.backend, states
        rates = gpu.products.dot(self._rates, x, None, None, gpu.counters, exact=True)
        x = gpu.project(self.sites[0], x, self.cutoffs[0], batch.sparse)
        mixed = gpu.empty((len(x), self.spec.values))
        self.delta.run(x, rates, table, mixed)
        return gpu.project(self.sites[1], mixed, self.cutoffs[1], batch.sparse, add_to)


class GpuLayer(Layer):
    backend: GpuBackend

    def normed(self, hidden: Tensor, norm: Norm, part: Handle, batch: Batch) -> Tensor:
        part = getattr(part, "first_to_read", part)
        if not isinstance(part, GpuAttention | GpuDeltaNet | GpuThresholdFfn):
            return self.backend.norm(hidden, norm, self.config.norm_eps)
        site, cutoff, eps = part.sites[0], part.cutoffs[0], self.config.norm_eps
        return part.backend.norm_for(site, cutoff, batch.sparse, hidden, norm, eps)

    def _load_mixer(self, weights: LayerWeights, setting: float) -> GpuAttention | GpuDeltaNet:
        if isinstance(spec := self.spec.mixer, DeltaSpec):
            return GpuDeltaNet(self.backend, spec, weights, setting, snapshot_slots(self.config))
        self.backend.load_sinks(spec)
        return GpuAttention(self.backend, spec, weights, setting)
