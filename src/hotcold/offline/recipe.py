"""The user's settings for `prepare`, checked."""

from hotcold.errors import InputError
from hotcold.formats.manifest import Recipe
from hotcold.loading.options import checked_bits
from hotcold.parts.common.specs import ACTIVATIONS
from hotcold.rows.widths import NAMED_BITS

DEFAULT_BITS = NAMED_BITS["auto"]
LEAST_DEFAULT_BITS = 3.0  # fewer cost so much quality that the user must ask for them
PREDICTOR_SHARE = 0.1  # of the model's parameters, which its predictors may add
_MORE_BITS, _MOST_DEFAULT_BITS = 0.9, 6.0  # for a source that is already quantized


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
    """`text` is the digest of the user's calibration text.

    "auto" gives DEFAULT_BITS, which `Preparation` then suits to the source and the machine.
    """
    if selector not in ("auto", "predictor", "threshold"):
        raise InputError(f"selector must be auto, predictor or threshold, not {selector!r}")
    if activation not in (None, *ACTIVATIONS):
        raise InputError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if hot_weights not in (None, "f16"):
        raise InputError(f"hot weights can only be f16, not {hot_weights!r}")
    if hot_weights and weights == "f16":
        raise InputError("hot weights add nothing to weights that are all f16")
    if weights not in tuple(NAMED_BITS):
        raise InputError(f"weights must be auto, q4, q8 or f16, not {weights!r}")
    if effort not in ("quick", "full"):
        raise InputError(f"effort must be quick or full, not {effort!r}")
    trellis = weights in ("auto", "q4")
    if bits is not None and not trellis:
        raise InputError(f"bits and {weights} weights each set the size: give only one")
    return Recipe(
        "trellis" if trellis else weights,
        NAMED_BITS[weights] if bits is None else checked_bits(bits),
        effort,
        text,
        selector=selector,
        activation=activation,
        calibrate=bool(calibrate),
        hot_weights=hot_weights,
    )


def for_source(source_bits: float) -> float:
    """The default's bits for weights that the source stores in this many each.

    Our rounding error adds to theirs. With `_MORE_BITS` it is about a quarter of theirs. From 8
    bits on, theirs is too small to matter, and the source counts as the original.
    """
    if source_bits >= 8:
        return DEFAULT_BITS
    return round(min(max(source_bits + _MORE_BITS, LEAST_DEFAULT_BITS), _MOST_DEFAULT_BITS), 1)
