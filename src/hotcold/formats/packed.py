"""The packed file: the only contract between preparing a model and running it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hotcold.config import SITES, ModelConfig
from hotcold.errors import ModelError
from hotcold.formats.container import TensorWriter, verify
from hotcold.formats.rows import Rows
from hotcold.formats.tensorfile import TensorFile
from hotcold.formats.weights import SPARSITY_GRID, LayerWeights, OuterWeights, Site

VERSION = 1
SUFFIX = ".hotcold"
AUTO_KL = 0.04  # nats that "auto" may add to the dense packed model's KL

_SITE_VECTORS = ("order", "centre", "norms", "bias", "thresholds")
_NORMS = ("attention_norm", "ffn_norm")


@dataclass(frozen=True)
class Recipe:
    """The settings of `prepare` that change the file."""

    weights: str
    bits: float
    effort: str
    text: str | None  # a hash of the user's calibration text


@dataclass(frozen=True)
class Quality:
    """How one sparsity level compares with the source model."""

    sparsity: float
    skipped: float  # the share of block weights that it did skip
    kl: float  # nats
    top1: float  # the share of tokens with the same likeliest successor
    perplexity: float


@dataclass(frozen=True)
class Manifest:
    source: str  # a Hub id or a folder
    revision: str
    recipe: Recipe
    config: ModelConfig
    levels: tuple[Quality, ...]  # in rising order, from sparsity 0

    @property
    def auto_sparsity(self) -> float:
        limit = self.levels[0].kl + AUTO_KL
        return max(level.sparsity for level in self.levels if level.kl <= limit)


class PackedWriter:
    def __init__(self, file: BinaryIO, layers: int) -> None:
        self._tensors = TensorWriter(file, header_room=(1 << 16) + (1 << 13) * layers)
        self._row_formats: dict[str, tuple[str, int]] = {}

    def add_tokenizer(self, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            self._tensors.add(f"tokenizer/{name}", np.frombuffer(data, np.uint8))

    def add_outer(self, outer: OuterWeights) -> None:
        self._tensors.add("final_norm", outer.final_norm)
        self._add_rows("embedding", outer.embedding)
        if outer.head is not outer.embedding:
            self._add_rows("head", outer.head)

    def add_layer(self, index: int, layer: LayerWeights) -> None:
        for name in _NORMS:
            self._tensors.add(f"layers.{index}.{name}", getattr(layer, name))
        for name, site in layer.sites.items():
            for vector in _SITE_VECTORS:
                self._tensors.add(f"layers.{index}.{name}.{vector}", getattr(site, vector))
            self._add_rows(f"layers.{index}.{name}", site.rows)

    def finish(self, manifest: Manifest) -> None:
        self._tensors.finish(
            {
                "format": "hotcold",
                "version": str(VERSION),
                "manifest": json.dumps(asdict(manifest)),
                "rows": json.dumps(self._row_formats),
            }
        )

    def _add_rows(self, name: str, rows: Rows) -> None:
        self._row_formats[name] = (rows.format, rows.length)
        if rows.format == "rotated":
            self._tensors.add(f"{name}.scales", rows.scales)
            self._tensors.add(f"{name}.columns", rows.columns)
        self._tensors.add(f"{name}.rows", rows.data)


class PackedFile:
    """Weights are views of the mapped file. `check=False` skips the checksum, for listings."""

    def __init__(self, path: Path, check: bool = True) -> None:
        self.path = path
        self._file = file = TensorFile(path)
        if file.metadata.get("format") != "hotcold":
            raise ModelError(f"{path} is not a packed model; for a checkpoint, give its folder")
        if (version := file.metadata.get("version")) != str(VERSION):
            raise ModelError(
                f"{path} has format version {version}; this hotcold reads {VERSION}: upgrade it"
            )
        if check:
            verify(file)
        with self._parsing():
            self._row_formats = json.loads(file.metadata["rows"])
            fields = json.loads(file.metadata["manifest"])
            config = fields["config"]
            config |= {name: tuple(value) for name, value in config.items() if type(value) is list}
            self.manifest = Manifest(
                source=fields["source"],
                revision=fields["revision"],
                recipe=Recipe(**fields["recipe"]),
                config=ModelConfig(**config),
                levels=tuple(Quality(**level) for level in fields["levels"]),
            )
            self.auto_sparsity = self.manifest.auto_sparsity
        self.config = self.manifest.config
        self.size = len(file.mapping)

    def tokenizer_files(self) -> dict[str, bytes]:
        names = [name for name in self._file.names if name.startswith("tokenizer/")]
        return {name.removeprefix("tokenizer/"): self._file.array(name).tobytes() for name in names}

    def outer(self) -> OuterWeights:
        shape = (self.config.vocab_size, self.config.width)
        embedding = self._rows("embedding", *shape)
        head = embedding if self.config.tied_head else self._rows("head", *shape)
        return OuterWeights(embedding, self._vector("final_norm", self.config.width), head)

    def layers(self) -> Iterator[LayerWeights]:
        for index in range(self.config.layers):
            norms = [self._vector(f"layers.{index}.{name}", self.config.width) for name in _NORMS]
            sites = {name: self._site(index, name) for name in SITES}
            yield LayerWeights(norms[0], norms[1], sites)

    def _site(self, layer: int, site: str) -> Site:
        name = f"layers.{layer}.{site}"
        inputs, outputs = self.config.site_shape(site)
        sizes = (inputs, inputs, inputs, outputs, len(SPARSITY_GRID))
        parts = zip(_SITE_VECTORS, sizes, strict=True)
        vectors = [self._vector(f"{name}.{vector}", size) for vector, size in parts]
        return Site(self._rows(name, inputs, outputs), *vectors)

    def _rows(self, name: str, count: int, length: int) -> Rows:
        with self._parsing():
            kind, stored_length = self._row_formats[name]
            parts = ("rows", "scales", "columns") if kind == "rotated" else ("rows",)
            rows = Rows(kind, stored_length, *(self._file.array(f"{name}.{p}") for p in parts))
            if (rows.count, rows.length) != (count, length):
                raise ValueError(f"{name} does not have {count} rows of {length}")
        return rows

    def _vector(self, name: str, size: int) -> np.ndarray:
        vector = self._file.array(name)
        if vector.shape != (size,):
            raise ModelError(f"{self.path} is damaged: {name} does not have {size} values")
        return vector

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ModelError(f"{self.path} is damaged: {error!r}") from error
