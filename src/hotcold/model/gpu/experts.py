"""A layer's experts, split: the hot ones on the GPU, while the CPU computes the cold ones."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hotcold.backends.gpu.experts import ExpertSlots
from hotcold.model.gpu.batch import GpuBatch
from hotcold.model.gpu.link import Sharing
from hotcold.parts.common.batch import Batch
from hotcold.parts.common.experts import HostExperts
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.specs import ExpertsSpec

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
    def __init__(self, spec: ExpertsSpec, sharing: Sharing) -> None:
        gpu, cpu, link, weights, setting, tally = sharing
        assert weights.experts and gpu.arena
        self._gpu, self._link, self._spec, self._tally = gpu, link, spec, tally
        self._each, self._cutoffs = weights.experts.each, weights.experts.cutoffs(setting)
        hot, experts = np.flatnonzero(tally.hot).tolist(), spec.routing.experts
        self.slots = self._cold = None
        if hot:
            like = self._each[hot[0]]
            self.slots = ExpertSlots(gpu.products, gpu.arena, spec.expert, like, experts, len(hot))
            for slot, number in enumerate(hot):
                self.slots.put(number, self._each[number], slot)
            self.slots.publish()
        if len(hot) < experts:
            self._cold = HostExperts(cpu, spec, weights, setting)
        self._counts = tally.hot[:experts] * (_PRIOR * spec.routing.picks / experts)

    def mix(self, x: Tensor, picks: Picks, batch: Batch, add_to: Tensor | None) -> Tensor:
        assert isinstance(batch, GpuBatch)
        total = self._gpu.empty(x.shape).zero_() if add_to is None else add_to
        on_gpu = None
        if self.slots:
            on_gpu = partial(
                self.slots.mix, x, picks, self._cutoffs, batch.sparse, total, self._gpu.counters
            )
        if on_gpu and not self._cold:
            return on_gpu()
        # `route` made the picks and their weights as one array.
        tokens, each = picks.experts.shape
        both = picks.experts.as_strided((2, tokens, each), (tokens * each, each, 1))
        on_cpu = partial(self._on_cpu, batch.host_sparse)
        return total.add_(self._link.exchange(x, both, batch, on_cpu, on_gpu))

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

    def _on_cpu(
        self, sparse: np.ndarray, x: np.ndarray, both: np.ndarray | None
    ) -> np.ndarray | None:
        assert both is not None and self._cold
        experts, weights = both[:, : len(x)]
        picks = Picks(experts.view(np.int32), weights.view(np.float32))
        self._counts *= np.exp(-len(x) / _MEMORY)
        self._counts += np.bincount(picks.experts.ravel(), minlength=len(self._counts))
        mine = picks.only(~self._tally.hot)
        weights_met = int(np.count_nonzero(mine.experts >= 0)) * self._spec.expert.weights
        if not weights_met:
            return None
        work = partial(self._cold.mix, x, mine, Batch(sparse[: len(x)]), None)
        return self._tally.run_on_cpu(self._cold.backend, weights_met, weights_met, work)
