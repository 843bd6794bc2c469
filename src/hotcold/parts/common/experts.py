"""Runs the experts that a router picked. It is an exact predictor, and rows are skipped inside."""

from typing import Protocol, cast

from hotcold.parts.common.batch import Batch
from hotcold.parts.common.operators import Array, Backend, ExpertBackend, Picks
from hotcold.parts.common.specs import ExpertsSpec
from hotcold.parts.common.weights import LayerWeights


class ExpertRunner(Protocol):
    def mix(self, x: Array, picks: Picks, batch: Batch, add_to: Array | None) -> Array:
        """The sum of each token's picked experts. `picks` may leave some to another device."""


class HostExperts:
    """In RAM, or partly on disk."""

    def __init__(
        self, backend: Backend, spec: ExpertsSpec, weights: LayerWeights, setting: float
    ) -> None:
        assert weights.experts
        self.backend, self.cutoffs = cast(ExpertBackend, backend), weights.experts.cutoffs(setting)
        self.handle = self.backend.load_experts(weights.experts.each, spec.expert)

    def mix(self, x: Array, picks: Picks, batch: Batch, add_to: Array | None) -> Array:
        return self.backend.mix(self.handle, x, picks, self.cutoffs, batch.sparse, add_to)
