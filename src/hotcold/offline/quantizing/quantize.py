"""From the source's matrices to stored rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.manifest import Recipe
from hotcold.offline.profiling.profile import SiteProfile
from hotcold.offline.quantizing.compensation import fit_feedback
from hotcold.parts.common.weights import OuterWeights, Site
from hotcold.rows.base import GROUP, Rows
from hotcold.rows.encode import exact_rows, quantized_rows
from hotcold.rows.widths import Widths, table_bits
from hotcold.sources.protocol import SourceModel, StoredModel

# Of the median importance, which every row is granted: other text may use a row that ours did not.
_UNSEEN = 0.1
_FACTORS = {"quick": 64, "full": 1024}  # of the inputs, whose errors rows make up for
# Bits. With more, what is fitted to the little text of a quick effort gains nothing on other text.
COMPENSATED_BELOW = {"quick": 4, "full": 7}
_LEADING = 1 / 16  # of a site's rows, which meet such large inputs that they are never clipped


def encode(
    matrix: np.ndarray, recipe: Recipe, widths: Widths | None = None, **options: Any
) -> Rows:
    """`widths` are by default typical of the recipe. The options are those of `quantized_rows`."""
    if recipe.weights == "f16":
        return exact_rows(matrix)
    return quantized_rows(matrix, widths or Widths.typical(len(matrix), recipe.bits), **options)


def row_widths(importance: np.ndarray, recipe: Recipe) -> Widths:
    """From the importance of a site's rows, in any order."""
    falling = np.sort(np.nan_to_num(importance).astype(float))[::-1]
    return Widths.by_importance(falling + _UNSEEN * np.median(falling), recipe.bits)


def quantize_site(
    source: Site,
    profile: SiteProfile,
    recipe: Recipe,
    threads: int,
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
        _FACTORS[recipe.effort] if inputs and recipe.bits < COMPENSATED_BELOW[recipe.effort] else 0
    )
    leading = GROUP * max(1, round(len(matrix) * _LEADING / GROUP))
    rows = encode(
        reorder(matrix, order),
        recipe,
        widths or row_widths(profile.importance, recipe),
        clipped_from=leading if thresholded else None,  # only thresholds leave low bits unread
        feedback=fit_feedback(inputs, profile.centre, order, factors) if factors else None,
        threads=threads,
    )
    return replace(
        source,
        rows=rows,
        order=order,
        centre=profile.centre[order],
        norms=profile.norms[order],
        bias=source.bias + profile.centre @ matrix,
    )


def centre_site(stored: Site, source: Site, profile: SiteProfile) -> Site:
    """Readies quantized rows for thresholds. Quantizing them again would only add error."""
    bias = source.bias + profile.centre @ source.rows.decode()
    return replace(stored, centre=profile.centre, norms=profile.norms, bias=bias)


def quantize_outer(model: SourceModel, recipe: Recipe, threads: int) -> OuterWeights:
    def table(name: str, rows: Rows) -> Rows:
        parts = (rows.data[first : first + 1024] for first in range(0, rows.count, 1024))
        if not all(np.isfinite(part).all() for part in parts):
            raise ModelError(f"the {name} of {model.source.name} holds NaN or infinity")
        widths = Widths.alike(rows.count, table_bits(recipe.bits))
        return encode(rows.data, recipe, widths, threads=threads)

    if isinstance(model, StoredModel):
        return model.stored_outer()
    outer = model.outer()
    embedding = table("embedding", outer.embedding)
    head = embedding if model.config.tied_head else table("head", outer.head)
    positions = outer.positions and exact_rows(outer.positions.decode())
    return OuterWeights(embedding, outer.final_norm, head, positions)


def quantize_table(source: Rows, recipe: Recipe, threads: int) -> Rows:
    """One of a layer's own embeddings."""
    data, count = source.data, source.count
    if recipe.weights == "f16":
        return exact_rows(np.concatenate([data[i : i + 4096] for i in range(0, count, 4096)]))
    return quantized_rows(data, Widths.alike(count, table_bits(recipe.bits)), threads=threads)


def reorder(matrix: np.ndarray, order: np.ndarray, step: int = 32) -> np.ndarray:
    """matrix[order] for a transposed view, in strips that stay in the cache."""
    out = np.empty((len(order), matrix.shape[1]), np.float32)
    for first in range(0, matrix.shape[1], step):
        out[:, first : first + step] = matrix[:, first : first + step][order]
    return out
