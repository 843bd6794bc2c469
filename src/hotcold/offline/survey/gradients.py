"""The source model run backwards, in NumPy. A `d` before a name marks the gradient there.

It knows attention and dense FFNs, and is not meant to learn more: see `has_gradients`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hotcold.backends.reference import ReferenceBackend, attention_mask, rope
from hotcold.config import ModelConfig
from hotcold.model.layer import Layer
from hotcold.offline.profiling.layerwise import States
from hotcold.offline.quality.score import log_softmax
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import HEAD_NORMS, Cutoff, LayerWeights, Norm, OuterWeights, Site

_NUDGE = np.float32(1 / 128)  # of a gate, to find a smooth activation's slope


class SiteFlow(NamedTuple):
    """What passes a site, with a row for each token."""

    x: np.ndarray
    dx: np.ndarray
    dy: np.ndarray


def has_gradients(layer: LayerSpec) -> bool:
    """Whether `Tape` can go back through it. Any other kind of mixer or FFN stops the gradient for
    the layers before it too, so a model that has one is packed without a survey."""
    mixer = layer.mixer
    plain = type(mixer) is AttentionSpec and mixer.plain_qkv and not mixer.growth
    return plain and type(layer.ffn) is NeuronSpec


def through_head(
    config: ModelConfig, outer: OuterWeights, hidden: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """A random gradient whose covariance is the Fisher information of each token's prediction.

    So half the mean square of its product with a small change is the KL that the change causes.
    """
    head, norm, eps = outer.head.decode(), outer.final_norm, config.norm_eps
    x = ReferenceBackend().norm(hidden, norm, eps) if norm else hidden
    dx = np.empty_like(x)
    for first in range(0, len(x), 128):
        logits, slopes = _capped(x[first : first + 128] @ head.T, config.logit_cap)
        probs = np.exp(log_softmax(logits))
        # Random signs on every token vary far less than one sampled successor would.
        noise = np.sqrt(probs) * (2 * random.integers(0, 2, probs.shape, np.int8) - 1)
        noise -= probs * noise.sum(axis=1, keepdims=True)
        dx[first : first + 128] = (noise * slopes) @ head
    return _through_norm(norm, eps, hidden, dx) if norm else dx


class Tape(ReferenceBackend):
    """Advances `states` through a layer in one batch, and keeps what the way back needs."""

    def __init__(
        self, config: ModelConfig, index: int, weights: LayerWeights, states: States
    ) -> None:
        super().__init__()
        self._config, self._weights, self._offsets = config, weights, states.offsets
        self._normed: list[np.ndarray] = []  # in the order of the calls
        self._inputs: dict[Site, np.ndarray] = {}
        self._attended: list[np.ndarray] = []
        layer = Layer(self, config, index, weights)
        attention = config.attention(index)
        self._frequencies, self._window = attention.frequency_array, attention.window
        states.advance(layer, tokens=len(states.hidden))

    def norm(self, x: np.ndarray, norm: Norm, eps: float) -> np.ndarray:
        self._normed.append(x.copy())
        return super().norm(x, norm, eps)

    def project(
        self,
        site: Site,
        x: np.ndarray,
        cutoff: Cutoff,
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        self._inputs[site] = x.copy() if self._config.block == "post_norm" else x
        return super().project(site, x, cutoff, sparse, add_to)

    def attend(
        self, spec: AttentionSpec, qkv: np.ndarray, cache: np.ndarray, start: int, out: np.ndarray
    ) -> None:
        self._attended.append(qkv)
        super().attend(spec, qkv, cache, start, out)

    def activate(
        self, gate: np.ndarray, up: np.ndarray | None, activation: str, threshold: float = 0
    ) -> np.ndarray:
        self._gate, self._up = gate, up
        return super().activate(gate, up, activation, threshold)

    def backward(self, dy: np.ndarray, visit: Callable[[str, SiteFlow], None]) -> np.ndarray:
        """From the gradient at the layer's output to that at its input. It mirrors `Layer.run`."""
        first, second = self._weights.attention_norm, self._weights.ffn_norm
        if self._config.block == "serial":
            dy = dy + self._unnorm(second, self._unfeed(dy, visit))
            return np.asarray(dy + self._unnorm(first, self._unattend(dy, visit)))
        if self._config.block == "parallel":
            dx = self._unattend(dy, visit)
            dy = dy + self._unnorm(second, self._unfeed(dy, visit))
            return np.asarray(dy + self._unnorm(first, dx))
        dy = self._unnorm(second, dy)
        dy = self._unnorm(first, dy + self._unfeed(dy, visit))
        return np.asarray(dy + self._unattend(dy, visit))

    def _unnorm(self, norm: Norm | None, dy: np.ndarray) -> np.ndarray:
        if norm is None:
            return dy
        x = self._normed.pop()
        return _through_norm(norm, self._config.norm_eps, x, dy.reshape(x.shape)).reshape(dy.shape)

    def _unproject(
        self, name: str, dy: np.ndarray, visit: Callable[[str, SiteFlow], None]
    ) -> np.ndarray:
        site = self._weights.sites[name]
        dx: np.ndarray = dy @ site.rows.decode().T
        visit(name, SiteFlow(self._inputs.pop(site), dx, dy))
        return dx

    def _unfeed(self, dy: np.ndarray, visit: Callable[[str, SiteFlow], None]) -> np.ndarray:
        dy = self._unnorm(self._weights.more_norms.get("ffn_output_norm"), dy)
        dy = self._unproject("down", dy, visit)
        dy = _through_activation(self._config, self._gate, self._up, dy)
        del self._gate, self._up
        return self._unproject("gate_up", dy, visit)

    def _unattend(self, dy: np.ndarray, visit: Callable[[str, SiteFlow], None]) -> np.ndarray:
        config, norms = self._config, self._weights.more_norms
        dy = self._unproject("out", self._unnorm(norms.get("attention_output_norm"), dy), visit)
        pairs = zip(self._attended, np.split(dy, self._offsets[1:-1]), strict=True)
        limits = self._frequencies, self._window
        dy = np.concatenate([_through_attention(config, *limits, *pair) for pair in pairs])
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = dy[:, :queries], dy[:, queries : queries + keys]
        for part, name in reversed(list(zip(parts, HEAD_NORMS, strict=True))):
            part[:] = self._unnorm(norms.get(name), part)
        return self._unproject("qkv", dy, visit)


