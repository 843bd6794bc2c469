"""An expert as one run of whole pages, which one aligned read can fetch.

All the experts of a layer have one layout, so the header describes it once.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.tensor_writer import LINE, PAGE
from hotcold.parts.common.weights import Expert, LazyExperts, Site
from hotcold.rows.stored import load_rows

# By site: its rows' "format" and "length", and under "arrays" each one's offset, type and shape.
UnitLayout = dict[str, dict[str, Any]]

SITE_VECTORS = ("order", "centre", "norms", "bias")
_DTYPES = {"float32": np.float32, "int32": np.int32, "uint8": np.uint8}


def unit_layout(expert: Expert) -> UnitLayout:
    layout: UnitLayout = {}
    offset = 0
    for name, site in expert._asdict().items():
        places = {}
        for part, array in _arrays(site).items():
            places[part] = [offset, array.dtype.name, list(array.shape)]
            offset += array.nbytes + -array.nbytes % LINE
        layout[name] = {"format": site.rows.name, "length": site.rows.length, "arrays": places}
    return layout


def pack_unit(expert: Expert, layout: UnitLayout) -> np.ndarray:
    if unit_layout(expert) != layout:
        raise ValueError("a layer's experts do not all have the same layout")
    pieces = []
    for site in expert:
        for array in _arrays(site).values():
            pieces += [array.reshape(-1).view(np.uint8), np.zeros(-array.nbytes % LINE, np.uint8)]
    size = sum(map(len, pieces))
    return np.concatenate([*pieces, np.zeros(-size % PAGE, np.uint8)])


def read_unit(
    unit: np.ndarray, layout: UnitLayout, selectors: Mapping[str, Mapping[str, Any]]
) -> Expert:
    """Views of `unit`. By site, `selectors` has the fields of `Site` that the experts share."""
    sites = {}
    for name in Expert._fields:
        arrays = {}
        for part, (offset, dtype, shape) in layout[name]["arrays"].items():
            flat = np.frombuffer(unit.data, _DTYPES[dtype], math.prod(shape), offset)
            arrays[part] = flat.reshape(shape)
        vectors = {part: arrays.pop(part) for part in SITE_VECTORS}
        arrays = {"rows" if part == "data" else part: array for part, array in arrays.items()}
        rows = load_rows(layout[name]["format"], layout[name]["length"], arrays)
        if "axpy" not in rows.cpu_operators:
            raise ValueError(f"an expert cannot have rows of the format {rows.name!r}")
        sites[name] = Site(rows, **vectors, **selectors[name])
    return Expert(**sites)


class StoredExperts(LazyExperts):
    """The rows of a packed file's stacked tensor."""

    def __init__(
        self,
        path: Path,
        name: str,
        units: np.ndarray,
        layout: UnitLayout,
        selectors: Mapping[str, Mapping[str, Any]],
    ) -> None:
        _check_places(layout, units.shape[1])

        # Not a method: a cycle through `self` would keep a closed model's file mapped.
        def view(unit: np.ndarray) -> Expert:
            """Of a unit that lies anywhere."""
            expert = read_unit(unit, layout, selectors)
            if not all(map(orders_own_inputs, expert)):
                raise ModelError(f"{path} is damaged: an order in {name} is out of range")
            return expert

        super().__init__(len(units), lambda number: view(units[number]))
        self.name, self.unit_bytes, self.view = name, units.shape[1], view


def orders_own_inputs(site: Site) -> bool:
    """A GPU's kernels follow `order` without looking. As unsigned, a negative index is huge."""
    return bool(site.order.view(np.uint32).max() < len(site.order))


def _check_places(layout: UnitLayout, unit_bytes: int) -> None:
    """That each array has its type, starts a cache line, and lies within the unit."""
    for name, site in layout.items():
        for part, (offset, dtype, shape) in site["arrays"].items():
            vector = part in SITE_VECTORS or len(shape) == 1
            wanted = ("int32" if part == "order" else "float32", 1) if vector else ("uint8", 2)
            if (dtype, len(shape)) != wanted or min(shape) < 0:
                raise ValueError(f"an expert's {name}.{part} has the wrong type or shape")
            end = offset + math.prod(shape) * np.dtype(dtype).itemsize
            if offset < 0 or offset % LINE or max(end, *shape) > unit_bytes:
                raise ValueError(f"an expert's {name}.{part} is out of place")


def _arrays(site: Site) -> dict[str, np.ndarray]:
    """The short vectors lead, since a token reads all of them before any row."""
    vectors = {part: getattr(site, part) for part in SITE_VECTORS}
    tensors = site.rows.tensors().items()  # a unit's name for "rows" is "data"
    return vectors | {"data" if part == "rows" else part: array for part, array in tensors}
