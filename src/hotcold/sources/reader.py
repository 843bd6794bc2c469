"""Reads a checkpoint a site at a time, under the same names for every family."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from hotcold.errors import InputError
from hotcold.formats.manifest import SamplingDefaults
from hotcold.parts.common import weights as new
from hotcold.parts.common.specs import ACTIVATIONS
from hotcold.parts.common.weights import SETTINGS, Norm, OuterWeights, Predictor, Site
from hotcold.rows.plain import Plain
from hotcold.sources import families, files, vocabulary
from hotcold.sources.deferred import deferred_sites
from hotcold.sources.experts import RoutedLayer
from hotcold.sources.flat import (
    DeltaSpec,
    ExpertsSpec,
    LayerWeights,
    ModelConfig,
    as_parts,
    config_of_parts,
)
from hotcold.sources.layer_inputs import FoldedTable, layer_input
from hotcold.sources.layout import Arrays, Parts
from hotcold.sources.recurrent import delta_weights
from hotcold.sources.sampling import read_sampling
from hotcold.sources.settings import Settings, read_bytes
from hotcold.sources.shards import FLOATS, Shards
from hotcold.sources.source import Source
from hotcold.text.settings import suppressing


class Checkpoint:
    """A source model. Opening checks every name, shape and type, so that work fails early."""

    def __init__(self, source: Source, activation: str | None = None) -> None:
        """`activation` replaces the config's, which some ReLU models leave as it was."""
        self.source = source
        folder, present = source.folder, files.list_folder(source.folder)
        files.require_config(source.name, present)
        self._layout = layout = families.describe(Settings.read(folder / files.CONFIG))
        config = layout.config if activation is None else _activated(layout.config, activation)
        names = files.weight_files(source.name, present, folder)
        self._shards = shards = Shards(source.name, folder, names, layout)
        self._present = present
        for name in vocabulary.needed(present):
            read_bytes(folder / name)  # so that one that cannot be read fails now

        probe = next(iter(self._unrouted(0)["qkv.weight"])).format(0)
        self._prefix = max(layout.prefixes, key=lambda prefix: prefix + probe in shards)
        # A tied matrix may be stored under either name, or under both.
        tables = [self._name(layout.embedding), max(layout.heads, key=shards.__contains__)]
        if config.tied_head:
            tables = [name for name in tables if name in shards] or tables
        masked = any(self._name(name) in shards for name in layout.predictor)
        self._routed = {
            index: (layout.routed or RoutedLayer)(
                shards, spec.ffn, layout.experts, partial(self._name, layer=index)
            )
            for index, spec in enumerate(config.layer_specs)
            if isinstance(spec.ffn, ExpertsSpec)
        }
        self._check(tables, masked)
        self._table_names = tables
        # Like transformers, believe two different matrices over a config that calls them one.
        tied = config.tied_head and (len(tables) == 1 or _same(self._tables[0], self._tables[1]))

        ends, self.sampling = set(config.end_tokens), SamplingDefaults()
        self._suppressed: list[int] = []
        if files.GENERATION_CONFIG in present:
            generation = Settings.read(folder / files.GENERATION_CONFIG)
            ends.update(generation.several("eos_token_id", int))
            self.sampling = read_sampling(generation.values)
            self._suppressed = generation.several("suppress_tokens", int)
        self._flat: ModelConfig = replace(
            config,
            tied_head=tied and not layout.projections,
            end_tokens=tuple(sorted(end for end in ends if 0 <= end < config.vocab_size)),
            masked=masked,
        )
        self.config = config_of_parts(self._flat, self.weights)

    @cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        """Made when first asked for, since converting a vocabulary takes seconds."""
        return vocabulary.read(self.source.folder, self._present) | suppressing(self._suppressed)

    @cached_property
    def _tables(self) -> list[np.ndarray]:
        """The embedding and the head."""
        found = [self._shards.table(name) for name in self._table_names]
        return [found[0], found[-1]]

    def outer(self) -> OuterWeights:
        """The tables are read-only views, unless they are in FP8 or projections fold into them."""
        layout, tables = self._layout, self._tables
        if layout.projections:
            inward, outward = (self._shards.stack(self._name(name)) for name in layout.projections)
            tables = [
                table.astype(np.float32) @ matrix
                for table, matrix in zip(tables, (inward.T, outward), strict=True)
            ]
        embedding, head = (Plain(table) for table in tables)
        positions = None
        if layout.positions:
            rows = self._shards.stack(self._name(layout.positions))[layout.position_offset :]
            positions = Plain(rows)
        final_norm = self._norms(self._read(layout.final_norm)).get("final_norm")
        if final_norm:
            final_norm.weight[:] *= layout.logit_scale
        head = embedding if self._flat.tied_head else head
        return OuterWeights(embedding, final_norm, head, positions)

    def weights(self, layer: int) -> new.LayerWeights:
        return as_parts(self._weights(layer))

    def _weights(self, layer: int) -> LayerWeights:
        if not 0 <= layer < self._flat.layers:
            raise IndexError(f"no layer {layer} in a model of {self._flat.layers}")
        spec = self._flat.layer(layer)
        matrices = {f"{site.name}.weight" for site in spec.sites}
        vectors = [name for name in self._modules(layer) if name not in matrices]
        of_norms = [name for name in vectors if name.endswith("_norm.weight")]

        def read(site: str) -> np.ndarray:
            # With the norms, since they decide where some folds apply.
            return self._folded([f"{site}.weight", *of_norms], layer)[f"{site}.weight"]

        arrays = self._folded(vectors, layer)
        biases = {site.name: arrays.get(f"{site.name}.bias") for site in spec.sites}
        sites, norms = deferred_sites(spec, read, biases), self._norms(arrays)
        first, second = norms.pop("attention_norm"), norms.pop("ffn_norm")
        routed = self._routed.get(layer)
        experts = routed.read(self._layout.folds, layer) if routed else None
        delta = delta_weights(arrays) if self._is_recurrent(layer) else None
        own = None
        if self._flat.layer_input_size:
            parts = arrays["input.gate"], arrays["input.projection"], norms.pop("input_norm")
            own = layer_input(self._folded_table(layer), *parts)
        return LayerWeights(
            first,
            second,
            sites,
            more_norms=norms,
            experts=experts,
            delta=delta,
            sinks=arrays.get("sinks"),
            layer_input=own,
            output_scale=arrays.get("output_scale"),
        )

    def _folded_table(self, layer: int) -> FoldedTable:
        table, projection, norm = map(self._name, self._layout.layer_inputs)
        weight = self._shards.stack(norm)
        part = slice(layer * len(weight), (layer + 1) * len(weight))
        own, matrix = self._shards.view(table)[:, part], self._shards.table(projection)[part]
        return FoldedTable(
            self._flat, own.__getitem__, self._tables[0], matrix.astype(np.float32), weight
        )

    def predictor(self, layer: int) -> Predictor | None:
        if not self._flat.masked:
            return None
        names = (self._name(name, layer) for name in self._layout.predictor)
        first, second = (Site.unquantized(self._shards.stack(name)) for name in names)
        thresholds = np.zeros(len(SETTINGS), np.float32)  # where the model's sigmoid passes 1/2
        return Predictor(first, second, relu=True, normed=False, thresholds=thresholds)

    def _name(self, name: str, layer: int = 0) -> str:
        return self._prefix + name.format(layer)

    def _is_recurrent(self, layer: int) -> bool:
        return isinstance(self._layout.config.layer(layer).mixer, DeltaSpec)

    def _unrouted(self, layer: int) -> dict[str, Parts]:
        """A layer's modules, if it had an ordinary FFN."""
        modules = self._layout.of_layer(layer) if self._layout.of_layer else self._layout.layer
        if not self._is_recurrent(layer):
            return modules
        of_attention = ("qkv.", "out.", "query_norm.", "key_norm.")
        kept = [name for name in modules if not name.startswith(of_attention)]
        return {name: modules[name] for name in kept} | self._layout.recurrent

    def _modules(self, layer: int) -> dict[str, Parts]:
        """All of a layer's but its router and routed experts."""
        modules = self._unrouted(layer)
        if layer not in self._routed:
            return modules
        kept = [name for name in modules if not name.startswith(("gate_up.", "down."))]
        return {name: modules[name] for name in kept} | self._routed[layer].names.shared

    def _folded(self, names: Sequence[str], layer: int) -> Arrays:
        modules = self._modules(layer)
        arrays = self._read({name: modules[name] for name in names}, layer)
        layout = self._layout
        for fold in layout.recurrent_folds if self._is_recurrent(layer) else layout.folds:
            fold(arrays, layer)
        return arrays

    def _read(self, modules: Mapping[str, Parts], layer: int = 0) -> Arrays:
        arrays = {
            ours: self._shards.stack(*(self._name(name, layer) for name in parts))
            for ours, parts in modules.items()
        }
        for name in arrays:
            if name.endswith("_norm.weight"):
                arrays[name] += self._layout.norm_offset
        return arrays

    @staticmethod
    def _norms(arrays: Arrays) -> dict[str, Norm]:
        names = [name.removesuffix(".weight") for name in arrays if name.endswith("_norm.weight")]
        return {name: Norm(arrays[f"{name}.weight"], arrays.get(f"{name}.bias")) for name in names}

    def _check(self, tables: list[str], masked: bool) -> None:
        layout, config, shards = self._layout, self._layout.config, self._shards
        width, narrow = config.width, layout.table_width or config.width

        def expect(parts: Parts, layer: int = 0) -> None:
            shards.expect({self._name(name, layer): shape for name, shape in parts.items()})

        shards.expect(dict.fromkeys(tables, (config.vocab_size, narrow)))
        expect(dict(zip(layout.projections, [(width, narrow), (narrow, width)], strict=False)))
        if layout.positions:
            expect({layout.positions: (layout.position_offset + config.context, width)})
        if size := config.layer_input_size:
            table, projection, norm = layout.layer_inputs
            # The table is read in place, a layer's columns at a time, so it cannot be in FP8.
            shards.expect({self._name(table): (config.vocab_size, config.layers * size)}, FLOATS)
            expect({projection: (config.layers * size, width), norm: (size,)})
        for parts in layout.final_norm.values():
            expect(parts)
        for layer in range(config.layers):
            for parts in self._modules(layer).values():
                expect(parts, layer)
            if layer in self._routed:
                self._routed[layer].check()
            if masked:  # the config does not give a predictor's width
                first, second = layout.predictor
                rank = max(1, shards.view(self._name(first, layer)).size // width)
                expect({first: (rank, width), second: (config.ffn_width, rank)}, layer)
        shards.expect_no_more()


def _activated(config: ModelConfig, activation: str) -> ModelConfig:
    known = [name for name in ACTIVATIONS if config.gated or name != "drelu"]
    if activation not in known:
        raise InputError(f"activation must be one of {', '.join(known)}, not {activation!r}")
    return replace(config, activation=activation, relu_threshold=0)


def _same(first: np.ndarray, second: np.ndarray, rows: int = 1024) -> bool:
    """Compared in blocks, to need little memory and to stop at the first difference."""
    blocks = (slice(start, start + rows) for start in range(0, len(first), rows))
    return all(np.array_equal(first[block], second[block]) for block in blocks)
