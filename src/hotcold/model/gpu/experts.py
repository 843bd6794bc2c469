"""A layer's experts, split: the hot ones on the GPU, while the CPU computes the cold ones.

For a long prompt the cold ones come to the GPU instead: those that its tokens picked, once each.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hotcold.backends.gpu.expert_stream import ExpertStream, Streamed
from hotcold.backends.gpu.experts import ExpertShape, ExpertSlots
from hotcold.model.gpu.batch import GpuBatch
from hotcold.model.gpu.cold_experts import picked
from hotcold.model.gpu.link import Sharing
from hotcold.parts.common.batch import Batch
from hotcold.parts.common.experts import HostExperts
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.specs import ExpertsSpec
from hotcold.parts.common.weights import DiskExperts, Experts

_MEMORY = 4096  # tokens, over which an expert's count fades to about a third
_PRIOR = 256  # tokens' worth of trust in the first placement
# A cold expert replaces a hot one only if it is picked this much more, so that few go to and fro.
_MARGIN = 1.25


class Swap(NamedTuple):
    gain: float  # picks that would have been the GPU's
    layer: "SplitExperts"
    cold: int
    hot: int


class SplitExperts:
    def __init__(self, spec: ExpertsSpec, sharing: Sharing, at_once: int) -> None:
        """The GPU has room for the picks of `at_once` tokens."""
        gpu, cpu, link, weights, setting, tally, self._stream = sharing
        assert weights.experts and gpu.arena
        self._each, self._cutoffs = weights.experts.each, weights.experts.cutoffs(setting)
        if self._stream and not isinstance(self._each, DiskExperts):
            # Making an expert's views takes as long as its crossing. The CPU keeps them anyway.
            self._each = list(self._each)
            weights = replace(weights, experts=Experts(self._each))
        self._gpu, self._link, self._spec, self._tally = gpu, link, spec, tally
        hot, experts = np.flatnonzero(tally.hot).tolist(), spec.routing.experts
        self.slots = self._cold = None
        self._shape, self._at_once = ExpertShape.of(spec.expert, self._each[0], experts), at_once
        if hot:
            self.slots = ExpertSlots(gpu.products, gpu.arena, self._shape, len(hot))
            for slot, number in enumerate(hot):
                self.slots.put(number, self._each[number], slot)
            self.slots.publish()
        if len(hot) < experts:
            self._cold = HostExperts(cpu, spec, weights, setting)
        self._counts = tally.hot[:experts] * (_PRIOR * spec.routing.picks / experts)

    def mix(self, x: Tensor, picks: Picks, batch: Batch, add_to: Tensor | None) -> Tensor:
        assert isinstance(batch, GpuBatch)
        if self._cold and self._stream and batch.streaming:
            total = self._streamed(self._stream, x, picks, batch.sparse)
            return total if add_to is None else add_to.add_(total)
        total = self._gpu.empty(x.shape).zero_() if add_to is None else add_to
        on_gpu = partial(self._add_hot, x, picks, batch.sparse, total)
        if not self._cold:
            return on_gpu()
        on_cpu = partial(self._on_cpu, batch.host_sparse)
        both, beside = _as_one_array(picks), on_gpu if self.slots else None
        return total.add_(self._link.exchange(x, both, batch, on_cpu, beside))

    def swaps(self) -> Iterator[Swap]:
        """Those that the live counts call for, the best first."""
        if self.slots and self._cold:
            ranked = np.argsort(self._counts, kind="stable")
            hot, cold = ranked[self._tally.hot[ranked]], ranked[~self._tally.hot[ranked]][::-1]
            for better, worse in zip(cold.tolist(), hot.tolist(), strict=False):
                if self._counts[better] <= _MARGIN * self._counts[worse] + 1:
                    return
                yield Swap(self._counts[better] - self._counts[worse], self, better, worse)

    def swap(self, cold: int, hot: int) -> None:
        assert self.slots
        expert = self._each[cold]  # first, since a read from disk can fail
        try:
            self.slots.put(cold, expert, int(self.slots.slot_of[hot]))
        finally:
            self._tally.hot[: len(self._counts)] = self.slots.slot_of >= 0
            self.slots.publish()

    def _add_hot(self, x: Tensor, picks: Picks, sparse: Tensor, total: Tensor) -> Tensor:
        if self.slots:
            for first in range(0, len(x), self._at_once):
                rows, counters = slice(first, first + self._at_once), self._gpu.counters
                own = Picks(picks.experts[rows], picks.weights[rows])
                self.slots.mix(x[rows], own, self._cutoffs, sparse[rows], total[rows], counters)
        return total

    def _streamed(self, stream: ExpertStream, x: Tensor, picks: Picks, sparse: Tensor) -> Tensor:
        """The sum is a new array, since x can be the residual, and each group reads it again."""
        on_host, arrived = stream.send_picks(_as_one_array(picks))
        total = self._add_hot(x, picks, sparse, self._gpu.empty(x.shape).zero_())
        self._gpu.device.wait_for(arrived)
        cold = self._cold_picks(on_host)
        work = Streamed(self._shape, x, on_host, self._cutoffs, sparse, total, self._gpu.counters)
        # Half as many picks as the hot ones take, since these have copies of their inputs and sums.
        at_once = self._at_once * self._spec.routing.picks // 2
        stream.mix(work, picked(self._each, cold.experts), at_once)
        return total

    def _cold_picks(self, picks: Picks) -> Picks:
        """It counts all of them, for `swaps`."""
        self._counts *= np.exp(-len(picks.experts) / _MEMORY)
        self._counts += np.bincount(picks.experts.ravel(), minlength=len(self._counts))
        if isinstance(self._each, DiskExperts):
            self._each.count_elsewhere(picks.only(self._tally.hot).experts)
        return picks.only(~self._tally.hot)

    def _on_cpu(
        self, sparse: np.ndarray, x: np.ndarray, both: np.ndarray | None
    ) -> np.ndarray | None:
        assert both is not None and self._cold
        experts, weights = both[:, : len(x)]
        mine = self._cold_picks(Picks(experts.view(np.int32), weights.view(np.float32)))
        weights_met = int(np.count_nonzero(mine.experts >= 0)) * self._spec.expert.weights
        if not weights_met:
            return None
        work = partial(self._cold.mix, x, mine, Batch(sparse[: len(x)]), None)
        return self._tally.run_on_cpu(self._cold.backend, weights_met, weights_met, work)


def _as_one_array(picks: Picks) -> Tensor:
    """(2, tokens, picks): `route` made the picks and their weights as the halves of one."""
    tokens, each = picks.experts.shape
    both: Tensor = picks.experts.as_strided((2, tokens, each), (tokens * each, each, 1))
    return both
