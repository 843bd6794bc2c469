"""The packed file: the only contract between preparing a model and running it."""

import json
import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats import ngram_table
from hotcold.formats.checksums import BY_ROW, LAST, TABLE, Checksums, verify
from hotcold.formats.expert_units import (
    StoredExperts,
    orders_own_inputs,
    read_unit,
)
from hotcold.formats.manifest import Manifest
from hotcold.formats.tensor_writer import LINE, PAGE
from hotcold.formats.tensorfile import TensorFile
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.ngrams import NGramTable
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
from hotcold.progress import printable
from hotcold.rows.base import Rows
from hotcold.rows.stored import FORMATS, TENSORS, load_rows

VERSION = 3
# Each version only adds tensors to the last, and version 3 has another config.
_READABLE = ("1", "2", "3")
SUFFIX = ".hotcold"
_TYPES = ("F32", "I32", "U8")
_LONGEST_NAME = 200  # characters, of a tensor
_MOST_WEIGHTS_A_BYTE = 4
_LONGEST_CAUSE = 300  # characters, since a cause may quote the file
# The formats that a matrix may have, by its use.
_SUMMED = tuple(name for name, kind in FORMATS.items() if "axpy" in kind.cpu_operators)
_BY_ROW = tuple(name for name, kind in FORMATS.items() if "dot" in kind.cpu_operators)
_EXACT, _SMALL = ("f16",), ("f16", "q8_row")


