"""A source layer whose matrices are read a site at a time, when they are used."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate
from typing import Any, cast

import numpy as np

from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import SiteSpec
from hotcold.parts.common.weights import Site
from hotcold.rows.plain import Plain

# Bytes of a layer's float32 matrices that stay in memory once read. The others are read again at
# each use, so a layer of any size fits. That of a 32B model is read once.
KEPT_BYTES = 1 << 31


class _Matrix:
    """Stands for a site's float32 (inputs, outputs) matrix until NumPy asks for its values."""

    def __init__(self, spec: SiteSpec, read: Callable[[], np.ndarray], keep: bool) -> None:
        self.shape = spec.inputs, spec.outputs
        self._read = cache(read) if keep else read

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._read().T, dtype, copy=copy)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(np.asarray(self)[index])


def deferred_sites(
    layer: LayerSpec,
    reads: Mapping[str, Callable[[], np.ndarray]],
    bias: Callable[[str], np.ndarray | None],
) -> dict[str, Site]:
    """In `Plain` rows, whose `decode` reads them. `reads` give float32 (outputs, inputs)."""
    sites, kept = {}, kept_sites(layer)
    for spec in layer.sites:
        matrix = cast(np.ndarray, _Matrix(spec, reads[spec.name], keep=spec in kept))
        sites[spec.name] = Site.of(Plain(matrix), bias(spec.name))
    return sites


def kept_sites(layer: LayerSpec) -> list[SiteSpec]:
    totals = accumulate(4 * spec.weights for spec in layer.sites)
    return [spec for spec, total in zip(layer.sites, totals, strict=True) if total <= KEPT_BYTES]
