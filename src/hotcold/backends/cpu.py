"""The native kernels. A token's result never depends on its batch or on the thread count."""

import math
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from hotcold.backends import _native
from hotcold.backends.protocol import Picks, checked_kv_cache
from hotcold.errors import InputError
from hotcold.formats.weights import Cutoff, DeltaWeights, Expert, Norm, Router, Site
from hotcold.layer_spec import AttentionSpec, DeltaSpec, ExpertsSpec, FfnSpec, LayerSpec, Routing
from hotcold.rows.base import Rows
from hotcold.system.cores import default_threads

MOST_THREADS = 1024
FUSED_TOKENS = 32  # the most that `decode` takes: kMostFusedTokens in csrc/bindings.cpp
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
}

CpuRows = tuple[_native.Rows, Rows]
CpuSite = tuple[_native.Site, int]  # and its number of outputs
CpuExpert = tuple[_native.Site, _native.Site]
CpuRouter = tuple[_native.Router, int]  # and its number of picks
FusedLayer = _native.Layer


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
    memory: Any = cache
    while not isinstance(memory, mmap.mmap):
        memory = memory.obj if isinstance(memory, memoryview) else memory.base
    edges = np.flatnonzero(np.diff(pages, prepend=False, append=False)) * cache[0].nbytes
    for start, end in edges.reshape(-1, 2).tolist():
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            memory.madvise(mmap.MADV_DONTNEED, start, end - start)


