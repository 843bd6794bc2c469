"""The native kernels. A token's result never depends on its batch or on the thread count."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hotcold.backends import _native
from hotcold.backends.cpu_experts import CpuExpert, OnDisk, place_experts
from hotcold.backends.host import HostBackend, checked_kv_cache
from hotcold.errors import InputError, ModelError
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.operators import Array, Handle, Picks
from hotcold.parts.common.specs import KvSpec, NeuronSpec, Routing
from hotcold.parts.common.weights import Cutoff, DiskExperts, Expert, Norm, Router, Site
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.parts.mamba import MambaSpec
from hotcold.parts.ngram import NGramSpec
from hotcold.parts.recurrent import RecurrentSpec
from hotcold.rows import trellis
from hotcold.rows.base import Rows
from hotcold.rows.q8_row import Q8Row
from hotcold.rows.rotated import Rotated
from hotcold.system.cores import default_threads
from hotcold.system.mapping import give_back, lazy_bytes

MOST_THREADS = 1024
PAGE = 32  # positions in a page of the KV cache: kPage in csrc/kernels.h
_FLOAT = np.dtype(np.float32)
_NO_BITS, _NO_SCALES = np.empty((0, 0), np.uint8), np.empty(0, _FLOAT)
# What `_native.Rows` takes, in order. Those that a format lacks are empty.
_NATIVE_TENSORS: dict[str, np.ndarray] = {
    "rows": _NO_BITS,
    "scales": _NO_SCALES,
    "columns": _NO_SCALES,
    "thin6": _NO_BITS,
    "thin5": _NO_BITS,
    **{f"trellis{bits}": _NO_BITS for bits in trellis.BITS},
}


class CpuRows(NamedTuple):
    native: _native.Rows
    stored: Rows


class CpuSite(NamedTuple):
    native: _native.Site
    outputs: int


class CpuRouter(NamedTuple):
    native: _native.Router
    picks: int


class CpuRecurrence(NamedTuple):
    spec: RecurrentSpec
    native: _native.Delta | _native.Mamba | _native.NGram


def thread_count(threads: int | None) -> int:
    """The user's choice, checked, or the default for this machine."""
    if threads is None:
        return min(default_threads(), MOST_THREADS)
    if not isinstance(threads, int) or not 1 <= threads <= MOST_THREADS:
        raise InputError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}"
        )
    return threads


def release_pages(cache: np.ndarray, pages: np.ndarray) -> None:
    """Gives the flagged pages of a KV cache back to the system."""
    edges = np.flatnonzero(np.diff(pages, prepend=False, append=False)) * cache[0].nbytes
    for start, end in edges.reshape(-1, 2).tolist():
        give_back(cache, start, end)


