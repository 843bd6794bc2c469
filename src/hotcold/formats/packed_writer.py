"""Writes a packed file, a layer at a time."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from hotcold.formats.checksums import BY_ROW
from hotcold.formats.expert_units import (
    SITE_VECTORS,
    UnitLayout,
    pack_unit,
    unit_layout,
)
from hotcold.formats.manifest import Manifest
from hotcold.formats.packed import VERSION
from hotcold.formats.tensor_writer import TensorWriter
from hotcold.parts.common.ngrams import NGramTable
from hotcold.parts.common.weights import (
    Expert,
    LayerWeights,
    Neurons,
    Norm,
    OuterWeights,
    Site,
)
from hotcold.rows.base import Rows


def header_bytes(layers: int) -> int:
    """The room that is left for the header."""
    return (1 << 16) + (1 << 14) * layers


class PackedWriter:
    def __init__(self, file: BinaryIO, layers: int) -> None:
        self._tensors = TensorWriter(file, header_room=header_bytes(layers), units=True)
        self._row_formats: dict[str, tuple[str, int]] = {}
        self._predictors: dict[str, dict[str, bool]] = {}
        self._expert_layouts: dict[str, UnitLayout] = {}

    def add_tokenizer(self, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            self._tensors.add(f"tokenizer/{name}", np.frombuffer(data, np.uint8))

    def add_outer(self, outer: OuterWeights) -> None:
        self._add_rows("embedding", outer.embedding)
        if outer.head is not outer.embedding:
            self._add_rows("head", outer.head)
        self.add_beside_tables(outer)

    def add_table_rows(self, name: str, count: int, first: int, rows: Rows) -> None:
        """A slice of "embedding" or "head", which has `count` rows. Slices come in order, and have
        one width of rows and one set of column scales."""
        self._row_formats[name] = (rows.name, rows.length)
        for part, tensor in rows.tensors().items():
            if tensor is rows.column_scales:
                if first == 0:
                    self._tensors.add(f"{name}.{part}", tensor)
                continue
            # A tensor may have one plane of bits for all rows, and then another.
            planes = np.split(tensor, len(tensor) // rows.count)
            if first == 0:
                shape = len(planes) * count, *tensor.shape[1:]
                self._tensors.reserve(f"{name}.{part}", tensor.dtype, shape)
            for number, plane in enumerate(planes):
                self._tensors.fill(f"{name}.{part}", number * count + first, plane)

    def add_ngram_rows(
        self, layer: int, table: NGramTable, kind: str, first: int, data: np.ndarray
    ) -> None:
        """A slice of a layer's table, as `ngram_table.encode` gives it. Slices come in order."""
        name = f"layers.{layer}.ngrams"
        if first == 0:
            self._row_formats[name] = (kind, table.length)
            self._tensors.reserve(name + BY_ROW, data.dtype, (table.count, data.shape[1]))
        self._tensors.fill(name + BY_ROW, first, data)

    def add_beside_tables(self, outer: OuterWeights) -> None:
        """All but the embedding and the head."""
        if outer.final_norm:
            self._add_norm("final_norm", outer.final_norm)
        if outer.positions:
            self._add_rows("positions", outer.positions)
        for name, rows in outer.directions._asdict().items() if outer.directions else ():
            self._add_rows(f"directions.{name}", rows)

    def add_layer(self, index: int, layer: LayerWeights) -> None:
        """Without any table of n-grams."""
        prefix = f"layers.{index}"
        for name, norm in layer.norms.items():
            self._add_norm(f"{prefix}.{name}", norm)
        if layer.counts is not None:
            self._tensors.add(f"{prefix}.counts", layer.counts)
        for name, site in layer.sites.items():
            self._add_site(f"{prefix}.{name}", site)
        for name, vector in layer.vectors.items():
            self._tensors.add(f"{prefix}.{name}", vector.ravel())
        for name, rows in {**layer.tables, **layer.matrices}.items():
            self._add_rows(f"{prefix}.{name}", rows)
        if layer.experts:
            self._add_experts(f"{prefix}.experts", layer.experts.each)
        if layer.neurons:
            self._add_neurons(prefix, layer.neurons)

    def saved(self) -> list[Any]:
        """For `restore`, in what JSON can hold."""
        return [self._tensors.saved(), self._row_formats, self._predictors, self._expert_layouts]

    def restore(self, saved: list[Any]) -> bool:
        """As `TensorWriter.restore`."""
        if is_restored := self._tensors.restore(saved[0]):
            self._row_formats, self._predictors, self._expert_layouts = saved[1:]
        return is_restored

    def finish(self, manifest: Manifest) -> None:
        self._tensors.finish(
            {
                "format": "hotcold",
                "version": str(VERSION),
                "manifest": manifest.to_json(),
                "rows": json.dumps(self._row_formats),
                "predictors": json.dumps(self._predictors),
                "experts": json.dumps(self._expert_layouts),
            }
        )

    def _add_experts(self, name: str, experts: Sequence[Expert]) -> None:
        first = experts[0]
        self._expert_layouts[name] = layout = unit_layout(first)
        for part, site in first._asdict().items():
            self._add_selector(f"{name}.{part}", site)
        self._tensors.add_stacked(name, (pack_unit(expert, layout) for expert in experts))

    def _add_neurons(self, layer: str, neurons: Neurons) -> None:
        for name, projection in (("gate", neurons.gate), ("up", neurons.up)):
            if projection:
                self._tensors.add(f"{layer}.{name}.bias", projection.bias)
                self._add_rows(f"{layer}.{name}", projection.rows)
        if predictor := neurons.predictor:
            name = f"{layer}.predictor"
            self._predictors[name] = {"relu": predictor.relu, "normed": predictor.normed}
            self._tensors.add(f"{name}.thresholds", predictor.thresholds)
            self._add_site(f"{name}.first", predictor.first)
            self._add_site(f"{name}.second", predictor.second)
        if hot := neurons.hot:
            self._tensors.add(f"{layer}.hot", hot.neurons)
            for name, rows in (("gate", hot.gate), ("up", hot.up), ("down", hot.down)):
                if rows:
                    self._add_rows(f"{layer}.hot.{name}", rows)

    def _add_norm(self, name: str, norm: Norm) -> None:
        self._tensors.add(name, norm.weight)
        if norm.bias is not None:
            self._tensors.add(f"{name}.bias", norm.bias)

    def _add_site(self, name: str, site: Site) -> None:
        for vector in SITE_VECTORS:
            self._tensors.add(f"{name}.{vector}", getattr(site, vector))
        self._add_selector(name, site)
        self._add_rows(name, site.rows)

    def _add_selector(self, name: str, site: Site) -> None:
        self._tensors.add(f"{name}.thresholds", site.thresholds)
        if site.fine is not None:
            self._tensors.add(f"{name}.fine", site.fine.ravel())
        if site.shares is not None:
            self._tensors.add(f"{name}.shares", site.shares)

    def _add_rows(self, name: str, rows: Rows) -> None:
        self._row_formats[name] = (rows.name, rows.length)
        for part, tensor in rows.tensors().items():
            self._tensors.add(f"{name}.{part}", tensor)