class CpuBackend:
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

    def use(self, method: str) -> None:
        """ "sparse" or "dense" kernels from now on, or "automatic". All give the same bits."""
        self.native.use(method)

    def load_rows(self, rows: Rows) -> CpuRows:
        arrays = (_NATIVE_TENSORS | rows.tensors()).values()
        return _native.Rows(rows.name, rows.length, *arrays), rows

    def load_site(self, site: Site) -> CpuSite:
        rows, _ = self.load_rows(site.rows)
        return _native.Site(rows, site.order, site.centre, site.norms, site.bias), site.rows.length

    def fuse(
        self,
        spec: LayerSpec,
        norms: Sequence[Norm],
        eps: float,
        sites: Sequence[CpuSite],
        cutoffs: Sequence[Cutoff],
        router: CpuRouter | None = None,
        experts: _native.Experts | None = None,
        picked: np.ndarray | None = None,
    ) -> FusedLayer:
        """A serial layer with a thresholded FFN or with experts, for `decode`.

        `norms` are those of attention and of the FFN, then any of queries and keys. With experts,
        each call leaves its first token's picks in `picked`, (1, picks) int32.
        """
        assert isinstance(spec.mixer, AttentionSpec)
        ffn = spec.ffn.expert if isinstance(spec.ffn, ExpertsSpec) else spec.ffn
        return _native.Layer(
            norms,
            eps,
            [native for native, _ in sites],
            cutoffs,
            spec.mixer.frequency_array,
            spec.mixer.kv_heads,
            spec.mixer.window,
            spec.mixer.cap,
            ffn.activation,
            ffn.relu_threshold,
            router=router[0] if router else None,
            experts=experts,
            picked=picked,
            growth=(spec.mixer.growth, spec.mixer.growth_span),
            sinks=spec.mixer.sink_array,
        )

    def decode(
        self,
        layers: Sequence[FusedLayer],
        hidden: np.ndarray,
        sparse: np.ndarray,
        caches: Sequence[np.ndarray],
        start: int,
    ) -> list[int]:
        """Updates `hidden`, a few tokens of one sequence from position `start`, through all the
        layers in one call. Returns the number of weights that each layer skipped."""
        return self.native.decode(layers, hidden, sparse, caches, start)

    def cache_bytes(self, spec: AttentionSpec, capacity: int) -> int:
        cell, shape = self._cache_layout(spec, capacity)
        return cell.itemsize * math.prod(shape)

    def _cache_layout(self, spec: AttentionSpec, capacity: int) -> tuple[np.dtype, tuple[int, ...]]:
        # A float32 scale takes the room of four 8-bit cells.
        cell, scale = (np.dtype(np.int8), 4) if self.kv_cache == "q8" else (np.dtype(np.uint16), 0)
        return cell, (-(-capacity // PAGE), spec.kv_heads, 2, PAGE * (spec.head_dim + scale))

    def new_cache(self, spec: AttentionSpec, capacity: int) -> np.ndarray:
        cell, shape = self._cache_layout(spec, capacity)
        try:
            # Pages cost nothing until they are written, and go back to the system when freed.
            memory = mmap.mmap(-1, self.cache_bytes(spec, capacity), access=mmap.ACCESS_COPY)
        except OSError as error:
            raise InputError(f"no memory for a context of {capacity} tokens") from error
        # Huge pages would take 2 MiB for a layer's first token, and fill in what was given back.
        if advice := getattr(mmap, "MADV_NOHUGEPAGE", None):
            with suppress(OSError):  # a kernel without them
                memory.madvise(advice)
        return np.frombuffer(memory, cell).reshape(shape)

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
        self, spec: AttentionSpec, qkv: np.ndarray, cache: np.ndarray, start: int, out: np.ndarray
    ) -> None:
        self.native.attend(
            qkv,
            spec.frequency_array,
            cache,
            start,
            out,
            spec.window,
            spec.cap,
            (spec.growth, spec.growth_span),
            spec.sink_array,
            spec.lender is not None,
        )

    def load_delta(self, spec: DeltaSpec, weights: DeltaWeights) -> _native.Delta:
        return _native.Delta(
            key_heads=spec.key_heads,
            convolution=weights.convolution,
            decay_bias=weights.decay_bias,
            decay_scale=weights.decay_scale,
            norm=weights.norm,
            eps=spec.norm_eps,
        )

    def recur(
        self,
        delta: _native.Delta,
        x: np.ndarray,
        rates: np.ndarray,
        before: np.ndarray | None,
        out: np.ndarray,
    ) -> np.ndarray:
        after = np.empty(delta.snapshot_floats, _FLOAT)
        self.native.recur(delta, x, rates, before, after, out)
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
        rows, _ = self.load_rows(router.rows)
        native = _native.Router(
            rows,
            router.preference,
            picks=routing.picks,
            scoring=routing.scoring,
            renormalize=routing.renormalize,
            scale=routing.scale,
            bias=router.bias,
        )
        return native, routing.picks

    def load_experts(self, experts: Sequence[Expert], spec: FfnSpec) -> _native.Experts:
        return self.group_experts([self.load_expert(expert) for expert in experts], spec)

    def load_expert(self, expert: Expert) -> CpuExpert:
        """No row is copied. It does not wait for the pool, so I/O threads can call it."""
        return self.load_site(expert.gate_up)[0], self.load_site(expert.down)[0]

    def group_experts(self, experts: Sequence[CpuExpert], spec: FfnSpec) -> _native.Experts:
        """What `mix` takes. Picks name the experts by their places here."""
        loaded = _native.Experts(
            count=len(experts),
            width=spec.width,
            neurons=spec.neurons,
            gated=spec.gated,
            activation=spec.activation,
            threshold=spec.relu_threshold,
        )
        for number, expert in enumerate(experts):
            self.native.place(loaded, number, expert)
        return loaded

    def route(self, router: CpuRouter, x: np.ndarray) -> Picks:
        native, count = router
        picks = Picks(np.empty((len(x), count), np.int32), np.empty((len(x), count), _FLOAT))
        self.native.route(native, x, picks.experts, picks.weights)
        return picks

    def mix(
        self,
        experts: _native.Experts,
        x: np.ndarray,
        picks: Picks,
        cutoffs: tuple[Cutoff, Cutoff],
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        out, add = np.empty(x.shape, _FLOAT) if add_to is None else add_to, add_to is not None
        self.native.mix(experts, x, picks.experts, picks.weights, cutoffs, sparse, out, add)
        return out
