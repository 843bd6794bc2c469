"""What a token would read of a shape: its matrices have real sizes, and no memory behind them."""

from dataclasses import replace

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.parts.common import weights as stored
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.weights import SETTINGS, LayerWeights, Norm, Site
from hotcold.placement.demand import Demand, demand_of, with_mean
from hotcold.rows.base import Rows
from hotcold.rows.encode import blank_exact, blank_quantized
from hotcold.rows.widths import NAMED_BITS, Widths, table_bits
from hotcold.sources.shapes import HOT_FIRINGS, Shape

_TOKENS = 10**9  # that the made-up counts stand for


def shape_demand(
    shape: Shape, weights: str = "auto", sparsity: float | str = "auto", bits: float | None = None
) -> Demand:
    """As if packed by `prepare`. The sparsity "auto" is the paper's way: predictors alone."""
    if weights not in NAMED_BITS:
        raise InputError(f"weights must be auto, q4, q8 or f16, not {weights!r}")
    config = shape.config
    bits = bits or NAMED_BITS[weights]
    layer = blank_layer(config.layer_specs[0], *config.split_bits(bits, shape.four_bit_experts))
    layer = replace(layer, counts=firing_rates(shape) * _TOKENS)
    if config.rectified and not config.routed:
        units = shape.predictors * config.parameters / (shape.width + shape.ffn_width)
        sites = {name: site for name, site in layer.sites.items() if name != "gate_up"}
        neurons = _neurons(shape, max(1, round(units / shape.layers)), bits)
        layer = replace(layer, sites=sites, neurons=neurons)
    table = _table(shape.vocab_size, shape.width, bits)
    outer = stored.OuterWeights(table, Norm(np.zeros(shape.width, np.float32)), table)
    recipe = Recipe(weights, bits, effort="", text=None)
    manifest = Manifest("", "", recipe, config, shares=tuple(SETTINGS), profiled_tokens=_TOKENS)
    return demand_of(manifest, outer, [layer] * shape.layers, sparsity)


def config_demand(
    config: ModelConfig, bits: float, sparsity: float | str = "auto", kept_experts: bool = False
) -> Demand:
    """Of a model that is not prepared, and so has no predictors, counts or level for "auto"."""
    layers = {}
    for spec in set(config.layer_specs):
        layer = blank_layer(spec, *config.split_bits(bits, kept_experts))
        layers[spec] = replace(
            layer,
            vectors={name: np.zeros(shape, np.float32) for name, shape in spec.vectors.items()},
            tables={name: _table(*shape, bits) for name, shape in spec.tables.items()},
        )
    embedding = _table(config.vocab_size, config.width, bits)
    outer = stored.OuterWeights(embedding, Norm(np.zeros(config.width, np.float32)), embedding)
    manifest = Manifest("", "", Recipe("trellis", bits, "", None), config, shares=tuple(SETTINGS))
    return demand_of(manifest, outer, [layers[spec] for spec in config.layer_specs], sparsity)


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


def blank_layer(spec: LayerSpec, bits: float, expert_bits: float | None = None) -> LayerWeights:
    experts = None
    if spec.experts:
        sites = (
            _site(site.inputs, site.outputs, expert_bits or bits)
            for site in spec.experts.expert.sites
        )
        experts = stored.Experts([stored.Expert(*sites)] * spec.units)
    return LayerWeights(
        sites={site.name: _site(site.inputs, site.outputs, bits) for site in spec.sites},
        norms={name: Norm(np.zeros(size, np.float32)) for name, size in spec.norms.items()},
        matrices={name: blank_exact(*shape) for name, shape in spec.matrices.items()},
        experts=experts,
    )


def _neurons(shape: Shape, hidden: int, bits: float) -> stored.Neurons:
    rows = _matrix(shape.ffn_width, shape.width, bits)
    gate = stored.Projection(rows, np.zeros(shape.ffn_width, np.float32))
    first, second = _site(shape.width, hidden, bits), _site(hidden, shape.ffn_width, bits)
    predictor = stored.Predictor(first, second, relu=True, normed=True, thresholds=SETTINGS)
    return stored.Neurons(gate, gate if shape.gated else None, predictor)


def _site(inputs: int, outputs: int, bits: float) -> Site:
    return replace(Site.of(_matrix(inputs, outputs, bits)), thresholds=SETTINGS)


def _table(count: int, length: int, bits: float) -> Rows:
    return _matrix(count, length, bits if bits == 16 else table_bits(bits))


def _matrix(count: int, length: int, bits: float) -> Rows:
    """In the format that `prepare` gives to this many bits a weight."""
    if bits == 16:
        return blank_exact(count, length)
    return blank_quantized(length, Widths.typical(count, bits))
