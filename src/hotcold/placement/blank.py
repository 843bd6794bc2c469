"""Matrices with the sizes of real ones and no memory behind them."""

from dataclasses import replace

import numpy as np

from hotcold.config import ModelConfig
from hotcold.parts.common.weights import SETTINGS, Neurons, Predictor, Projection, Site
from hotcold.rows.base import GROUP, Rows
from hotcold.rows.encode import Widths, blank_exact, blank_quantized

MIXED_BITS = 5.6


def blank_matrix(count: int, length: int, bits: float) -> Rows:
    """In the format that `prepare` gives to this many bits a weight."""
    if bits == 16:
        return blank_exact(count, length)
    eight = count if bits == 8 else GROUP * round(count * (bits - 4) / 4 / GROUP)
    return blank_quantized(count, length, Widths(eight))


def blank_mixed(count: int, length: int) -> Rows:
    """As `prepare`'s default: 1/32 of the rows have 8 bits, half have 6, and the others 5."""
    eight, six = (GROUP * round(count * share / GROUP) for share in (1 / 32, 1 / 2))
    return blank_quantized(count, length, Widths(eight, six, count - eight - six))


def blank_site(inputs: int, outputs: int, bits: float) -> Site:
    mixed = bits == MIXED_BITS
    rows = blank_mixed(inputs, outputs) if mixed else blank_matrix(inputs, outputs, bits)
    return replace(Site.of(rows), thresholds=SETTINGS)


def blank_neurons(config: ModelConfig, predictor_width: int, bits: float) -> Neurons:
    rows = blank_matrix(config.ffn_width, config.width, bits)
    gate = Projection(rows, np.zeros(config.ffn_width, np.float32))
    first = blank_site(config.width, predictor_width, bits)
    second = blank_site(predictor_width, config.ffn_width, bits)
    predictor = Predictor(first, second, relu=True, normed=True, thresholds=SETTINGS)
    return Neurons(gate, gate if config.gated else None, predictor)
