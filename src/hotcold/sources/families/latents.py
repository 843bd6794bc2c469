"""What the checkpoints and the GGUF files of models with latent attention have alike."""

import math

import numpy as np

from hotcold.parts.attention import AttentionSpec
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.sources.families import rotary
from hotcold.sources.families.common import LIMITS
from hotcold.sources.layout import Layout
from hotcold.sources.stored import Place, Places, StoredLayer

LARGEST = LIMITS["head_dim"]  # of a latent, or of a part of a head


def with_latents(
    layout: Layout, spec: LatentAttentionSpec, rope: rotary.Rope, scores: float, paired: bool
) -> Layout:
    """`scores` multiplies them. With `paired`, a rotary part's rows 2j and 2j + 1 are partners."""
    name = "latent.queries" if spec.query_rank else "qkv"

    def fold(layer: StoredLayer) -> None:
        sizes = {site.name: site.outputs for site in spec.sites}
        # Queries take all of the factors, because keys are cached as float16.
        factors = np.ones(sizes[name], np.float32)
        heads = factors[: spec.queries].reshape(spec.heads, -1)
        heads *= scores
        heads[:, spec.still_dim :] *= rope.gain**2
        layer.scale(name, factors)
        if paired:
            _unpair(layer, name, sizes[name], spec.head_dim * np.arange(1, spec.heads + 1), spec)
            _unpair(layer, "qkv", sizes["qkv"], np.array([sizes["qkv"]]), spec)

    layout = layout.replacing(AttentionSpec, lambda attention: spec).with_folds(fold)
    return layout.with_config(context=max(layout.config.context, rope.context))


def _unpair(
    layer: StoredLayer, name: str, rows: int, ends: np.ndarray, spec: LatentAttentionSpec
) -> None:
    """Moves partners half a rotary part apart. Each such part lies before one of `ends`."""
    order, starts, own = (
        np.arange(rows),
        ends[:, None] - spec.rotary_dim,
        np.arange(spec.rotary_dim),
    )
    order[starts + own] = starts + own.reshape(-1, 2).T.ravel()
    layer.reorder(name, order)


def joined(name: str, spec: LatentAttentionSpec) -> Places:
    """For one matrix that has each head's rows of keys, and then its rows of values."""
    shape = spec.heads * (spec.still_dim + spec.value_dim), spec.rank

    def part(rows: slice) -> Place:
        def change(both: np.ndarray) -> np.ndarray:
            return both.reshape(spec.heads, -1, spec.rank)[:, rows].reshape(-1, spec.rank)

        return lambda wanted: wanted.find(name, shape, change)

    return {
        "latent.keys": part(slice(spec.still_dim)),
        "latent.values": part(slice(spec.still_dim, None)),
    }


def score_factor(factor: float, mscale_all_dim: float) -> float:
    """YaRN's, for all dimensions of a head."""
    return (1 + 0.1 * mscale_all_dim * math.log(max(factor, 1))) ** 2