class PackedFile:
    """Weights are views of the mapped file. `check=False` leaves the checksums to `verify`.

    Anyone can write checksums that fit, so whatever it hands out has also been checked for its
    type, its shape and the range of its indices.
    """

    def __init__(self, path: Path, check: bool = True) -> None:
        self.file = file = TensorFile(path)
        self.path = path = file.path
        self.version = read_version(path, file.metadata)
        self._array: Callable[[str], np.ndarray] = file.array
        self._read_rows: ngram_table.ReadRows = lambda name, numbers: file.array(name)[numbers]
        self._verified = False
        self._check_tensors()
        if check:
            self.verify()
        elif TABLE in file.names:
            Checksums(file)  # checks the header, which is about to be believed
        self._names, self.size = set(file.names), len(file.mapping)
        self.ngram_tensors = [name for name in file.names if name.endswith(BY_ROW)]
        # What memory holds of it, if it fits.
        self.mapped_size = self.size - sum(file.array(name).nbytes for name in self.ngram_tensors)
        with _parsing(self.path):
            self._row_formats = dict(json.loads(file.metadata["rows"]))
            self._predictors = dict(json.loads(file.metadata["predictors"]))
            self._expert_layouts = dict(json.loads(file.metadata.get("experts", "{}")))
            self.manifest = read_manifest(path, file.metadata, self._names, self.size)
            self.auto_sparsity = self.manifest.auto_sparsity
        self.config = self.manifest.config

    def verify(self) -> None:
        """Reads and checks the file, but for any n-grams, unless that has been done."""
        if not self._verified:
            verify(self.file)
            self._verified = True

    def verify_all(self) -> None:
        """With its n-grams, which takes too long for a start."""
        self.verify()
        for name in self.ngram_tensors:
            Checksums(self.file).check(name, [self.file.array(name).data])

    def validate(self) -> None:
        """Makes at once the checks that loading makes piece by piece, but for the tokenizer's."""
        self.verify_all()
        if "tokenizer.json" not in self.tokenizer_files():
            raise self.damaged("it has no tokenizer")
        self.outer()
        for layer in self.layers():
            for _ in layer.experts.each if layer.experts else ():
                pass

    def damaged(self, cause: str) -> ModelError:
        return _damaged(self.path, cause)

    def with_arrays(self, array: Callable[[str], np.ndarray]) -> "PackedFile":
        """The same model, whose tensors come by name from `array` and not from the mapping."""
        other = copy(self)
        other._array = array
        return other

    def with_ngrams_from(self, read: ngram_table.ReadRows) -> "PackedFile":
        """The same model, whose rows of n-grams come from `read` and not from the mapping."""
        other = copy(self)
        other._read_rows = read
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
        embedding = self._rows("embedding", config.vocab_size, config.width, _BY_ROW)
        learned, head = "positions" in self._row_formats, embedding
        if not config.tied_head:
            head = self._rows("head", config.vocab_size, config.width, _BY_ROW)
        return OuterWeights(
            embedding,
            self._norm("final_norm", config.width) if "final_norm" in self._names else None,
            head,
            self._rows("positions", config.context, config.width, _BY_ROW) if learned else None,
            self._directions() if "directions.logits" in self._row_formats else None,
        )

    def layers(self) -> Iterator[LayerWeights]:
        for index, spec in enumerate(self.config.layer_specs):
            yield self._layer(f"layers.{index}", spec)

    def _check_tensors(self) -> None:
        for name, kind in self.file.types.items():
            if len(name) > _LONGEST_NAME or kind not in _TYPES:
                raise self.damaged(f"it cannot have the {kind} tensor {name!r}")
            unaligned = name in (LAST, TABLE) or name.startswith("pad.")
            if not unaligned and self.file.span(name)[0] % LINE:
                raise self.damaged(f"{name!r} does not start on {LINE} bytes")

    def _layer(self, layer: str, spec: LayerSpec) -> LayerWeights:
        neurons = experts = counts = None
        if spec.neurons and f"{layer}.gate" in self._row_formats:
            if self.config.routed:  # whose profile and placement have no room for neurons
                raise self.damaged(f"{layer} is stored by neuron, in a mixture of experts")
            neurons = self._neurons(layer, spec.neurons)
        if spec.experts:
            experts = Experts(self._stored_experts(f"{layer}.experts", spec.experts))
        if f"{layer}.counts" in self._names:
            counts = self._vector(f"{layer}.counts", self.config.ffn_units)
            # They are only advice, and an imported model's may be anything.
            counted = spec.experts or not self.config.routed
            counts = counts if _within(counts, 0, 2.0**63 if counted else 0) else None
        sites = [site for site in spec.sites if not (neurons and site.name == "gate_up")]
        return LayerWeights(
            sites={s.name: self._site(f"{layer}.{s.name}", s.inputs, s.outputs) for s in sites},
            norms={n: self._norm(f"{layer}.{n}", size) for n, size in spec.norms.items()},
            vectors={n: self._vector(f"{layer}.{n}", *shape) for n, shape in spec.vectors.items()},
            matrices={
                n: self._rows(f"{layer}.{n}", *s, _SMALL if n in spec.byte_matrices else _EXACT)
                for n, s in spec.matrices.items()
            },
            tables={n: self._rows(f"{layer}.{n}", *s, _BY_ROW) for n, s in spec.tables.items()},
            ngrams=self._ngrams(f"{layer}.ngrams", spec.ngrams) if spec.ngrams else None,
            neurons=neurons,
            experts=experts,
            counts=counts,
        )

    def _stored_experts(self, name: str, spec: ExpertsSpec) -> StoredExperts:
        selectors = {s.name: self._selector(f"{name}.{s.name}") for s in spec.expert.sites}
        with _parsing(self.path):
            units, layout = self._array(name), self._expert_layouts[name]
            if len(units) != spec.routing.experts:
                raise ValueError(f"{name} does not have {spec.routing.experts} experts")
            if units.dtype != np.uint8 or units.shape[1] % PAGE or self.file.span(name)[0] % PAGE:
                raise ValueError(f"the units of {name} are not whole pages")
            each = StoredExperts(self.path, name, units, layout, selectors)
            first = read_unit(units[0], layout, selectors)  # views, none of which is read
            for site, wanted in zip(first, spec.expert.sites, strict=True):
                sizes = site.rows.count, len(site.order), len(site.centre), len(site.norms)
                lengths = site.rows.length, len(site.bias)
                if set(sizes) != {wanted.inputs} or set(lengths) != {wanted.outputs}:
                    raise ValueError(f"{name}.{wanted.name} has the wrong shape")
        return each

    def _ngrams(self, name: str, table: NGramTable) -> Rows:
        with _parsing(self.path):
            (kind, length), data = self._row_formats[name], self.file.array(name + BY_ROW)
            shape = table.count, ngram_table.row_bytes(kind, table.length)
            if (length, data.shape, data.dtype) != (table.length, shape, np.dtype(np.uint8)):
                raise ValueError(f"{name} does not have {table.count} rows of {table.length}")
        return ngram_table.StoredNGrams(
            length, data, format=kind, tensor=name + BY_ROW, path=self.path, read=self._read_rows
        )

    def _directions(self) -> Directions:
        with _parsing(self.path):
            rank, config = len(self._array("directions.logits.rows")), self.config
        lengths = zip(
            Directions._fields, (config.width, config.width, config.vocab_size), strict=True
        )
        return Directions(*(self._rows(f"directions.{n}", rank, s, _EXACT) for n, s in lengths))

    def _neurons(self, layer: str, spec: NeuronSpec) -> Neurons:
        count, width = spec.count, spec.width

        def projection(name: str) -> Projection:
            rows = self._rows(name, count, width, _BY_ROW)
            return Projection(rows, self._vector(f"{name}.bias", count))

        predictor = None
        if (name := f"{layer}.predictor") in self._predictors:
            with _parsing(self.path):
                _, hidden = self._row_formats[f"{name}.first"]
                if {type(flag) for flag in self._predictors[name].values()} != {bool}:
                    raise ValueError(f"{name} has a flag that is neither true nor false")
                predictor = Predictor(
                    self._site(f"{name}.first", width, hidden),
                    self._site(f"{name}.second", hidden, count),
                    thresholds=self._thresholds(name),
                    **self._predictors[name],
                )
        up = projection(f"{layer}.up") if spec.gated else None
        return Neurons(projection(f"{layer}.gate"), up, predictor, self._hot(f"{layer}.hot", spec))

    def _hot(self, name: str, spec: NeuronSpec) -> HotRows | None:
        if name not in self._names:
            return None
        neurons = self._vector(name, self._array(name).size, dtype=np.int32)
        if np.diff(neurons.astype(np.int64), prepend=-1, append=spec.count).min() < 1:
            raise self.damaged(f"{name} does not list neurons in rising order")
        shape = neurons.size, spec.width
        up = self._rows(f"{name}.up", *shape, _EXACT) if spec.gated else None
        gate, down = (self._rows(f"{name}.{part}", *shape, _EXACT) for part in ("gate", "down"))
        return HotRows(neurons, gate, up, down)

    def _norm(self, name: str, size: int) -> Norm:
        names = (name, f"{name}.bias") if f"{name}.bias" in self._names else (name,)
        return Norm(*(self._vector(part, size) for part in names))

    def _site(self, name: str, inputs: int, outputs: int) -> Site:
        site = Site(
            self._rows(name, inputs, outputs, _SUMMED),
            order=self._vector(f"{name}.order", inputs, dtype=np.int32),
            centre=self._vector(f"{name}.centre", inputs),
            norms=self._vector(f"{name}.norms", inputs),
            bias=self._vector(f"{name}.bias", outputs),
            **self._selector(name),
        )
        if not orders_own_inputs(site):
            raise self.damaged(f"{name}.order is out of range")
        return site

    def _selector(self, name: str) -> dict[str, Any]:
        """The fields of a `Site` that have a value for each setting."""
        fine = shares = None
        if f"{name}.fine" in self._names:
            fine = self._vector(f"{name}.fine", 2, len(SETTINGS))
            if not (_within(fine[0], 0, np.inf) and _within(fine[1], 0, 1)):
                raise self.damaged(f"{name}.fine is out of range")
        if f"{name}.shares" in self._names:
            shares = self._vector(f"{name}.shares", len(SETTINGS))
            if not _within(shares, 0, 1):
                raise self.damaged(f"{name}.shares is out of range")
        return {"thresholds": self._thresholds(name), "fine": fine, "shares": shares}

    def _thresholds(self, name: str) -> np.ndarray:
        thresholds = self._vector(f"{name}.thresholds", len(SETTINGS))
        if np.isnan(thresholds).any():
            raise self.damaged(f"{name}.thresholds holds NaN")
        return thresholds

    def _rows(self, name: str, count: int, length: int, formats: Container[str]) -> Rows:
        with _parsing(self.path):
            kind, stored_length = self._row_formats[name]
            if kind not in formats:
                raise ValueError(f"{name} cannot have rows of the format {kind!r}")
            parts = [part for part in TENSORS if f"{name}.{part}" in self._names]
            rows = load_rows(kind, stored_length, {p: self._array(f"{name}.{p}") for p in parts})
            if (rows.count, rows.length) != (count, length):
                raise ValueError(f"{name} does not have {count} rows of {length}")
        return rows

    def _vector(self, name: str, *shape: int, dtype: type = np.float32) -> np.ndarray:
        """It is stored flat, whatever its shape."""
        vector, size = self._array(name), math.prod(shape)
        if vector.shape != (size,) or vector.dtype != dtype:
            raise self.damaged(f"{name} does not have {size} values of {dtype.__name__}")
        return vector.reshape(shape)


