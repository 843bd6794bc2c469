"""From the source's matrices to stored rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hotcold.formats.manifest import Recipe
from hotcold.offline.profiling.profile import SiteProfile
from hotcold.offline.quantizing.compensation import fit_feedback
from hotcold.parts.common.weights import Site
from hotcold.rows.base import GROUP, Rows
from hotcold.rows.encode import exact_rows, quantized_rows
from hotcold.rows.plain import product
from hotcold.rows.widths import Widths, table_bits

# Of the median importance, which every row is granted: other text may use a row that ours did not.
_UNSEEN = 0.1
FACTORS = {"quick": 64, "full": 1024}  # of the inputs, whose errors rows make up for
# Bits. With more, what is fitted to the little text of a quick effort gains nothing on other text.
COMPENSATED_BELOW = {"quick": 4, "full": 7}
_LEADING = 1 / 16  # of a site's rows, which meet such large inputs that they are never clipped


def encode(
    matrix: np.ndarray,
    recipe: Recipe,
    widths: Widths | None = None,
    order: np.ndarray | None = None,
    **options: Any,
) -> Rows:
    """`widths` are by default typical of the recipe. The rest is as in `quantized_rows`."""
    if recipe.weights == "f16":
        return exact_rows(matrix, order)
    widths = widths or Widths.typical(len(matrix), recipe.bits)
    return quantized_rows(matrix, widths, order=order, **options)


def row_widths(importance: np.ndarray, recipe: Recipe) -> Widths:
    """From the importance of a site's rows, in any order."""
    falling = np.sort(np.nan_to_num(importance).astype(float))[::-1]
    return Widths.by_importance(falling + _UNSEEN * np.median(falling), recipe.bits)


def quantize_site(
    source: Site,
    profile: SiteProfile,
    recipe: Recipe,
    *,
    thresholded: bool = False,
    widths: Widths | None = None,
    inputs: Sequence[np.ndarray] = (),
) -> Site:
    """`source` has its rows in the inputs' order, and no centre. With samples of `inputs`, the
    rows make up for each other's errors."""
    matrix = source.rows.decode()
    # In this order the widest rows lead, and a group's multipliers are of like size.
    order = np.argsort(-profile.importance, kind="stable").astype(np.int32)
    factors = (
        FACTORS[recipe.effort] if inputs and recipe.bits < COMPENSATED_BELOW[recipe.effort] else 0
    )
    leading = GROUP * max(1, round(len(matrix) * _LEADING / GROUP))
    rows = encode(
        matrix,
        recipe,
        widths or row_widths(profile.importance, recipe),
        order,
        clipped_from=leading if thresholded else None,  # only thresholds leave low bits unread
        feedback=fit_feedback(inputs, profile.centre, order, factors) if factors else None,
    )
    return replace(
        source,
        rows=rows,
        order=order,
        centre=profile.centre[order],
        norms=profile.norms[order],
        bias=source.bias + product(profile.centre[None], matrix)[0],
    )


def centre_site(stored: Site, source: Site, profile: SiteProfile) -> Site:
    """Readies quantized rows for thresholds. Quantizing them again would only add error."""
    bias = source.bias + product(profile.centre[None], source.rows.decode())[0]
    return replace(stored, centre=profile.centre, norms=profile.norms, bias=bias)


def quantize_table(source: Rows, recipe: Recipe) -> Rows:
    """One of a layer's own embeddings."""
    widths = Widths.alike(source.count, table_bits(recipe.bits))
    return encode(source.data, recipe, widths)
