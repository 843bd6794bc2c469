"""A checkpoint of transformers as a source model."""

from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.formats.manifest import SamplingDefaults
from hotcold.parts.common.weights import LayerWeights, OuterWeights, Predictor, Site
from hotcold.rows.plain import Plain
from hotcold.sources import families, files, vocabulary
from hotcold.sources.inventory import Inventory
from hotcold.sources.predictors import upstream_predictor
from hotcold.sources.ranges import Index, Sliced, slices
from hotcold.sources.sampling import read_sampling
from hotcold.sources.settings import Settings, read_bytes
from hotcold.sources.shards import Shards
from hotcold.sources.source import Source
from hotcold.text.settings import suppressing

_COMPARED_ROWS = 8  # of two tables on the Hub, to see whether they look like one


class TablesDiffer(ModelError):
    """A config ties the head to the embedding, and both are stored, but a later row differs."""


class Checkpoint:
    """Opening checks every name, shape and type, so that work fails early."""

    def __init__(self, source: Source, activation: str | None = None, untied: bool = False) -> None:
        """`untied` says that reading the tables has raised `TablesDiffer`."""
        self.source, folder = source, source.folder
        self._present = present = files.list_folder(folder)
        files.require_config(source.name, present)
        settings = Settings.read(folder / files.CONFIG)
        self._layout = layout = families.describe(settings).activated(activation)
        names = files.weight_files(source.name, present, folder)
        self._shards = shards = Shards(source.name, folder, names, layout)

        config, first = layout.config, layout.layer.format(0)
        self._prefix = max(layout.prefixes, key=lambda prefix: shards.has_prefix(prefix + first))
        # A tied matrix may be stored under either name, or under both.
        tables = [self._prefix + layout.embedding, max(layout.heads, key=shards.__contains__)]
        if config.tied_head:
            tables = [name for name in tables if name in shards] or tables
        self._table_names = tables
        self._check_tables()
        self._final_norm = layout.read_final_norm(shards, self._prefix)
        self._layers = layout.find_layers(shards, self._prefix, embedding=lambda: self._tables[0])
        self.has_published_experts = any(layer.keeps_experts for layer in self._layers)
        masked = any(name in self._layers[0] for name in layout.predictor)
        if masked:
            self._check_predictors()
        shards.expect_no_more()
        self._is_remote = bool(source.remote_weights)
        if not self._is_remote:  # there each would cost a request
            for name in files.tokenizer_files(present):
                read_bytes(folder / name)
            for layer in self._layers:
                layer.check_small_tensors()
        # Like transformers, believe two different matrices over a config that calls them one.
        self._tied = tied = config.tied_head and (
            len(tables) == 1 or (not untied and self._tables_look_alike())
        )

        ends, self.sampling = set(config.end_tokens), SamplingDefaults()
        self._suppressed: list[int] = []
        if files.GENERATION_CONFIG in present:
            generation = Settings.read(folder / files.GENERATION_CONFIG)
            ends.update(generation.several("eos_token_id", int))
            self.sampling = read_sampling(generation.values)
            self._suppressed = generation.several("suppress_tokens", int)
        self.config: ModelConfig = replace(
            config,
            tied_head=tied and not layout.projections,
            end_tokens=tuple(sorted(end for end in ends if 0 <= end < config.vocab_size)),
            masked=masked,
        )

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        """Made when first asked for, since converting a vocabulary takes seconds."""
        return vocabulary.read(self.source.folder, self._present) | suppressing(self._suppressed)

    @cached_property
    def inventory(self) -> Inventory:
        names = self._table_names
        embedding, head = (names, []) if self._tied else (names[:1], names[1:])
        if self._layout.projections or any(spec.tables for spec in self.config.layer_specs):
            embedding = []  # other tables are made from it, so it is needed throughout
        return Inventory.of(self._shards.views(), self._layers, embedding, head)

    @cached_property
    def _tables(self) -> list[Sliced]:
        """The embedding and the head."""
        found = [self._shards.table(name) for name in self._table_names]
        if self._tied and self._is_remote and len(found) == 2:
            found = [Sliced(found[0].shape, partial(self._rows_of_both, found[0], found[1]))]
        return [found[0], found[-1]]

    def outer(self) -> OuterWeights:
        layout, tables = self._layout, self._tables
        if layout.projections:
            inward, outward = (self._shards.stack(self._prefix + n) for n in layout.projections)
            tables = [_projected(tables[0], inward.T), _projected(tables[1], outward)]
        embedding, head = (Plain(cast(np.ndarray, table)) for table in tables)
        positions = None
        if layout.positions:
            rows = self._shards.stack(self._prefix + layout.positions)[layout.position_offset :]
            positions = Plain(rows)
        head = embedding if self.config.tied_head else head
        return OuterWeights(embedding, self._final_norm, head, positions)

    def weights(self, layer: int) -> LayerWeights:
        return self._layers[layer].weights()

    def predictor(self, layer: int) -> Predictor | None:
        if not self.config.masked:
            return None
        names = (self._layers[layer].prefix + name for name in self._layout.predictor)
        first, second = (Site.unquantized(self._shards.stack(name)) for name in names)
        return upstream_predictor(first, second, threshold=0)  # where its sigmoid passes 1/2

    def _tables_look_alike(self) -> bool:
        """On the Hub only the first rows are compared now, and the others when they are read."""
        first, second = map(self._shards.table, self._table_names)
        parts = [slice(_COMPARED_ROWS)] if self._is_remote else slices(first.shape)
        return all(np.array_equal(first[rows], second[rows]) for rows in parts)

    def _rows_of_both(self, embedding: Sliced, head: Sliced, rows: Index) -> np.ndarray:
        if not np.array_equal(values := embedding[rows], head[rows]):
            raise TablesDiffer(
                f"{self.source.name} ties its head to its embedding, but they differ"
            )
        return values

    def _check_tables(self) -> None:
        layout, config, expect = self._layout, self._layout.config, self._shards.expect
        width, narrow = config.width, layout.table_width or config.width
        for name in self._table_names:
            expect(name, (config.vocab_size, narrow))
        if layout.projections:
            inward, outward = layout.projections
            expect(self._prefix + inward, (width, narrow))
            expect(self._prefix + outward, (narrow, width))
        if layout.positions:
            rows = layout.position_offset + config.context
            expect(self._prefix + layout.positions, (rows, width))

    def _check_predictors(self) -> None:
        shards, width = self._shards, self._layout.config.width
        for layer in self._layers:
            first, second = (layer.prefix + name for name in self._layout.predictor)
            rank = max(1, shards.view(first).size // width)  # the config does not give it
            shards.expect(first, (rank, width))
            shards.expect(second, (layer.spec.units, rank))


def _projected(table: Sliced, matrix: np.ndarray) -> Sliced:
    return Sliced((len(table), matrix.shape[1]), lambda rows: table[rows] @ matrix)
