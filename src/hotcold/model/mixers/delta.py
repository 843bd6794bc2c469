"""Gated DeltaNet: linear attention, whose state has the same size after any number of tokens."""

from collections.abc import Iterable

from hotcold.backends.protocol import Array, Backend, DeltaBackend, Handle, arrays_of
from hotcold.formats.weights import LayerWeights
from hotcold.layer_spec import DeltaSpec
from hotcold.model.batch import Batch
from hotcold.model.snapshots import REPLAYABLE, Recur, Snapshots


class DeltaNet:
    def __init__(
        self, backend: Backend, spec: DeltaSpec, weights: LayerWeights, setting: float
    ) -> None:
        assert isinstance(backend, DeltaBackend)
        assert weights.delta
        self.backend, self.arrays, self.spec = backend, arrays_of(backend), spec
        self.sites = [backend.load_site(weights.sites[site.name]) for site in spec.sites]
        self.cutoffs = [weights.cutoff(site, setting) for site in spec.sites]
        self._rates = backend.load_rows(weights.delta.rates)
        self._delta = backend.load_delta(spec, weights.delta)

    def new_state(self, capacity: int) -> Snapshots:
        return Snapshots()

    def copy_state(self, source: Snapshots, target: Snapshots, length: int) -> None:
        source.share(target, length)

    def run(
        self, x: Array, batch: Batch, states: Iterable[Snapshots], add_to: Array | None
    ) -> Array:
        ops = self.backend
        rates = ops.dot(self._rates, x)
        x = ops.project(self.sites[0], x, self.cutoffs[0], batch.sparse)
        mixed = self.arrays.empty((len(x), self.spec.values))
        for (rows, start), state in zip(batch.spans, states, strict=True):
            count, replay = rows.stop - rows.start, None
            if 1 < count <= REPLAYABLE:  # with copies, which let the rest of the batch go
                replay = self._over(self._copy(x[rows]), self._copy(rates[rows]), None)
            state.advance(start, count, self._over(x[rows], rates[rows], mixed[rows]), replay)
        return ops.project(self.sites[1], mixed, self.cutoffs[1], batch.sparse, add_to)

    def _over(self, x: Array, rates: Array, out: Array | None) -> Recur:
        """The recurrence over any part of one sequence's tokens. A replay needs no `out`."""

        def recur(before: Handle | None, part: slice) -> Handle:
            shape = (part.stop - part.start, self.spec.values)
            target = self.arrays.empty(shape) if out is None else out[part]
            return self.backend.recur(self._delta, x[part], rates[part], before, target)

        return recur

    def _copy(self, x: Array) -> Array:
        copy = self.arrays.empty(x.shape)
        copy[:] = x
        return copy
