"""The backend that runs nothing. A part that runs on it describes itself as native operators.

Weights push Python out of the caches, so each return to it is slow. With this, a part's one `run`
serves NumPy, a GPU, and the single native call that takes a step through the whole model.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend, CpuRecurrence, CpuRouter, CpuRows, CpuSite
from hotcold.backends.host import stream_columns, stream_norms
from hotcold.backends.symbols import ALL_TOKENS, Recording, SparseFlags, Symbol
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.batch import Batch, Span
from hotcold.parts.common.operators import Array, Handle, Picks
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.tally import Tally
from hotcold.parts.common.weights import Cutoff, Norm
from hotcold.rows.base import Rows


class Recorder(CpuBackend):
    """It loads weights as its CPU does. A layer's state is named by the layer's number."""

    def __init__(self, cpu: CpuBackend) -> None:
        self.cpu, self.native, self.kv_cache = cpu, cpu.native, cpu.kv_cache
        self._recording = Recording()

    def start(self, any_sparse: bool) -> tuple[Recording, Batch]:
        """A new recording, and the batch to run parts with."""
        self._recording = recording = Recording()
        return recording, _Batch(SparseFlags(recording, any_sparse), [Span(ALL_TOKENS, 0)])

    def empty(self, shape: Sequence[int]) -> Array:
        return self._recording.new(shape[1])

    def flags(self, count: int, value: bool) -> Array:
        return value

    def where(self, condition: Array, chosen: Array, other: np.ndarray) -> Array:
        return self._make(chosen.size, "where", condition, chosen, other)

    def norm(self, x: Array, norm: Norm, eps: float) -> Array:
        return self._make(x.size, "norm", *norm, eps, x)

    def norm_in_place(self, x: Array, norm: Norm, eps: float) -> None:
        self._recording.add("norm", *norm, eps, x, x)

    def norm_streams(self, x: Array, norm: Norm, streams: int, eps: float) -> Array:
        out = self._recording.new(x.size)
        columns = stream_columns(x, streams), stream_columns(out, streams)
        for own, source, target in zip(stream_norms(norm, streams), *columns, strict=True):
            self._recording.add("norm", *own, eps, source, target)
        return out

    def project(
        self, site: CpuSite, x: Array, cutoff: Cutoff, sparse: Array, add_to: Array | None = None
    ) -> Array:
        out = self._recording.new(site.outputs) if add_to is None else add_to
        cutoff, flagged = Cutoff(0) if sparse is False else cutoff, isinstance(sparse, SparseFlags)
        add = add_to is not None
        self._recording.add("project", site.native, cutoff, flagged, x.whole(), out, add)
        return out

    def attend(
        self,
        spec: AttentionSpec,
        qkv: Array,
        cache: Handle,
        start: int,
        out: Array,
        sinks: np.ndarray | None = None,
    ) -> None:
        heads = spec.frequency_array, spec.kv_heads, spec.window, spec.cap
        options = (spec.growth, spec.growth_span), sinks, spec.kv_source is not None
        self._recording.add("attend", *heads, *options, qkv.whole(), out, layer=cache)

    def attend_indexed(
        self,
        kernel: _native.Indexed,
        qkv: Array,
        index: Array,
        cache: Handle,
        start: int,
        out: Array,
    ) -> None:
        self._recording.add("attend_indexed", kernel, qkv.whole(), index, out, layer=cache)

    def attend_latent(
        self,
        kernel: _native.Latent,
        queries: Array,
        latents: Array,
        cache: Handle,
        start: int,
        out: Array,
    ) -> None:
        self._recording.add("attend_latent", kernel, queries, latents, out, layer=cache)

    def recur(
        self, kernel: CpuRecurrence, x: Array, rates: Array, batch: Batch, states: Iterable[Handle]
    ) -> Array:
        (layer,), out = states, self._recording.new(kernel.spec.values)
        self._recording.add("recur", kernel, x, rates, out, layer=layer)
        return out

    def activate(
        self, gate: Array, up: Array | None, activation: str, threshold: float = 0
    ) -> Array:
        return self._make(gate.size, "activate", activation, threshold, gate, up)

    def dot(
        self, rows: CpuRows, x: Array, selected: Array | None = None, bias: Array | None = None
    ) -> Array:
        return self._make(rows.stored.count, "dot", rows.native, bias, x.whole(), selected)

    def route(self, router: CpuRouter, x: Array) -> Picks:
        picks = Picks(self._recording.new(router.picks), self._recording.new(router.picks))
        self._recording.add("route", router.native, x.whole(), *picks)
        return picks

    def mix(
        self,
        experts: Handle,
        x: Array,
        picks: Picks,
        cutoffs: tuple[Cutoff, Cutoff],
        sparse: Array,
        add_to: Array | None = None,
    ) -> Array:
        out, add = self._recording.new(x.size) if add_to is None else add_to, add_to is not None
        if isinstance(experts, _native.Experts):
            self._recording.add("mix", experts, cutoffs, x.whole(), *picks, out, add)
        else:
            action = partial(_mix_from_python, self.cpu, experts, cutoffs)
            self._recording.add(action, x.whole(), *picks, out, add)
        return out

    def _make(self, width: int, action: str, *arguments: object) -> Symbol:
        out = self._recording.new(width)
        self._recording.add(action, *arguments, out)
        return out


class RecordedTally(Tally):
    """Has the program count. Steps that count firings therefore have a program of their own."""

    def add_firings(self, spec: NeuronSpec, gate: Array, up: Array | None) -> None:
        if self.counting and not self.of_experts:
            gate.recording.add("count_firings", spec.fires(gate, up), self.firings[: spec.count])

    def add_picks(self, experts: Array) -> None:
        if self.counting:
            experts.recording.add("count_picks", experts, self.firings)

    def add_ruled_out(self, neurons: Array) -> None:
        neurons.recording.add("count_ruled_out", neurons)


@dataclass(frozen=True)
class _Batch(Batch):
    def rows_of(self, table: Rows) -> Array:
        rows = self.sparse.recording.new(table.length)
        self.sparse.recording.tables[rows.matrix] = table
        return rows

    def made_by(self, make: Callable[[Batch], np.ndarray], width: int) -> Array:
        made = self.sparse.recording.new(width)
        self.sparse.recording.made[made.matrix] = make
        return made


def _mix_from_python(
    cpu: CpuBackend,
    experts: Handle,
    cutoffs: tuple[Cutoff, Cutoff],
    batch: Batch,
    x: np.ndarray,
    numbers: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    add: bool,
) -> None:
    """For experts that may have to come from disk."""
    picks = Picks(numbers.view(np.int32), weights)
    out[:] = cpu.mix(experts, x, picks, cutoffs, batch.sparse, out if add else None)