class CpuBackend(HostBackend):
    """Owns a thread pool. Calls from several threads take turns."""

    def __init__(
        self, threads: int | None = None, kernels: str | None = None, kv_cache: str = "f16"
    ) -> None:
        available = _native.instruction_sets()
        self.threads, self.kv_cache = thread_count(threads), checked_kv_cache(kv_cache)
        self.kernels = kernels or os.environ.get("HOTCOLD_KERNELS") or available[0]
        if self.kernels not in available:
            choices = ", ".join(available)
            raise InputError(f"this processor has no {self.kernels!r} kernels, only: {choices}")
        try:
            self.native = _native.Cpu(self.threads, self.kernels)
        except RuntimeError as error:
            raise InputError(f"cannot start {self.threads} threads: {error}") from error

    @property
    def weights_skipped(self) -> int:
        return self.native.weights_skipped

    @property
    def bytes_read(self) -> int:
        return self.native.bytes_read

    def load_rows(self, rows: Rows) -> CpuRows:
        arrays = (_NATIVE_TENSORS | rows.tensors()).values()
        return CpuRows(_native.Rows(rows.name, rows.length, *arrays), rows)

    def load_site(self, site: Site) -> CpuSite:
        rows = self.load_rows(site.rows).native
        native = _native.Site(rows, site.order, site.centre, site.norms, site.bias)
        return CpuSite(native, site.rows.length)

    def load_table(self, table: Rows) -> Callable[[np.ndarray], np.ndarray]:
        """Its `decode`, or a faster one with the same bits."""
        if not isinstance(table, Rotated):
            return table.decode
        native = self.load_rows(table).native

        def look_up(which: np.ndarray) -> np.ndarray:
            out = np.empty((len(which), table.length), _FLOAT)
            self.native.look_up(native, which.tolist(), out)
            return out

        return look_up

    def cache_bytes(self, spec: KvSpec, capacity: int) -> int:
        cell, shape = self._cache_layout(spec, capacity)
        return cell.itemsize * math.prod(shape)

    def _cache_layout(self, spec: KvSpec, capacity: int) -> tuple[np.dtype, tuple[int, ...]]:
        # A float32 scale takes the room of four 8-bit cells.
        cell, scale = (np.dtype(np.int8), 4) if self.kv_cache == "q8" else (np.dtype(np.uint16), 0)
        pages, block = -(-capacity // PAGE), PAGE * (spec.head_dim + scale)
        if spec.latent:  # a position's latent and its rotary key each have a scale
            return cell, (pages, 1, 1, block + PAGE * scale)
        if index := spec.indexer:  # as `Indexed` in csrc/indexed_attention.h has it
            index_bytes = 2 * index.head_dim * (PAGE + -(-PAGE // index.group))
            return cell, (pages, 1, 1, 2 * spec.kv_heads * block + index_bytes // cell.itemsize)
        return cell, (pages, spec.kv_heads, 2, block)

    def new_cache(self, spec: KvSpec, capacity: int) -> np.ndarray:
        cell, shape = self._cache_layout(spec, capacity)
        try:
            # Huge pages would take 2 MiB for a layer's first token, and fill what was given back.
            memory = lazy_bytes(self.cache_bytes(spec, capacity), huge_pages=False)
        except OSError as error:
            message = f"no memory for a context of {capacity} tokens: {error.strerror}"
            raise InputError(message) from error
        return memory.view(cell).reshape(shape)

    def copy_cache(self, source: np.ndarray, target: np.ndarray, length: int) -> None:
        pages = -(-length // PAGE)
        target[:pages] = source[:pages]

    def norm(self, x: np.ndarray, norm: Norm, eps: float) -> np.ndarray:
        out = np.empty(x.shape, _FLOAT)
        self.native.norm(x, *norm, eps, out)
        return out

    def project(
        self,
        site: CpuSite,
        x: np.ndarray,
        cutoff: Cutoff,
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        native, outputs = site
        out = np.empty((len(x), outputs), _FLOAT) if add_to is None else add_to
        threshold, limit, fine = cutoff
        self.native.project(native, x, threshold, limit, sparse, out, add_to is not None, fine)
        return out

    def attend(
        self,
        spec: AttentionSpec,
        qkv: np.ndarray,
        cache: np.ndarray,
        start: int,
        out: np.ndarray,
        sinks: np.ndarray | None = None,
    ) -> None:
        frequencies, growth = spec.frequency_array, (spec.growth, spec.growth_span)
        shared = spec.kv_source is not None
        self.native.attend(
            qkv, frequencies, cache, start, out, spec.window, spec.cap, growth, sinks, shared
        )

    def load_indexed(
        self, spec: AttentionSpec, key_norm: np.ndarray, eps: float
    ) -> _native.Indexed:
        index = spec.index
        assert index
        return _native.Indexed(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            frequencies=spec.frequency_array,
            index_heads=index.heads,
            pairs=spec.rotating_pairs,
            group=index.group,
            groups=index.budget // index.group,
            key_norm=key_norm,
            eps=eps,
        )

    def attend_indexed(
        self,
        kernel: _native.Indexed,
        qkv: Array,
        index: Array,
        cache: Handle,
        start: int,
        out: Array,
    ) -> None:
        self.native.attend_indexed(kernel, qkv, index, cache, start, out)

    def load_latent(self, spec: LatentAttentionSpec, keys: Rows, values: Rows) -> _native.Latent:
        if keys.name != values.name:
            raise ModelError("the two matrices of latent attention have different formats")
        matrices = keys.data, values.data, isinstance(keys, Q8Row)
        return _native.Latent(spec.heads, spec.rank, spec.frequency_array, *matrices)

    def attend_latent(
        self,
        kernel: _native.Latent,
        queries: Array,
        latents: Array,
        cache: Handle,
        start: int,
        out: Array,
    ) -> None:
        self.native.attend_latent(kernel, queries, latents, cache, start, out)

    def load_recurrence(
        self, spec: RecurrentSpec, vectors: Mapping[str, np.ndarray]
    ) -> CpuRecurrence:
        own = spec.own_vectors(vectors)
        if isinstance(spec, MambaSpec):
            mamba = _native.Mamba(
                groups=spec.groups,
                eps=spec.norm_eps,
                least_step=spec.least_step,
                most_step=spec.most_step,
                **own,
            )
            return CpuRecurrence(spec, mamba)
        if isinstance(spec, NGramSpec):
            ngram = _native.NGram(spec.streams, spec.dilation, eps=spec.norm_eps, **own)
            return CpuRecurrence(spec, ngram)
        assert isinstance(spec, DeltaSpec)
        delta = _native.Delta(
            key_heads=spec.key_heads, eps=spec.norm_eps, sigmoid_gates=spec.sigmoid_gates, **own
        )
        return CpuRecurrence(spec, delta)

    def recur_from(
        self,
        kernel: CpuRecurrence,
        x: np.ndarray,
        rates: np.ndarray,
        before: np.ndarray | None,
        out: np.ndarray,
    ) -> np.ndarray:
        after = np.empty(kernel.native.snapshot_floats, _FLOAT)
        self.native.recur(kernel.native, x, rates, before, after, out)
        return after

    def activate(
        self, gate: np.ndarray, up: np.ndarray | None, activation: str, threshold: float = 0
    ) -> np.ndarray:
        out = np.empty(gate.shape, _FLOAT)
        self.native.activate(gate, up, activation, threshold, out)
        return out

    def dot(
        self,
        rows: CpuRows,
        x: np.ndarray,
        selected: np.ndarray | None = None,
        bias: np.ndarray | None = None,
    ) -> np.ndarray:
        native, stored = rows
        out = np.empty((len(x), stored.count), _FLOAT)
        self.native.dot(native, x, selected, out, bias)
        return out

    def load_router(self, router: Router, routing: Routing) -> CpuRouter:
        native = _native.Router(
            self.load_rows(router.rows).native,
            router.preference,
            picks=routing.picks,
            scoring=routing.scoring,
            renormalize=routing.renormalize,
            scale=routing.scale,
            bias=router.bias,
            groups=routing.groups,
            kept_groups=routing.kept_groups,
        )
        return CpuRouter(native, routing.picks)

    def load_experts(self, experts: Sequence[Expert], spec: NeuronSpec) -> _native.Experts | OnDisk:
        if isinstance(experts, DiskExperts):
            return OnDisk(experts, spec)
        loaded = enumerate(map(self.load_expert, experts))
        return place_experts(self.native, loaded, len(experts), spec)

    def load_expert(self, expert: Expert) -> CpuExpert:
        """No row is copied. It does not wait for the pool, so I/O threads can call it."""
        sites = self.load_site(expert.gate_up).native, self.load_site(expert.down).native
        return CpuExpert(sites, expert)

    def route(self, router: CpuRouter, x: np.ndarray) -> Picks:
        native, count = router
        picks = Picks(np.empty((len(x), count), np.int32), np.empty((len(x), count), _FLOAT))
        self.native.route(native, x, picks.experts, picks.weights)
        return picks

    def mix(
        self,
        experts: _native.Experts | OnDisk,
        x: np.ndarray,
        picks: Picks,
        cutoffs: tuple[Cutoff, Cutoff],
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        out, add = np.empty(x.shape, _FLOAT) if add_to is None else add_to, add_to is not None
        if isinstance(experts, OnDisk):
            experts.mix(self.native, x, picks, cutoffs, sparse, out, add)
        else:
            self.native.mix(experts, x, picks.experts, picks.weights, cutoffs, sparse, out, add)
        return out
