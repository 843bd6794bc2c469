"""A mixture of experts: the router is an exact predictor, and rows are skipped inside its picks."""

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.protocol import Array, Backend, ExpertBackend, Picks, load_norm
from hotcold.formats.weights import EXPERT_NORMS, LayerWeights
from hotcold.layer_spec import ExpertsSpec, Routing
from hotcold.model.batch import Batch
from hotcold.model.ffns.disk_experts import mix_from_disk
from hotcold.model.ffns.threshold import ThresholdFfn
from hotcold.model.tally import Tally
from hotcold.weights.store import DiskExperts

# The shared expert's gate is a router with nothing to choose from.
_GATE = Routing(experts=1, picks=1, scoring="sigmoid", renormalize=False)


class SharedExpert:
    """The FFN that every token of a routed layer runs."""

    def __init__(
        self, backend: Backend, spec: ExpertsSpec, weights: LayerWeights, setting: float
    ) -> None:
        assert isinstance(backend, ExpertBackend)
        assert spec.shared
        assert weights.experts
        self.backend, gate = backend, weights.experts.shared_gate
        self.ffn = ThresholdFfn(backend, spec.shared, weights, setting, Tally())  # not profiled
        self.gate = backend.load_router(gate, _GATE) if gate else None

    def run(self, x: Array, residual: Array, batch: Batch) -> Array:
        out = self.ffn.run(x, residual, batch, None)
        if self.gate:
            out *= self.backend.route(self.gate, x).weights
        return out


class ExpertFfn:
    def __init__(
        self,
        backend: Backend,
        spec: ExpertsSpec,
        weights: LayerWeights,
        setting: float,
        tally: Tally,
        eps: float = 0,
    ) -> None:
        """`eps` is that of any norms of the shared expert's output and of the others'."""
        assert isinstance(backend, ExpertBackend)
        assert weights.experts
        self.backend, self.spec, self.tally = backend, spec, tally
        self.router = backend.load_router(weights.experts.router, spec.routing)
        each = weights.experts.each
        self.on_disk = each if isinstance(each, DiskExperts) else None
        self.experts = None if self.on_disk else backend.load_experts(each, spec.expert)
        self.cutoffs = weights.experts.cutoffs(setting)
        self.shared = SharedExpert(backend, spec, weights, setting) if spec.shared else None
        norms = [weights.more_norms[name] for name in EXPERT_NORMS if name in weights.more_norms]
        self._norms, self._eps = [load_norm(backend, norm) for norm in norms], eps
        self.fused_picks = np.zeros((1, spec.routing.picks), np.int32)  # a fused layer's latest

    def run(self, x: Array, residual: Array, batch: Batch, add_to: Array | None) -> Array:
        picks = self.route(x)
        # First, since x can be the residual that the experts add to.
        shared = self.shared.run(x, residual, batch) if self.shared else None
        out = self.mix(x, picks, batch, None if self._norms else add_to)
        if self._norms:
            pairs = zip((shared, out), self._norms, strict=True)
            shared, out = (self.backend.norm(part, norm, self._eps) for part, norm in pairs)
            if add_to is not None:
                add_to += out
                out = add_to
        if shared is not None:
            out += shared
        return out

    def route(self, x: Array) -> Picks:
        picks = self.backend.route(self.router, x)
        self.tally.add_picks(picks.experts)
        return picks

    def mix(self, x: Array, picks: Picks, batch: Batch, add_to: Array | None) -> Array:
        """The routed experts' part. `picks` may leave some to another device."""
        sparse = batch.sparse
        if not self.on_disk:
            return self.backend.mix(self.experts, x, picks, self.cutoffs, sparse, add_to)
        assert isinstance(self.backend, CpuBackend)
        spec = self.spec.expert
        out = mix_from_disk(self.backend, self.on_disk, spec, x, picks, self.cutoffs, sparse)
        return out if add_to is None else np.add(add_to, out, out=add_to)
