"""The user's settings for `prepare`, checked."""

from dataclasses import replace

from hotcold.errors import InputError
from hotcold.formats.manifest import Recipe
from hotcold.parts.common.specs import ACTIVATIONS

_BITS = {"q4": 4.25, "q8": 8.0, "f16": 16.0}
_MIXED_BITS = 5.6
_MORE_BITS = 1.4


def make_recipe(
    weights: str = "auto",
    bits: float | None = None,
    effort: str = "quick",
    text: str | None = None,
    selector: str = "auto",
    activation: str | None = None,
    calibrate: bool = False,
    hot_weights: str | None = None,
) -> Recipe:
    """`text` is the digest of the user's calibration text."""
    if selector not in ("auto", "predictor", "threshold"):
        raise InputError(f"selector must be auto, predictor or threshold, not {selector!r}")
    if activation not in (None, *ACTIVATIONS):
        raise InputError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if hot_weights not in (None, "f16"):
        raise InputError(f"hot weights can only be f16, not {hot_weights!r}")
    if hot_weights and weights == "f16":
        raise InputError("hot weights add nothing to weights that are all f16")
    if weights not in ("auto", *_BITS):
        raise InputError(f"weights must be auto, q4, q8 or f16, not {weights!r}")
    if effort not in ("quick", "full"):
        raise InputError(f"effort must be quick or full, not {effort!r}")
    if bits is not None and weights not in ("auto", "q4"):
        raise InputError(f"bits applies only to q4 weights, not to {weights}")
    if bits is not None and not (isinstance(bits, int | float) and 4 <= bits <= 8):
        raise InputError(f"bits must be from 4 to 8, not {bits!r}")
    if bits is not None:
        weights, bits = "q4", float(bits)
    elif weights == "auto":
        weights, bits = "mixed", _MIXED_BITS
    else:
        bits = _BITS[weights]
    return Recipe(
        weights,
        bits,
        effort,
        text,
        selector=selector,
        activation=activation,
        calibrate=bool(calibrate),
        hot_weights=hot_weights,
    )


def for_source(recipe: Recipe, source_bits: float) -> Recipe:
    """The default for weights that are already quantized, to this many bits each.

    Our rounding error adds to theirs. With `_MORE_BITS` it is about a quarter of theirs. From 8
    bits on, theirs is too small to matter, and the source counts as the original.
    """
    if recipe.weights != "mixed" or source_bits >= 8:
        return recipe
    return replace(recipe, bits=round(min(max(source_bits + _MORE_BITS, 5.1), 7), 1))


def without_mixed_rows(recipe: Recipe) -> Recipe:
    """What the default means for FFNs stored by neuron, and what it meant in version 1 files."""
    return replace(recipe, weights="q4", bits=_BITS["q4"]) if recipe.weights == "mixed" else recipe
