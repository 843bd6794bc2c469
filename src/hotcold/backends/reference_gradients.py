"""Layers run backwards, in NumPy, for the survey. A `d` before a name marks the gradient there.

It covers plain attention and dense FFNs, and is not meant to learn more: see `has_gradients`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotcold.backends.reference import ReferenceBackend, attention_mask, rope
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.part import Part
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import LayerWeights, Norm, Site
from hotcold.parts.ffn import FfnSpec

_NUDGE = np.float32(1 / 128)  # of a gate, to find a smooth activation's slope


class SiteFlow(NamedTuple):
    """What passes a site, with a row for each token."""

    x: np.ndarray
    dx: np.ndarray
    dy: np.ndarray


def has_gradients(layer: LayerSpec) -> bool:
    """Whether `Tape` can go back through it. Any other kind of part stops the gradient for the
    layers before it too, so a model that has one is packed without a survey."""

    def covered(part: Part) -> bool:
        if type(part) is AttentionSpec:
            return part.native and not part.growth and not part.sinks
        return type(part) is FfnSpec

    return not layer.scaled and all(map(covered, layer.parts))


class Tape(ReferenceBackend):
    """Keeps what the way back needs, from one layer's run over whole sequences in one batch."""

    def __init__(
        self,
        spec: LayerSpec,
        weights: LayerWeights,
        eps: float,
        visit: Callable[[str, SiteFlow], None],
    ) -> None:
        """`backward` calls `visit` at each site."""
        super().__init__()
        self._spec, self._weights, self._eps, self._visit = spec, weights, eps, visit
        self._normed: list[np.ndarray] = []  # in the order of the calls
        self._inputs: dict[Site, np.ndarray] = {}
        self._attended: list[np.ndarray] = []  # by sequence

    def norm(self, x: np.ndarray, norm: Norm, eps: float) -> np.ndarray:
        self._normed.append(x.copy())
        return super().norm(x, norm, eps)

    def project(self, site: Site, x: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        self._inputs[site] = x.copy() if self._spec.block == "post_norm" else x
        return super().project(site, x, *args, **kwargs)

    def attend(self, spec: AttentionSpec, qkv: np.ndarray, *args: Any, **kwargs: Any) -> None:
        self._attended.append(qkv)
        super().attend(spec, qkv, *args, **kwargs)

    def activate_halves(self, gate_up: np.ndarray, spec: NeuronSpec) -> Any:
        self._gate_up = gate_up
        return super().activate_halves(gate_up, spec)

    def backward(self, dy: np.ndarray) -> np.ndarray:
        """From the gradient at the layer's output to that at its input. It mirrors `Layer.run`."""
        parts, block = self._spec.parts, self._spec.block
        if block == "parallel":
            each = [(part, self._back_part(part, dy)) for part in parts]
            for part, dx in reversed(each):
                dy = dy + self._back_norm(part.input_norm, dx)
            return dy
        for part in reversed(parts):
            if block == "serial":
                dy = dy + self._back_norm(part.input_norm, self._back_part(part, dy))
            else:
                dy = self._back_norm(part.input_norm, dy)
                dy = dy + self._back_part(part, dy)
        return dy

    def _back_part(self, part: Part, dy: np.ndarray) -> np.ndarray:
        first, second = part.sites
        dy = self._back_site(second.name, self._back_norm(part.output_norm, dy))
        if part.neurons:
            dy = _through_activation(part.neurons, self._gate_up, dy)
            del self._gate_up
        else:
            assert isinstance(part, AttentionSpec)
            dy = self._back_attention(part, dy)
        return self._back_site(first.name, dy)

    def _back_attention(self, spec: AttentionSpec, dy: np.ndarray) -> np.ndarray:
        ends = np.cumsum([len(qkv) for qkv in self._attended])
        pairs = zip(self._attended, np.split(dy, ends[:-1]), strict=True)
        dy = np.concatenate([_through_attention(spec, *pair) for pair in pairs])
        if spec.qk_norms:
            queries, keys, _ = np.split(dy, [spec.queries, spec.queries + spec.keys], axis=1)
            keys[:] = self._back_norm("key_norm", keys)
            queries[:] = self._back_norm("query_norm", queries)
        return dy

    def _back_norm(self, name: str | None, dy: np.ndarray) -> np.ndarray:
        if name is None:
            return dy
        x, norm = self._normed.pop(), self._weights.norms[name]
        return through_norm(norm, self._eps, x, dy.reshape(x.shape)).reshape(dy.shape)

    def _back_site(self, name: str, dy: np.ndarray) -> np.ndarray:
        site = self._weights.sites[name]
        dx: np.ndarray = dy @ site.rows.decode().T
        self._visit(name, SiteFlow(self._inputs.pop(site), dx, dy))
        return dx


def capped(scores: np.ndarray, cap: float) -> tuple[np.ndarray, np.ndarray | float]:
    """And the cap's slope."""
    if not cap:
        return scores, 1
    squashed = np.tanh(scores / cap)
    return cap * squashed, 1 - squashed**2


def through_norm(norm: Norm, eps: float, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    if norm.bias is not None:
        x = x - x.mean(axis=1, keepdims=True)
    variance = np.mean(x * x, axis=1, keepdims=True) + eps
    dx: np.ndarray = dy * norm.weight
    dx -= x * (np.mean(dx * x, axis=1, keepdims=True) / variance)
    if norm.bias is not None:
        dx -= dx.mean(axis=1, keepdims=True)
    dx /= np.sqrt(variance)
    return dx


def _through_activation(spec: NeuronSpec, gate_up: np.ndarray, dy: np.ndarray) -> np.ndarray:
    """The gradient at the gates, then at the up projection."""

    def activate(x: np.ndarray) -> np.ndarray:
        return ReferenceBackend().activate(x, None, spec.activation, spec.relu_threshold)

    gate, up = spec.halves(gate_up)
    values = activate(gate)
    if spec.rectified:
        slopes = (gate > spec.relu_threshold) * (2 * gate if spec.activation == "relu2" else 1)
    else:
        slopes = (activate(gate + _NUDGE) - activate(gate - _NUDGE)) / (2 * _NUDGE)
    dgate = np.multiply(dy, slopes, dtype=np.float32)
    if up is None:
        return np.asarray(dgate)
    if spec.activation == "drelu":
        up, values = np.maximum(up, 0), values * (up > 0)
    return np.concatenate([dgate * up, dy * values], axis=1)


def _through_attention(spec: AttentionSpec, qkv: np.ndarray, dy: np.ndarray) -> np.ndarray:
    """One sequence, from its first token."""
    tokens, size, kv_heads = len(qkv), spec.head_dim, spec.kv_heads
    shape = kv_heads, -1, tokens, size  # the queries that share a key lie along the second axis
    heads = qkv.reshape(tokens, -1, size).swapaxes(0, 1)
    rotated = rope(heads[:-kv_heads], spec.frequency_array)
    queries, keys = rotated[:-kv_heads].reshape(shape) * size**-0.5, rotated[-kv_heads:, None]
    values, dy = heads[-kv_heads:, None], dy.reshape(tokens, -1, size).swapaxes(0, 1).reshape(shape)

    scores, slopes = capped(queries @ keys.mT, spec.cap)
    scores += attention_mask(0, tokens, spec.window)
    probs = np.exp(scores - scores.max(axis=3, keepdims=True))
    probs /= probs.sum(axis=3, keepdims=True)
    dscores = dy @ values.mT
    dscores -= (dscores * probs).sum(axis=3, keepdims=True)
    dscores *= probs * slopes
    dqueries = (dscores @ keys).reshape(-1, tokens, size) * size**-0.5
    drotated = np.concatenate([dqueries, (dscores.mT @ queries).sum(axis=1)])
    dheads = np.concatenate([rope(drotated, -spec.frequency_array), (probs.mT @ dy).sum(axis=1)])
    return dheads.swapaxes(0, 1).reshape(tokens, -1)
