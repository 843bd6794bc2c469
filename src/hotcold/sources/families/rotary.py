"""Rotary positions as transformers computes them, with any scaling of positions folded in."""

from typing import NamedTuple

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.attention import AttentionSpec
from hotcold.sources import folds
from hotcold.sources.families.common import LIMITS
from hotcold.sources.layout import Layers, Layout
from hotcold.sources.settings import Settings
from hotcold.sources.stored import StoredLayer

_ORIGINAL, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"
# "dynamic" changes nothing within `max_position_embeddings`, which no context may pass.
_TYPES = ("default", "dynamic", "linear", "llama3", "yarn", "longrope")
_LARGEST = 1e6  # of a frequency or a gain: real ones are about 1 or less


class Rope(NamedTuple):
    frequencies: np.ndarray  # radians per position, for each pair that rotates
    gain: float = 1  # multiplies the rotated dimensions of both queries and keys
    long_frequencies: np.ndarray | None = None
    short_context: int | None = None
    context: int = 0  # what the scaling reaches, if it says


def section(settings: Settings) -> Settings:
    old, new = settings.section("rope_scaling"), settings.section("rope_parameters")
    return old if old.values else new  # the same precedence as in transformers


def with_rope(
    layout: Layout, settings: Settings, partial: bool = False, layers: Layers = None
) -> Layout:
    """`partial` says whether the family's code heeds a partial rotary factor."""
    head_dim, context = layout.attention.head_dim, layout.config.context
    return rotating(layout, read(settings, section(settings), head_dim, context, partial), layers)


def rotating(layout: Layout, rope: Rope, layers: Layers = None) -> Layout:
    """Gives these layers their positions. The files have a head's rotated dimensions first."""
    head_dim, rotated = layout.attention.head_dim, 2 * len(rope.frequencies)
    still, long = [0.0] * ((head_dim - rotated) // 2), rope.long_frequencies

    def fold(layer: StoredLayer) -> None:
        if layers is None or layer.index in layers:
            folds.scale_scores(layer, rope.gain**2, leading=rotated)
            folds.scale_index(layer, rope.gain**2)
            if still:  # attention pairs j with j + head_dim / 2, so the partners move there
                halves = [part.reshape(2, -1) for part in np.split(np.arange(head_dim), [rotated])]
                folds.reorder_heads(layer, np.hstack(halves).ravel())

    layout = layout.with_parts(
        AttentionSpec,
        layers,
        frequencies=(*rope.frequencies.tolist(), *still),
        long_frequencies=() if long is None else (*long.tolist(), *still),
        short_context=rope.short_context,
    )
    return layout.with_config(context=max(layout.config.context, rope.context)).with_folds(fold)


def unscaled(settings: Settings, theta: float, head_dim: int) -> Rope:
    """`settings` are named in a refusal."""
    plain = Settings({"rope_theta": theta}, settings.where)
    return read(plain, plain, head_dim, context=1)


def read(
    settings: Settings, rope: Settings, head_dim: int, context: int, partial: bool = False
) -> Rope:
    type_key = "rope_type" if rope.values.get("rope_type") else "type"
    kind = rope.text(type_key, "default")
    if kind not in _TYPES:
        raise rope.unsupported(type_key, ", ".join(_TYPES))
    rotated = _rotated(settings, rope, head_dim, partial, kind)
    theta = rope.number("rope_theta", settings.number("rope_theta", 10_000))
    original = settings.count(_ORIGINAL, rope.count(_ORIGINAL, context))
    with np.errstate(all="ignore"):  # absurd numbers are caught below
        plain = theta ** (-np.arange(0, rotated, 2) / rotated)
        if kind == "linear":
            found = Rope(plain / rope.number("factor"))
        elif kind == "llama3":
            found = _llama3(rope, plain, original)
        elif kind == "yarn":
            found = _yarn(rope, plain, theta, original, context)
        elif kind == "longrope":
            found = _longrope(rope, plain, original, context)
        else:
            found = Rope(plain)
    numbers = (found.frequencies, found.gain, found.long_frequencies)
    if not all(np.all(np.abs(value) < _LARGEST) for value in numbers if value is not None):
        raise ModelError(f"{rope.where}: rope_theta or the scaling of positions is out of range")
    return found


def _rotated(settings: Settings, rope: Settings, head_dim: int, partial: bool, kind: str) -> int:
    """A family that rotates whole heads passes over the share. Scaling does not, so transformers
    cannot run such a family with both."""
    if kind == "default" and not partial:
        return head_dim
    owner = rope if _SHARE in rope else settings
    share = owner.number(_SHARE, 1)
    rotated = int(head_dim * min(share, 1))
    if share > 1 or (share < 1 and not partial) or rotated % 2 or not rotated:
        raise owner.unsupported(_SHARE)
    return rotated


def _llama3(rope: Settings, plain: np.ndarray, original: int) -> Rope:
    """Pairs that rotate fewer than `low` times over the original context slow down by `factor`,
    those that rotate more than `high` times keep their speed, and the rest are blended."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.unsupported("high_freq_factor", "low_freq_factor or more")
    rotations = plain * original / (2 * np.pi)
    return Rope(plain * np.interp(rotations, [low, high], [1 / rope.number("factor"), 1]))


def _yarn(rope: Settings, plain: np.ndarray, theta: float, original: int, context: int) -> Rope:
    """Like llama3, but the blend is even in the pair's number, and scores grow with the factor."""
    factor, pairs = rope.number("factor", context / original), len(plain)
    rotations = np.array([rope.number("beta_fast", 32), rope.number("beta_slow", 1)])
    first, last = pairs * np.log(original / (2 * np.pi * rotations)) / np.log(theta)
    if rope.flag("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / ((last - first) or 0.001), 0, 1)

    growth = 0.1 * np.log(max(factor, 1))
    above, below = (rope.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    gain = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    # Qwen's instructions for long inputs add the scaling but leave the context as it was.
    reach = int(min(factor * original, LIMITS["context"])) if _ORIGINAL in rope else 0
    frequencies = plain * (1 - slowed + slowed / factor)
    return Rope(frequencies, rope.number("attention_factor", gain), context=reach)


def _longrope(rope: Settings, plain: np.ndarray, original: int, context: int) -> Rope:
    """Each pair has a factor of its own for short contexts, and another for long ones."""
    short, long = (plain / rope.numbers(key, len(plain)) for key in ("short_factor", "long_factor"))
    factor = max(rope.number("factor", context / original), 1)
    gain = np.sqrt(1 + np.log(factor) / np.log(original))
    return Rope(short, rope.number("attention_factor", gain), long, original)