def read_version(where: object, metadata: Mapping[str, str]) -> int:
    """From a header. `where` begins any message."""
    if metadata.get("format") != "hotcold":
        raise ModelError(f"{where} is not a packed model; for a checkpoint, give its folder")
    if (version := metadata.get("version")) not in _READABLE:
        shown = ascii(str(version)[:20]).strip("'")
        raise ModelError(
            f"{where} has format version {shown}; this hotcold reads up to {VERSION}: upgrade it"
        )
    return int(version)


def read_manifest(
    where: object, metadata: Mapping[str, str], tensors: Container[str], size: int
) -> Manifest:
    """From the header of a file of `size` bytes."""
    with _parsing(where):
        try:
            manifest = Manifest.from_json(metadata["manifest"], tensors)
        except ModelError as error:  # a later release may have what this one lacks
            raise ModelError(f"{where} cannot be used: {error!s:.{_LONGEST_CAUSE}}") from error
    # Budgets and plans take memory and time by the config's sizes, before they meet a tensor.
    if manifest.config.parameters > _MOST_WEIGHTS_A_BYTE * size:
        raise _damaged(where, "it is too small for the model that it describes")
    return manifest


@contextmanager
def _parsing(where: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise _damaged(where, str(error)) from error
    except (LookupError, TypeError, AttributeError) as error:  # whose words alone say little
        raise _damaged(where, repr(error)) from error


def _damaged(where: object, cause: str) -> ModelError:
    return ModelError(f"{where} is damaged: {printable(' '.join(cause[:_LONGEST_CAUSE].split()))}")


def _within(values: np.ndarray, least: float, most: float) -> bool:
    """False if any is NaN."""
    return bool(((values >= least) & (values <= most)).all())
