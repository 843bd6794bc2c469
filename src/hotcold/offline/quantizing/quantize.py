"""From the source's matrices to stored rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.manifest import Recipe
from hotcold.offline.profiling.profile import SiteProfile
from hotcold.offline.quantizing.compensation import fit_feedback
from hotcold.offline.quantizing.widths import eight_bit_rows, row_widths
from hotcold.offline.survey.allotment import LEADING_BITS, Allotment
from hotcold.parts.common.weights import OuterWeights, Site
from hotcold.rows.base import Rows
from hotcold.rows.encode import Widths, exact_rows, quantized_rows
from hotcold.sources.protocol import SourceModel, StoredModel


def encode(
    matrix: np.ndarray, recipe: Recipe, widths: Widths | None = None, **options: Any
) -> Rows:
    """`widths` are by default the recipe's. The options are those of `quantized_rows`."""
    if recipe.weights == "f16":
        return exact_rows(matrix)
    return quantized_rows(matrix, widths or row_widths(len(matrix), recipe), **options)


def quantize_site(
    source: Site,
    profile: SiteProfile,
    recipe: Recipe,
    thresholded: bool = False,
    allotted: Allotment | None = None,
    inputs: Sequence[np.ndarray] = (),
) -> Site:
    """`source` has its rows in the inputs' order, and no centre. With a full effort and samples
    of `inputs`, the rows make up for each other's errors."""
    matrix = source.rows.decode()
    # In this order the widest rows lead, and a group's multipliers are of like size.
    order = np.argsort(-(allotted or profile).importance, kind="stable").astype(np.int32)
    compensated = recipe.effort == "full" and recipe.bits < 8
    leading = allotted.leading if allotted else eight_bit_rows(len(matrix), LEADING_BITS)
    rows = encode(
        reorder(matrix, order),
        recipe,
        allotted.widths if allotted else None,
        sizes=allotted.sizes if allotted else None,
        clipped_from=leading if thresholded else None,  # only thresholds leave low bits unread
        feedback=fit_feedback(inputs, profile.centre, order) if compensated else None,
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


def quantize_outer(model: SourceModel, recipe: Recipe) -> OuterWeights:
    def table(name: str, rows: Rows) -> Rows:
        parts = (rows.data[first : first + 1024] for first in range(0, rows.count, 1024))
        if not all(np.isfinite(part).all() for part in parts):
            raise ModelError(f"the {name} of {model.source.name} holds NaN or infinity")
        return encode(rows.data, recipe, Widths(eight=rows.count))

    if isinstance(model, StoredModel):
        return model.stored_outer()
    outer = model.outer()
    embedding = table("embedding", outer.embedding)
    head = embedding if model.config.tied_head else table("head", outer.head)
    positions = outer.positions and exact_rows(outer.positions.decode())
    return OuterWeights(embedding, outer.final_norm, head, positions)


def quantize_table(source: Rows, recipe: Recipe) -> Rows:
    """Layers' tables can be a third of a model, so unlike the embedding they follow the recipe."""
    data, count = source.data, source.count
    if recipe.weights == "f16":
        return exact_rows(np.concatenate([data[i : i + 4096] for i in range(0, count, 4096)]))
    widths = Widths(eight=count) if recipe.weights == "q8" else Widths(six=count)
    return quantized_rows(data, widths)


def reorder(matrix: np.ndarray, order: np.ndarray, step: int = 32) -> np.ndarray:
    """matrix[order] for a transposed view, in strips that stay in the cache."""
    out = np.empty((len(order), matrix.shape[1]), np.float32)
    for first in range(0, matrix.shape[1], step):
        out[:, first : first + step] = matrix[:, first : first + step][order]
    return out
