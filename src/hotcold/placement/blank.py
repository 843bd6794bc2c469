"""Models that are not prepared: their matrices have real sizes, and no memory behind them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.parts.common import weights as stored
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import SETTINGS, LayerWeights, Norm, Site
from hotcold.placement.demand import Demand, demand_of, with_mean
from hotcold.rows.base import Rows
from hotcold.rows.encode import blank_bytes, blank_exact, blank_quantized
from hotcold.rows.stored import FORMATS
from hotcold.rows.widths import NAMED_BITS, Widths, keeps_published, table_bits
from hotcold.sources.shapes import HOT_FIRINGS, Shape

_TOKENS = 10**9  # that the made-up counts stand for
_MOST_POSITIONS = 1 << 24  # a config may name a context that no array could have
_KEPT_EXPERTS = "mxfp4_t"  # the one format in which published experts stay


class Blank(NamedTuple):
    manifest: Manifest
    outer: stored.OuterWeights
    layers: Sequence[LayerWeights]  # alike layers are one object

    def demand(self, sparsity: float | str) -> Demand:
        return demand_of(self.manifest, self.outer, self.layers, sparsity)


def shape_demand(
    shape: Shape, weights: str = "auto", sparsity: float | str = "auto", bits: float | None = None
) -> Demand:
    return blank_shape(shape, weights, bits).demand(sparsity)


def blank_shape(shape: Shape, weights: str = "auto", bits: float | None = None) -> Blank:
    """As if packed by `prepare`. Its sparsity "auto" is the paper's way: predictors alone."""
    if weights not in NAMED_BITS:
        raise InputError(f"weights must be auto, q4, q8 or f16, not {weights!r}")
    config = shape.config
    bits = bits or NAMED_BITS[weights]
    spec = config.layer_specs[0]
    layer = blank_layer(spec, *config.split_bits(bits, shape.four_bit_experts))
    layer = replace(layer, counts=(firing_rates(shape) * _TOKENS).astype(np.float32))
    if config.rectified and spec.neurons:
        units = shape.predictors * config.parameters / (shape.width + shape.ffn_width)
        layer = by_neuron(layer, spec.neurons, bits, max(1, round(units / shape.layers)))
    recipe = Recipe(weights, bits, effort="", text=None)
    manifest = Manifest("", "", recipe, config, shares=tuple(SETTINGS), profiled_tokens=_TOKENS)
    return Blank(manifest, blank_outer(config, bits), [layer] * shape.layers)


def firing_rates(shape: Shape) -> np.ndarray:
    """(units,): a power law of the rank, capped at 1, with the shape's mean and skew."""
    ranks = np.arange(shape.experts or shape.ffn_width) + 0.5
    low, high = 0.0, 20.0
    for _ in range(30):
        exponent = (low + high) / 2
        rates = with_mean(ranks**-exponent, shape.active)
        steep = rates[ranks < shape.skew * len(ranks)].sum() > HOT_FIRINGS * rates.sum()
        low, high = (low, exponent) if steep else (exponent, high)
    return rates


def blank_outer(config: ModelConfig, bits: float, directions: int = 0) -> stored.OuterWeights:
    vocabulary, width = config.vocab_size, config.width
    embedding = _table(vocabulary, width, bits)
    # A config does not say that positions are learned, but nothing else could then tell them.
    learned = all(spec.kv and not any(spec.kv.rope.frequencies) for spec in config.layer_specs)
    exact = (blank_exact(directions, length) for length in (width, width, vocabulary))
    return stored.OuterWeights(
        embedding,
        Norm(np.zeros(width, np.float32)),
        head=embedding if config.tied_head else _table(vocabulary, width, bits),
        positions=blank_exact(min(config.context, _MOST_POSITIONS), width) if learned else None,
        directions=stored.Directions(*exact) if directions else None,
    )


def blank_layers(
    config: ModelConfig, bits: float, kept_experts: bool = False
) -> dict[LayerSpec, LayerWeights]:
    """One of each kind, stored by input and without firing counts."""
    layers = {}
    for spec in set(config.layer_specs):
        layer = blank_layer(spec, *config.split_bits(bits, kept_experts))
        if spec.experts and kept_experts and keeps_published(bits):
            blank, sites = FORMATS[_KEPT_EXPERTS].blank, spec.experts.expert.sites
            layer = replace(layer, experts=_experts(spec, [blank(*site[1:3]) for site in sites]))
        layers[spec] = replace(
            layer,
            vectors={name: np.zeros(shape, np.float32) for name, shape in spec.vectors.items()},
            tables={name: _table(*shape, bits) for name, shape in spec.tables.items()},
            counts=np.zeros(config.ffn_units, np.float32),
        )
    return layers


def blank_layer(spec: LayerSpec, bits: float, expert_bits: float | None = None) -> LayerWeights:
    experts = None
    if spec.experts:
        sites = spec.experts.expert.sites
        experts = _experts(spec, [_matrix(s.inputs, s.outputs, expert_bits or bits) for s in sites])
    in_bytes = spec.byte_matrices if bits < 16 else ()
    return LayerWeights(
        sites={s.name: _site(_matrix(s.inputs, s.outputs, bits)) for s in spec.sites},
        norms={name: Norm(np.zeros(size, np.float32)) for name, size in spec.norms.items()},
        matrices={
            name: (blank_bytes if name in in_bytes else blank_exact)(*shape)
            for name, shape in spec.matrices.items()
        },
        experts=experts,
    )


def by_neuron(
    layer: LayerWeights, spec: NeuronSpec, bits: float, predictor_width: int, hot: int = 0
) -> LayerWeights:
    """With a predictor unless its width is 0, and with 16-bit copies of `hot` neurons."""
    count, width = spec.count, spec.width
    gate = stored.Projection(_matrix(count, width, bits), np.zeros(count, np.float32))
    neurons = stored.Neurons(gate, gate if spec.gated else None, predictor=None)
    if predictor_width:
        shapes = (width, predictor_width), (predictor_width, count)
        first, second = (_site(_matrix(*shape, bits)) for shape in shapes)
        predictor = stored.Predictor(first, second, relu=True, normed=True, thresholds=SETTINGS)
        neurons = replace(neurons, predictor=predictor)
    if hot:
        numbers, rows = np.arange(hot, dtype=np.int32), blank_exact(hot, width)
        copies = stored.HotRows(numbers, rows, rows if spec.gated else None, rows)
        neurons = replace(neurons, hot=copies)
    sites = {name: site for name, site in layer.sites.items() if name != "gate_up"}
    return replace(layer, sites=sites, neurons=neurons)


def _experts(spec: LayerSpec, matrices: Sequence[Rows]) -> stored.Experts:
    return stored.Experts([stored.Expert(*map(_site, matrices))] * spec.units)


def _site(rows: Rows) -> Site:
    return replace(Site.of(rows), thresholds=SETTINGS)


def _table(count: int, length: int, bits: float) -> Rows:
    if bits == 16:
        return blank_exact(count, length)
    return blank_quantized(length, Widths.alike(count, table_bits(bits)))


def _matrix(count: int, length: int, bits: float) -> Rows:
    """In the format that `prepare` gives to this many bits a weight."""
    if bits == 16:
        return blank_exact(count, length)
    # A whole number would give all rows that width, but calibration mixes them at any mean.
    return blank_quantized(length, Widths.typical(count, math.nextafter(bits, math.inf)))
