"""Attention's pieces in NumPy, and its indexed and latent kinds.

The caches of those two have a row for each position: (1, 1, capacity, elements).
"""

from typing import NamedTuple

import numpy as np

from hotcold.parts.attention import AttentionSpec
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.rows.hadamard import sylvester

_LARGEST_HALF = 65504


class Indexed(NamedTuple):
    spec: AttentionSpec
    key_norm: np.ndarray
    eps: float


class Latent(NamedTuple):
    spec: LatentAttentionSpec
    keys: np.ndarray  # these two: (heads, their size, rank)
    values: np.ndarray


def as_cached(x: np.ndarray, kv_cache: str = "f16") -> np.ndarray:
    """Vectors, (..., size), as a cache of this kind gives them back."""
    if kv_cache == "q8":
        return round_heads(x)
    return np.asarray(np.clip(x, -_LARGEST_HALF, _LARGEST_HALF).astype(np.float16), np.float32)


def round_heads(x: np.ndarray) -> np.ndarray:
    """Keys or values, (..., head_dim), as an 8-bit cache gives them back.

    A head is Hadamard-transformed, in blocks of the largest power of two that divides its size,
    and rounded to int8 with one scale.
    """
    size = x.shape[-1]
    block = size & -size
    mix = np.kron(np.eye(size // block, dtype=np.float32), sylvester(block)) * block**-0.5
    mixed = x @ mix
    step = np.maximum(np.abs(mixed).max(axis=-1, keepdims=True), 1e-30) / 127
    return np.asarray((np.rint(mixed / step) * step) @ mix)


def rope(heads: np.ndarray, frequencies: np.ndarray, start: int = 0) -> np.ndarray:
    """Rotary positions for (heads, tokens, size), whose first token is at `start`."""
    angles = np.arange(start, start + heads.shape[1], dtype=np.float32)[:, None] * frequencies
    cos, sin = np.cos(angles), np.sin(angles)
    front, back = np.split(heads, 2, axis=2)
    return np.concatenate([front * cos - back * sin, back * cos + front * sin], axis=2)


def attention_mask(start: int, end: int, window: int) -> np.ndarray:
    """(end - start, end): 0 for the positions that each token sees, and otherwise -inf."""
    hidden = np.full((end - start, end), -np.inf, np.float32)
    return np.asarray(np.triu(hidden, start + 1) + np.tril(hidden, start - (window or end)))


def index_mask(kernel: Indexed, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """As `attention_mask`, for the last tokens. `keys` are the index's, of all positions."""
    (spec, weight, eps), start, end = kernel, len(keys) - len(queries), len(keys)
    index = spec.index
    assert index
    size, group, rotated = index.head_dim, index.group, 2 * spec.rotating_pairs

    def rotate(heads: np.ndarray, first: int) -> np.ndarray:
        front = rope(heads[..., :rotated], spec.frequency_array[: rotated // 2], first)
        return np.concatenate([front, heads[..., rotated:]], axis=2)

    pooled = keys[: end - end % group].reshape(-1, group, size).mean(axis=1)
    pooled = pooled / np.sqrt(np.mean(pooled * pooled, axis=1, keepdims=True) + eps) * weight
    pooled = as_cached(rotate(pooled.repeat(group, axis=0)[None], 0)[0, ::group])
    heads = rotate(queries.reshape(len(queries), -1, size).swapaxes(0, 1), start)
    scores, mask = np.maximum(heads @ pooled.T, 0).sum(axis=0), attention_mask(start, end, 0)
    for token, own in enumerate(scores):
        ranked = np.argsort(-own[: (start + token + 1) // group], kind="stable")
        passed_over = ranked[index.budget // group :]
        mask[token, passed_over[:, None] * group + np.arange(group)] = -np.inf
    return mask


def attend_indexed(
    kernel: Indexed, qkv: np.ndarray, index: np.ndarray, cache: np.ndarray, start: int, kind: str
) -> np.ndarray:
    spec, tokens, rows = kernel.spec, len(qkv), cache[0, 0, : start + len(qkv)]
    size, index_size = spec.head_dim, len(kernel.key_norm)
    heads = qkv.reshape(tokens, -1, size).swapaxes(0, 1)
    rotated = rope(heads[: -spec.kv_heads], spec.frequency_array, start)
    new = as_cached(np.concatenate([rotated[spec.heads :], heads[-spec.kv_heads :]]), kind)
    rows[start:] = np.hstack([*new, as_cached(index[:, -index_size:])])

    rows = rows.astype(np.float32)
    mask = index_mask(kernel, index[:, :-index_size], rows[:, -index_size:])
    keys, values = (
        rows[:, :-index_size].reshape(-1, 2, spec.kv_heads, 1, size).transpose(1, 2, 3, 0, 4)
    )
    queries = rotated[: spec.heads].reshape(spec.kv_heads, -1, tokens, size)
    mixed = _mean(queries @ keys.swapaxes(2, 3) * size**-0.5 + mask, values)
    return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)


def attend_latent(
    kernel: Latent,
    queries: np.ndarray,
    latents: np.ndarray,
    cache: np.ndarray,
    start: int,
    kind: str,
) -> np.ndarray:
    """With each head's keys and values written out, as no kernel has them."""
    spec, tokens, rows = kernel.spec, len(queries), cache[0, 0, : start + len(queries)]
    rotary_keys = rope(latents[None, :, spec.rank :], spec.frequency_array, start)[0]
    rows[start:] = np.hstack([as_cached(x, kind) for x in (latents[:, : spec.rank], rotary_keys)])

    latents, rotary_keys = np.split(rows.astype(np.float32), [spec.rank], axis=1)
    heads = queries.reshape(tokens, spec.heads, -1).swapaxes(0, 1)
    scores = heads[..., : spec.still_dim] @ (kernel.keys @ latents.T)
    scores += rope(heads[..., spec.still_dim :], spec.frequency_array, start) @ rotary_keys.T
    scores = scores * spec.head_dim**-0.5 + attention_mask(start, len(rows), 0)
    return _mean(scores, latents @ kernel.values.swapaxes(1, 2)).swapaxes(0, 1).reshape(tokens, -1)


def _mean(scores: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Of the values, weighted by the softmax of the scores."""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights @ values / weights.sum(axis=-1, keepdims=True))
