"""A mixture of experts: the router is an exact predictor, and rows are skipped inside its picks."""

from typing import Protocol

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.protocol import (
    Array,
    Backend,
    ExpertBackend,
    Picks,
    RoutingBackend,
    load_norm,
)
from hotcold.formats.weights import EXPERT_NORMS, Experts, LayerWeights
from hotcold.layer_spec import ExpertsSpec, FfnSpec, Routing
from hotcold.model.batch import Batch
from hotcold.model.ffns.disk_experts import mix_from_disk
from hotcold.model.ffns.threshold import ThresholdFfn
from hotcold.model.tally import Tally
from hotcold.weights.tiered import DiskExperts

# The shared expert's gate is a router with nothing to choose from.
_GATE = Routing(experts=1, picks=1, scoring="sigmoid", renormalize=False)


class Routed(Protocol):
    def mix(self, x: Array, picks: Picks, batch: Batch, add_to: Array | None) -> Array:
        """The sum of each token's picked experts. `picks` may leave some to another device."""


class RoutedExperts:
    """On the host: in RAM, or partly on disk."""

    def __init__(self, backend: Backend, spec: FfnSpec, weights: Experts, setting: float) -> None:
        assert isinstance(backend, ExpertBackend)
        self.backend, self.spec, self.cutoffs = backend, spec, weights.cutoffs(setting)
        self.on_disk = weights.each if isinstance(weights.each, DiskExperts) else None
        self.experts = None if self.on_disk else backend.load_experts(weights.each, spec)

    def mix(self, x: Array, picks: Picks, batch: Batch, add_to: Array | None) -> Array:
        if not self.on_disk:
            return self.backend.mix(self.experts, x, picks, self.cutoffs, batch.sparse, add_to)
        cpu = self.backend
        assert isinstance(cpu, CpuBackend)
        out = mix_from_disk(cpu, self.on_disk, self.spec, x, picks, self.cutoffs, batch.sparse)
        return out if add_to is None else np.add(add_to, out, out=add_to)


class ExpertFfn:
    shared_kind = ThresholdFfn  # of the FFN that every token runs as well, if there is one

    def __init__(
        self,
        backend: Backend,
        spec: ExpertsSpec,
        weights: LayerWeights,
        setting: float,
        tally: Tally,
        eps: float = 0,
        routed: Routed | None = None,
    ) -> None:
        """`eps` is that of any norms of the shared expert's output and of the others'. `routed`
        takes the place of experts on this backend, as when devices share them."""
        assert isinstance(backend, RoutingBackend)
        assert weights.experts
        self.backend, self.spec, self.tally = backend, spec, tally
        self.router = backend.load_router(weights.experts.router, spec.routing)
        self.routed = routed or RoutedExperts(backend, spec.expert, weights.experts, setting)
        unprofiled, gate = Tally(), weights.experts.shared_gate
        self.shared = spec.shared and self.shared_kind(
            backend, spec.shared, weights, setting, unprofiled
        )
        self._shared_gate = backend.load_router(gate, _GATE) if gate else None
        norms = [weights.more_norms[name] for name in EXPERT_NORMS if name in weights.more_norms]
        self._norms, self._eps = [load_norm(backend, norm) for norm in norms], eps
        self.fused_picks = np.zeros((1, spec.routing.picks), np.int32)  # a fused layer's latest

    def run(self, x: Array, residual: Array, batch: Batch, add_to: Array | None) -> Array:
        picks = self.backend.route(self.router, x)
        self.tally.add_picks(picks.experts)
        if not self.shared:
            return self.routed.mix(x, picks, batch, add_to)
        # First, since x can be the residual that the experts add to.
        shared = self.shared.run(x, residual, batch, None)
        if self._shared_gate:
            shared *= self.backend.route(self._shared_gate, x).weights
        out = self.routed.mix(x, picks, batch, None if self._norms else add_to)
        if self._norms:
            pairs = zip((shared, out), self._norms, strict=True)
            shared, out = (self.backend.norm(part, norm, self._eps) for part, norm in pairs)
            if add_to is not None:
                add_to += out
                out = add_to
        out += shared
        return out