def _capped(scores: np.ndarray, cap: float) -> tuple[np.ndarray, np.ndarray | float]:
    """And the cap's slope."""
    if not cap:
        return scores, 1
    squashed = np.tanh(scores / cap)
    return cap * squashed, 1 - squashed**2


def _through_norm(norm: Norm, eps: float, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    if norm.bias is not None:
        x = x - x.mean(axis=1, keepdims=True)
    variance = np.mean(x * x, axis=1, keepdims=True) + eps
    dx: np.ndarray = dy * norm.weight
    dx -= x * (np.mean(dx * x, axis=1, keepdims=True) / variance)
    if norm.bias is not None:
        dx -= dx.mean(axis=1, keepdims=True)
    dx /= np.sqrt(variance)
    return dx


def _through_activation(
    config: ModelConfig, gate: np.ndarray, up: np.ndarray | None, dy: np.ndarray
) -> np.ndarray:
    """The gradient at the gates, then at the up projection."""

    def activate(x: np.ndarray) -> np.ndarray:
        return ReferenceBackend().activate(x, None, config.activation, config.relu_threshold)

    values = activate(gate)
    if config.rectified:
        slopes = (gate > config.relu_threshold) * (2 * gate if config.activation == "relu2" else 1)
    else:
        slopes = (activate(gate + _NUDGE) - activate(gate - _NUDGE)) / (2 * _NUDGE)
    dgate = np.multiply(dy, slopes, dtype=np.float32)
    if up is None:
        return np.asarray(dgate)
    if config.activation == "drelu":
        up, values = np.maximum(up, 0), values * (up > 0)
    return np.concatenate([dgate * up, dy * values], axis=1)


def _through_attention(
    config: ModelConfig, frequencies: np.ndarray, window: int, qkv: np.ndarray, dy: np.ndarray
) -> np.ndarray:
    """One sequence, from its first token."""
    tokens, size, kv_heads = len(qkv), config.head_dim, config.kv_heads
    shape = kv_heads, -1, tokens, size  # the queries that share a key lie along the second axis
    heads = qkv.reshape(tokens, -1, size).swapaxes(0, 1)
    turned = rope(heads[:-kv_heads], frequencies)
    queries, keys = turned[:-kv_heads].reshape(shape) * size**-0.5, turned[-kv_heads:, None]
    values, dy = heads[-kv_heads:, None], dy.reshape(tokens, -1, size).swapaxes(0, 1).reshape(shape)

    scores, slopes = _capped(queries @ keys.mT, config.attention_cap)
    scores += attention_mask(0, tokens, window)
    probs = np.exp(scores - scores.max(axis=3, keepdims=True))
    probs /= probs.sum(axis=3, keepdims=True)
    dscores = dy @ values.mT
    dscores -= (dscores * probs).sum(axis=3, keepdims=True)
    dscores *= probs * slopes
    dqueries = (dscores @ keys).reshape(-1, tokens, size) * size**-0.5
    dturned = np.concatenate([dqueries, (dscores.mT @ queries).sum(axis=1)])
    dheads = np.concatenate([rope(dturned, -frequencies), (probs.mT @ dy).sum(axis=1)])
    return dheads.swapaxes(0, 1).reshape(tokens, -1)
