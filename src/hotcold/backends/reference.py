"""The operations in NumPy: the specification of the other backends, and the unquantized model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hotcold.backends import reference_attention, reference_delta, reference_mamba, reference_ngram
from hotcold.backends.host import HostBackend, checked_kv_cache
from hotcold.backends.reference_attention import Indexed, Latent, as_cached, attention_mask, rope
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.operators import Array, Handle, Picks
from hotcold.parts.common.specs import (
    CLAMPED_GLU,
    GLU_LIMIT,
    GLU_SLOPE,
    RECTIFIERS,
    KvSpec,
    NeuronSpec,
    Routing,
)
from hotcold.parts.common.weights import Cutoff, Expert, Norm, Router, Site
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.parts.recurrent import RecurrentSpec
from hotcold.rows.base import Rows

_RECURRENCES: dict[str, Callable[..., Handle]] = {
    "delta": reference_delta.recur,
    "mamba": reference_mamba.recur,
    "ngram": reference_ngram.recur,
}


class _Recurrence(NamedTuple):
    spec: RecurrentSpec
    vectors: Mapping[str, np.ndarray]


class ReferenceBackend(HostBackend):
    weights_skipped = bytes_read = 0  # not counted

    def __init__(self, kv_cache: str = "f16") -> None:
        self.kv_cache = checked_kv_cache(kv_cache)

    def load_rows(self, rows: Rows) -> Rows:
        return rows

    def load_site(self, site: Site) -> Site:
        return site

    def new_cache(self, spec: KvSpec, capacity: int) -> np.ndarray:
        cell = np.float32 if self.kv_cache == "q8" else np.float16
        if spec.indexer or spec.latent:
            size = spec.position_bytes // 2 + (spec.indexer.head_dim if spec.indexer else 0)
            return np.zeros((1, 1, capacity, size), cell)
        return np.zeros((2, spec.kv_heads, capacity, spec.head_dim), cell)

    def copy_cache(self, source: np.ndarray, target: np.ndarray, length: int) -> None:
        target[:, :, :length] = source[:, :, :length]

    def norm(self, x: np.ndarray, norm: Norm, eps: float) -> np.ndarray:
        if norm.bias is not None:
            x = x - x.mean(axis=1, keepdims=True)
        normed: np.ndarray = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + eps) * norm.weight
        return normed if norm.bias is None else normed + norm.bias

    def dot(
        self,
        rows: Rows,
        x: np.ndarray,
        selected: np.ndarray | None = None,
        bias: np.ndarray | None = None,
    ) -> np.ndarray:
        out = rows.dot(x)
        if bias is not None:
            out += bias
        return out if selected is None else np.where(selected, out, np.float32(0))

    def project(
        self,
        site: Site,
        x: np.ndarray,
        cutoff: Cutoff,
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        out = self._project(site, x, cutoff, sparse, weights=None)
        return out if add_to is None else np.add(add_to, out, out=add_to)

    def _project(
        self,
        site: Site,
        x: np.ndarray,
        cutoff: Cutoff,
        sparse: np.ndarray,
        weights: np.ndarray | None,
    ) -> np.ndarray:
        """`weights`, one a token, divide its thresholds: the router's, in an expert."""
        values = x.take(site.order, axis=1)
        values -= site.centre
        coarse = None
        if cutoff.threshold > 0 or cutoff.fine > 0:
            scores = np.abs(values) * site.norms
            weight = np.float32(1) if weights is None else weights[:, None]
            with np.errstate(divide="ignore", invalid="ignore"):
                threshold, fine = cutoff.threshold / weight, cutoff.fine / weight
            small = scores < threshold
            applies = (sparse & (small.mean(axis=1) <= cutoff.limit))[:, None]
            values[small & applies] = 0
            if cutoff.fine > 0 and site.rows.refined:
                coarse = (scores < fine) & applies
        out = site.rows.axpy(values, coarse)
        out += site.bias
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
        _, kv_heads, _, size = cache.shape
        tokens, end = len(qkv), start + len(qkv)
        heads = qkv.reshape(tokens, -1, size).transpose(1, 0, 2)  # (heads, tokens, size)
        rotated = rope(heads[: spec.heads + kv_heads], spec.frequency_array, start)
        if spec.kv_source is None:
            new = np.stack([rotated[-kv_heads:], heads[-kv_heads:]])
            cache[:, :, start:end] = as_cached(new, self.kv_cache)

        queries = rotated[: spec.heads].reshape(kv_heads, -1, tokens, size) * size**-0.5
        if spec.growth:
            queries *= (
                1 + spec.growth * np.log1p(np.arange(start, end) // spec.growth_span)[:, None]
            )
        sinks = np.full(spec.heads, -np.inf, np.float32) if sinks is None else sinks
        sinks = sinks.reshape(kv_heads, -1, 1, 1)
        unseen, cap = attention_mask(start, end, spec.window), spec.cap
        by_head = out.reshape(tokens, kv_heads, -1, size)
        for head in range(kv_heads):
            keys, values = cache[:, head, :end].astype(np.float32)
            scores = queries[head] @ keys.T  # (queries of this head, tokens, end)
            scores = (cap * np.tanh(scores / cap) if cap else scores) + unseen
            peaks = np.maximum(scores.max(axis=2, keepdims=True), sinks[head])
            scores -= peaks
            np.exp(scores, out=scores)
            totals = scores.sum(axis=2, keepdims=True) + np.exp(sinks[head] - peaks)
            by_head[:, head] = (scores @ values / totals).swapaxes(0, 1)

    def load_indexed(self, spec: AttentionSpec, key_norm: np.ndarray, eps: float) -> Indexed:
        return Indexed(spec, key_norm, eps)

    def attend_indexed(
        self, kernel: Indexed, qkv: Array, index: Array, cache: Handle, start: int, out: Array
    ) -> None:
        out[:] = reference_attention.attend_indexed(kernel, qkv, index, cache, start, self.kv_cache)

    def load_latent(self, spec: LatentAttentionSpec, keys: Rows, values: Rows) -> Latent:
        return Latent(
            spec, *(m.decode().reshape(spec.heads, -1, spec.rank) for m in (keys, values))
        )

    def attend_latent(
        self, kernel: Latent, queries: Array, latents: Array, cache: Handle, start: int, out: Array
    ) -> None:
        kind = self.kv_cache
        out[:] = reference_attention.attend_latent(kernel, queries, latents, cache, start, kind)

    def load_recurrence(
        self, spec: RecurrentSpec, vectors: Mapping[str, np.ndarray]
    ) -> _Recurrence:
        return _Recurrence(spec, vectors)

    def recur_from(
        self,
        kernel: _Recurrence,
        x: np.ndarray,
        rates: np.ndarray,
        before: Handle | None,
        out: np.ndarray,
    ) -> Handle:
        return _RECURRENCES[kernel.spec.kind](kernel.spec, kernel.vectors, x, rates, before, out)

    def activate(
        self, gate: np.ndarray, up: np.ndarray | None, activation: str, threshold: float = 0
    ) -> np.ndarray:
        values: np.ndarray
        if activation in RECTIFIERS:
            values = gate * (gate > threshold)
            if activation == "relu2":
                values *= values
        elif activation == "sigmoid":  # of gated attention
            values = reference_delta.sigmoid(gate)
        elif activation == CLAMPED_GLU:
            gate = np.minimum(gate, np.float32(GLU_LIMIT))
            values = gate * reference_delta.sigmoid(GLU_SLOPE * gate)
            up = None if up is None else np.clip(up, -GLU_LIMIT, GLU_LIMIT) + 1
        elif activation == "gelu":
            from scipy.special import ndtr  # slow to import

            values = gate * ndtr(gate)
        else:  # with tanh written as a sigmoid, both are x * sigmoid(slope * x)
            slope = 1 if activation == "silu" else (8 / math.pi) ** 0.5 * (1 + 0.044715 * gate**2)
            with np.errstate(over="ignore"):
                values = gate / (1 + np.exp(-slope * gate))
        if up is not None:
            values *= np.maximum(up, 0) if activation == "drelu" else up
        return values

    def load_router(self, router: Router, routing: Routing) -> tuple[Router, Routing]:
        return router, routing

    def load_experts(
        self, experts: Sequence[Expert], spec: NeuronSpec
    ) -> tuple[Sequence[Expert], NeuronSpec]:
        return experts, spec

    def route(self, router: tuple[Router, Routing], x: np.ndarray) -> Picks:
        (rows, preference, bias), routing = router
        logits = self.dot(rows, x, bias=bias)
        if routing.scoring == "softmax":
            scores = np.exp(logits - logits.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
        else:
            scores = reference_delta.sigmoid(logits)
        # Logits rank as scores do, and still differ where scores have rounded to 0 or 1.
        ranked = logits if preference is None else scores + preference
        if routing.grouped:
            shape = len(x), routing.groups, -1
            by_group = (scores if preference is None else ranked).reshape(shape)
            worths = np.sort(by_group)[..., -2:].sum(axis=2)
            places = np.argsort(np.argsort(-worths, kind="stable"))[..., None]
            kept = np.where(places < routing.kept_groups, ranked.reshape(shape), -np.inf)
            ranked = kept.reshape(ranked.shape)
        experts = np.argsort(-ranked, axis=1, kind="stable")[:, : routing.picks]
        weights = np.take_along_axis(scores, experts, axis=1)
        if routing.renormalize:
            weights /= weights.sum(axis=1, keepdims=True) + np.float32(1e-20)
        return Picks(experts.astype(np.int32), weights * np.float32(routing.scale))

    def mix(
        self,
        experts: tuple[Sequence[Expert], NeuronSpec],
        x: np.ndarray,
        picks: Picks,
        cutoffs: tuple[Cutoff, Cutoff],
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        each, spec = experts
        out = np.zeros_like(x)
        for number in np.unique(picks.experts[picks.experts >= 0]).tolist():
            tokens, places = np.nonzero(picks.experts == number)
            expert, weights, flags = each[number], picks.weights[tokens, places], sparse[tokens]
            values = self._project(expert.gate_up, x[tokens], cutoffs[0], flags, weights)
            values = self.activate_halves(values, spec)
            values = self._project(expert.down, values, cutoffs[1], flags, weights)
            out[tokens] += values * weights[:, None]
        return out if add_to is None else np.add(add_to, out, out=add_to)
