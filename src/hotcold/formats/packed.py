"""The packed file: the only contract between preparing a model and running it."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.checksums import TABLE, Checksums, verify
from hotcold.formats.expert_units import StoredExperts, UnitLayout, pack_unit, unit_layout
from hotcold.formats.manifest import Manifest
from hotcold.formats.tensor_writer import TensorWriter
from hotcold.formats.tensorfile import TensorFile
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec
from hotcold.parts.common.weights import (
    SETTINGS,
    Expert,
    Experts,
    HotRows,
    LayerWeights,
    Neurons,
    Norm,
    OuterWeights,
    Predictor,
    Projection,
    Site,
    Sketch,
)
from hotcold.rows.base import Rows
from hotcold.rows.stored import TENSORS, load_rows

VERSION = 3
# Version 2 only adds tensors to version 1. Version 3 has the same ones, and another config.
_READABLE = ("1", "2", "3")
SUFFIX = ".hotcold"

_SITE_VECTORS = ("order", "centre", "norms", "bias")


class PackedWriter:
    def __init__(self, file: BinaryIO, layers: int) -> None:
        self._tensors = TensorWriter(file, header_room=(1 << 16) + (1 << 14) * layers, units=True)
        self._row_formats: dict[str, tuple[str, int]] = {}
        self._predictors: dict[str, dict[str, bool]] = {}
        self._expert_layouts: dict[str, UnitLayout] = {}

    def add_tokenizer(self, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            self._tensors.add(f"tokenizer/{name}", np.frombuffer(data, np.uint8))

    def add_outer(self, outer: OuterWeights) -> None:
        if outer.final_norm:
            self._add_norm("final_norm", outer.final_norm)
        self._add_rows("embedding", outer.embedding)
        if outer.head is not outer.embedding:
            self._add_rows("head", outer.head)
        if outer.positions:
            self._add_rows("positions", outer.positions)
        if outer.sketch:
            self.add_sketch(outer.sketch)

    def add_sketch(self, sketch: Sketch) -> None:
        self._add_rows("sketch.first", sketch.first)
        self._add_rows("sketch.second", sketch.second)

    def add_layer(self, index: int, layer: LayerWeights) -> None:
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
        if neurons.predictor:
            self._add_predictor(f"{layer}.predictor", neurons.predictor)
        if hot := neurons.hot:
            self._tensors.add(f"{layer}.hot", hot.neurons)
            for name, rows in (("gate", hot.gate), ("up", hot.up), ("down", hot.down)):
                if rows:
                    self._add_rows(f"{layer}.hot.{name}", rows)

    def _add_predictor(self, name: str, predictor: Predictor) -> None:
        self._predictors[name] = {"relu": predictor.relu, "normed": predictor.normed}
        self._tensors.add(f"{name}.thresholds", predictor.thresholds)
        self._add_site(f"{name}.first", predictor.first)
        self._add_site(f"{name}.second", predictor.second)

    def _add_norm(self, name: str, norm: Norm) -> None:
        self._tensors.add(name, norm.weight)
        if norm.bias is not None:
            self._tensors.add(f"{name}.bias", norm.bias)

    def _add_site(self, name: str, site: Site) -> None:
        for vector in _SITE_VECTORS:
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


class PackedFile:
    """Weights are views of the mapped file. `check=False` leaves the checksums to `verify`."""

    def __init__(self, path: Path, check: bool = True) -> None:
        self.path = path
        self._file = file = TensorFile(path)
        if file.metadata.get("format") != "hotcold":
            raise ModelError(f"{path} is not a packed model; for a checkpoint, give its folder")
        if (version := file.metadata.get("version")) not in _READABLE:
            raise ModelError(
                f"{path} has format version {version}; this hotcold reads up to {VERSION}: "
                "upgrade it"
            )
        self.version = int(version)
        self._array: Callable[[str], np.ndarray] = file.array
        self._verified = False
        if check:
            self.verify()
        elif TABLE in file.names:
            Checksums(file)  # checks the header, which is about to be believed
        self._names = set(file.names)
        with self._parsing():
            self._row_formats = dict(json.loads(file.metadata["rows"]))
            self._predictors = dict(json.loads(file.metadata["predictors"]))
            self._expert_layouts = dict(json.loads(file.metadata.get("experts", "{}")))
            self.manifest = Manifest.from_json(file.metadata["manifest"], self._names)
            self.auto_sparsity = self.manifest.auto_sparsity
        self.config = self.manifest.config
        self.size = len(file.mapping)

    @property
    def file(self) -> TensorFile:
        return self._file

    def verify(self) -> None:
        """Reads and checks the whole file, unless that has been done."""
        if not self._verified:
            verify(self._file)
            self._verified = True

    def with_arrays(self, array: Callable[[str], np.ndarray]) -> "PackedFile":
        """The same model, whose tensors come by name from `array` and not from the mapping."""
        other = copy(self)
        other._array = array
        return other

    def stored_experts(self) -> dict[int, StoredExperts]:
        """By layer, of those that have experts."""
        return {
            index: self._stored_experts(f"layers.{index}.experts", spec.experts)
            for index, spec in enumerate(self.config.layer_specs)
            if spec.experts
        }

    def tokenizer_files(self) -> dict[str, bytes]:
        names = [name for name in self._file.names if name.startswith("tokenizer/")]
        return {name.removeprefix("tokenizer/"): self._array(name).tobytes() for name in names}

    def outer(self) -> OuterWeights:
        config = self.config
        embedding = self._rows("embedding", config.vocab_size, config.width)
        learned = "positions" in self._row_formats
        head = (
            embedding if config.tied_head else self._rows("head", config.vocab_size, config.width)
        )
        return OuterWeights(
            embedding,
            self._norm("final_norm", config.width) if "final_norm" in self._names else None,
            head,
            self._rows("positions", config.context, config.width) if learned else None,
            self._sketch(head) if "sketch.first" in self._row_formats else None,
        )

    def layers(self) -> Iterator[LayerWeights]:
        for index, spec in enumerate(self.config.layer_specs):
            yield self._layer(f"layers.{index}", spec)

    def _layer(self, layer: str, spec: LayerSpec) -> LayerWeights:
        neurons = experts = counts = None
        if spec.neurons and f"{layer}.gate" in self._row_formats:
            neurons = self._neurons(layer, spec.neurons)
        if spec.experts:
            experts = Experts(self._stored_experts(f"{layer}.experts", spec.experts))
        if f"{layer}.counts" in self._names:
            counts = self._vector(f"{layer}.counts", self.config.ffn_units)
        sites = [site for site in spec.sites if not (neurons and site.name == "gate_up")]
        return LayerWeights(
            sites={s.name: self._site(f"{layer}.{s.name}", s.inputs, s.outputs) for s in sites},
            norms={n: self._norm(f"{layer}.{n}", size) for n, size in spec.norms.items()},
            vectors={n: self._vector(f"{layer}.{n}", *shape) for n, shape in spec.vectors.items()},
            matrices={n: self._rows(f"{layer}.{n}", *shape) for n, shape in spec.matrices.items()},
            tables={n: self._rows(f"{layer}.{n}", *shape) for n, shape in spec.tables.items()},
            neurons=neurons,
            experts=experts,
            counts=counts,
        )

    def _stored_experts(self, name: str, spec: ExpertsSpec) -> StoredExperts:
        selectors = {s.name: self._selector(f"{name}.{s.name}") for s in spec.expert.sites}
        with self._parsing():
            units, layout = self._array(name), self._expert_layouts[name]
            if len(units) != spec.routing.experts:
                raise ValueError(f"{name} does not have {spec.routing.experts} experts")
            each = StoredExperts(name, units, layout, selectors)
            for site, wanted in zip(each[0], spec.expert.sites, strict=True):
                sizes = site.rows.count, len(site.order), len(site.centre), len(site.norms)
                lengths = site.rows.length, len(site.bias)
                if set(sizes) != {wanted.inputs} or set(lengths) != {wanted.outputs}:
                    raise ValueError(f"{name}.{wanted.name} has the wrong shape")
        return each

    def _sketch(self, head: Rows) -> Sketch:
        with self._parsing():
            rank = len(self._array("sketch.first.rows"))
            if not head.has_planes:
                raise ValueError("only an 8-bit head has a sketch")
        first = self._rows("sketch.first", rank, head.length)
        return Sketch(first, self._rows("sketch.second", rank, head.count))

    def _neurons(self, layer: str, spec: NeuronSpec) -> Neurons:
        count, width = spec.count, spec.width

        def projection(name: str) -> Projection:
            return Projection(self._rows(name, count, width), self._vector(f"{name}.bias", count))

        predictor = None
        if (name := f"{layer}.predictor") in self._predictors:
            with self._parsing():
                _, hidden = self._row_formats[f"{name}.first"]
                predictor = Predictor(
                    self._site(f"{name}.first", width, hidden),
                    self._site(f"{name}.second", hidden, count),
                    thresholds=self._vector(f"{name}.thresholds", len(SETTINGS)),
                    **self._predictors[name],
                )
        up = projection(f"{layer}.up") if spec.gated else None
        return Neurons(projection(f"{layer}.gate"), up, predictor, self._hot(f"{layer}.hot", spec))

    def _hot(self, name: str, spec: NeuronSpec) -> HotRows | None:
        if name not in self._names:
            return None
        neurons = self._array(name)
        shape = neurons.size, spec.width
        with self._parsing():
            if np.diff(neurons, prepend=-1, append=spec.count).min() < 1:
                raise ValueError(f"{name} does not list neurons in rising order")
        up = self._rows(f"{name}.up", *shape) if spec.gated else None
        gate, down = (self._rows(f"{name}.{part}", *shape) for part in ("gate", "down"))
        return HotRows(neurons, gate, up, down)

    def _norm(self, name: str, size: int) -> Norm:
        names = (name, f"{name}.bias") if f"{name}.bias" in self._names else (name,)
        return Norm(*(self._vector(part, size) for part in names))

    def _site(self, name: str, inputs: int, outputs: int) -> Site:
        sizes = zip(_SITE_VECTORS, (inputs, inputs, inputs, outputs), strict=True)
        vectors = {vector: self._vector(f"{name}.{vector}", size) for vector, size in sizes}
        return Site(self._rows(name, inputs, outputs), **vectors, **self._selector(name))

    def _selector(self, name: str) -> dict[str, Any]:
        """The fields of a `Site` that have a value for each setting."""
        fine = shares = None
        if f"{name}.fine" in self._names:
            fine = self._vector(f"{name}.fine", 2, len(SETTINGS))
        if f"{name}.shares" in self._names:
            shares = self._vector(f"{name}.shares", len(SETTINGS))
        thresholds = self._vector(f"{name}.thresholds", len(SETTINGS))
        return {"thresholds": thresholds, "fine": fine, "shares": shares}

    def _rows(self, name: str, count: int, length: int) -> Rows:
        with self._parsing():
            kind, stored_length = self._row_formats[name]
            parts = [part for part in TENSORS if f"{name}.{part}" in self._names]
            rows = load_rows(kind, stored_length, {p: self._array(f"{name}.{p}") for p in parts})
            if (rows.count, rows.length) != (count, length):
                raise ValueError(f"{name} does not have {count} rows of {length}")
        return rows

    def _vector(self, name: str, *shape: int) -> np.ndarray:
        """It is stored flat, whatever its shape."""
        vector, size = self._array(name), math.prod(shape)
        if vector.shape != (size,):
            raise ModelError(f"{self.path} is damaged: {name} does not have {size} values")
        return vector.reshape(shape)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ModelError(f"{self.path} is damaged: {error!r}") from error
