"""The packed file: the only contract between preparing a model and running it."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.checksums import TABLE, Checksums, verify
from hotcold.formats.expert_units import (
    SITE_VECTORS,
    StoredExperts,
)
from hotcold.formats.manifest import Manifest
from hotcold.formats.tensorfile import TensorFile
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec
from hotcold.parts.common.weights import (
    SETTINGS,
    Directions,
    Experts,
    HotRows,
    LayerWeights,
    Neurons,
    Norm,
    OuterWeights,
    Predictor,
    Projection,
    Site,
)
from hotcold.rows.base import Rows
from hotcold.rows.stored import TENSORS, load_rows

VERSION = 3
# Each version only adds tensors to the last, and version 3 has another config.
_READABLE = ("1", "2", "3")
SUFFIX = ".hotcold"


class PackedFile:
    """Weights are views of the mapped file. `check=False` leaves the checksums to `verify`."""

    def __init__(self, path: Path, check: bool = True) -> None:
        self.path = path
        self.file = file = TensorFile(path)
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

    def verify(self) -> None:
        """Reads and checks the whole file, unless that has been done."""
        if not self._verified:
            verify(self.file)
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
        names = [name for name in self.file.names if name.startswith("tokenizer/")]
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
            self._directions() if "directions.logits" in self._row_formats else None,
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

    def _directions(self) -> Directions:
        rank, config = len(self._array("directions.logits.rows")), self.config
        lengths = zip(
            Directions._fields, (config.width, config.width, config.vocab_size), strict=True
        )
        return Directions(*(self._rows(f"directions.{name}", rank, n) for name, n in lengths))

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
        sizes = zip(SITE_VECTORS, (inputs, inputs, inputs, outputs), strict=True)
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
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"{self.path} is damaged: {error!r}") from error
