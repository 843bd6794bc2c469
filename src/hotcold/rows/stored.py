"""The formats that a packed file can hold."""

from collections.abc import Mapping
from dataclasses import fields

import numpy as np

from hotcold.rows.base import Rows
from hotcold.rows.float16 import Float16
from hotcold.rows.mxfp4 import TransposedMxfp4
from hotcold.rows.q4_0 import Q4_0, TransposedQ4_0
from hotcold.rows.q8_row import Q8Row
from hotcold.rows.rotated import Rotated

FORMATS: dict[str, type[Rows]] = {
    kind.name: kind for kind in (Rotated, Float16, Q4_0, TransposedQ4_0, TransposedMxfp4, Q8Row)
}
_FIELDS = {field.name for kind in FORMATS.values() for field in fields(kind)}
TENSORS = ("rows", *sorted(_FIELDS - {"length", "data"}))  # every name that some format uses


def load_rows(name: str, length: int, arrays: Mapping[str, np.ndarray]) -> Rows:
    """From what `Rows.name`, `length` and `tensors` gave. No value is read or copied."""
    if name not in FORMATS:
        raise ValueError(f"unknown row format {name!r}")
    try:
        if type(length) is int and all(map(_is_scales_or_bits, arrays.values())):
            rows = FORMATS[name].of_tensors(length, arrays)
            if rows.well_formed():
                return rows
    except (KeyError, TypeError):  # a tensor is missing, is another format's, or has no rows
        pass
    shapes = {part: array.shape for part, array in arrays.items()}
    raise ValueError(f"{name} rows of {length} values cannot have the tensors {shapes}")


def _is_scales_or_bits(array: np.ndarray) -> bool:
    return array.size > 0 and (array.ndim, array.dtype.char) in ((1, "f"), (2, "B"))
