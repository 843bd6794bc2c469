"""The packed file that a blank model would make: its size, and its parts by their tiers."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from hotcold.formats import checksums, ngram_table
from hotcold.formats.expert_units import SITE_VECTORS, unit_layout
from hotcold.formats.packed_writer import header_bytes
from hotcold.formats.tensor_writer import LINE, PAGE
from hotcold.parts.common.weights import SETTINGS, Expert, LayerWeights, OuterWeights, Site
from hotcold.placement.blank import Blank
from hotcold.rows.base import Rows
from hotcold.weights.budget import Sizes, slot_bytes
from hotcold.weights.contents import OnGpu

_PAGED = 16 * PAGE  # tensors of this size and more start on a page
_SETTINGS = 4 * len(SETTINGS)  # bytes of a value for each setting


class _Layer(NamedTuple):
    """In bytes."""

    streamed: int  # what is read whole, if the layer is on disk
    table_bits: int
    table_scales: int
    hot_copies: int
    unit: int  # of each routed expert
    experts: int  # how many


class BlankFile:
    def __init__(self, blank: Blank, tokenizer_bytes: int = 0, size: int | None = None) -> None:
        """`size` is the file's, if that is known."""
        self.blank, self.config = blank, blank.manifest.config
        kinds = {layer: _layer(layer) for layer in set(blank.layers)}
        self._layers = [kinds[layer] for layer in blank.layers]
        self._outer = tokenizer_bytes + _stored(_outer_tensors(blank.outer))
        in_layers = sum(
            streamed + bits + scales + hot + experts * (unit + checksums.SIZE)
            for streamed, bits, scales, hot, unit, experts in self._layers
        )
        in_layers += sum(PAGE // 2 for layer in self._layers if layer.experts)  # to align units
        ngrams = ngram_table.all_bytes(self.config, blank.manifest.recipe.bits)
        self.size = size or header_bytes(self.config.layers) + self._outer + in_layers + ngrams
        self.mapped_size = self.size - ngrams

    def sizes(self, gpu: OnGpu) -> Sizes:
        """What `Contents.sizes` would say of the real file."""
        each, count = self._layers, sum(layer.experts for layer in self._layers)
        tables = {index: layer.table_bits for index, layer in enumerate(each) if layer.table_bits}
        held = [index for index in range(len(each)) if index not in gpu.whole_layers]
        streamable = {} if count else {i: each[i].streamed for i in held[: gpu.first_layer]}
        resident = self._outer + sum(layer.table_scales for layer in each)
        resident += sum(each[index].streamed for index in held if index not in streamable)
        resident += max((each[index].streamed for index in gpu.whole_layers), default=0)
        if not count:
            return Sizes(resident, streamable, tables=tables)
        unit = max(layer.unit for layer in each)
        slot = slot_bytes(self.config, unit)
        return Sizes(resident, experts=count - gpu.experts, expert=unit, slot=slot, tables=tables)


def _layer(layer: LayerWeights) -> _Layer:
    tables = [array for rows in layer.tables.values() for array in rows.tensors().values()]
    hot = layer.neurons and layer.neurons.hot
    copies = [hot.neurons.nbytes, *_rows(hot.gate, hot.up, hot.down)] if hot else []
    return _Layer(
        streamed=_stored(_layer_tensors(layer)),
        table_bits=_stored(array.nbytes for array in tables if array.dtype == np.uint8),
        table_scales=_stored(array.nbytes for array in tables if array.dtype != np.uint8),
        hot_copies=_stored(copies),
        unit=_unit_bytes(layer.experts.each[0]) if layer.experts else 0,
        experts=len(layer.experts.each) if layer.experts else 0,
    )


def _stored(tensors: Iterable[int]) -> int:
    """From tensors' bytes. Each has a checksum, and on average half of its alignment before it."""
    return sum(size + checksums.SIZE + (PAGE if size >= _PAGED else LINE) // 2 for size in tensors)


def _unit_bytes(expert: Expert) -> int:
    places = (place for site in unit_layout(expert).values() for place in site["arrays"].values())
    end: int = max(at + np.dtype(kind).itemsize * math.prod(shape) for at, kind, shape in places)
    return end + -end % PAGE


def _outer_tensors(outer: OuterWeights) -> Iterator[int]:
    head = None if outer.head is outer.embedding else outer.head
    yield from _arrays(*outer.final_norm or ())
    yield from _rows(outer.embedding, head, outer.positions, *outer.directions or ())


def _layer_tensors(layer: LayerWeights) -> Iterator[int]:
    for norm in layer.norms.values():
        yield from _arrays(*norm)
    yield from _arrays(layer.counts, *layer.vectors.values())
    yield from _rows(*layer.matrices.values())
    for site in layer.sites.values():
        yield from _site(site)
    if layer.experts:
        for site in layer.experts.each[0]:
            yield from _selector(site)
    if neurons := layer.neurons:
        for projection in filter(None, (neurons.gate, neurons.up)):
            yield from (projection.bias.nbytes, *_rows(projection.rows))
        if predictor := neurons.predictor:
            yield from (_SETTINGS, *_site(predictor.first), *_site(predictor.second))


def _site(site: Site) -> list[int]:
    vectors = (getattr(site, name) for name in SITE_VECTORS)
    return [*_arrays(*vectors), *_selector(site), *_rows(site.rows)]


def _selector(site: Site) -> list[int]:
    """Its thresholds, and if any rows have low bits, those for leaving them unread."""
    return [_SETTINGS, 2 * _SETTINGS] if site.rows.refined else [_SETTINGS]


def _rows(*matrices: Rows | None) -> list[int]:
    return [array.nbytes for rows in matrices if rows for array in rows.tensors().values()]


def _arrays(*arrays: np.ndarray | None) -> list[int]:
    return [array.nbytes for array in arrays if array is not None]
