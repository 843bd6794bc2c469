"""Matrices with the sizes of real ones and no memory behind them."""

from dataclasses import replace

import numpy as np

from hotcold.config import ModelConfig
from hotcold.formats.rows import GROUP, Rows, plane_bytes
from hotcold.formats.weights import SETTINGS, Neurons, Predictor, Projection, Site

MIXED_BITS = 5.6


def blank_rows(layout: str, count: int, length: int, wide: int = 0) -> Rows:
    """`wide` rotated rows have 8 bits."""
    runs = -(-length // 64)
    shape = {
        "rotated": (count + wide, 32 * runs),
        "q4_0_t": (count // GROUP * (GROUP + 4), 32 * runs),
        "mxfp4_t": (count // GROUP * (GROUP + 2), 32 * runs),
        "q4_0": (count, 18 * -(-length // 32)),
        "f16": (count, 64 * -(-length // 32)),
    }[layout]
    data = np.broadcast_to(np.uint8(0), shape)
    columns = np.ones(64 * runs, np.float32)
    if layout == "rotated":
        return Rows(layout, length, data, np.ones(count, np.float32), columns)
    if layout == "mxfp4_t":
        return Rows(layout, length, data, columns=columns)
    return Rows(layout, length, data)


def blank_matrix(count: int, length: int, bits: float) -> Rows:
    """In the format that `prepare` gives to this many bits a weight."""
    if bits == 16:
        return blank_rows("f16", count, length)
    wide = count if bits == 8 else GROUP * round(count * (bits - 4) / 4 / GROUP)
    return blank_rows("rotated", count, length, wide)


def blank_mixed(count: int, length: int) -> Rows:
    """As `prepare`'s default: 1/32 of the rows have 8 bits, half have 6, and the others 5."""
    wide, six = (GROUP * round(count * share / GROUP) for share in (1 / 32, 1 / 2))
    thin6, thin5 = (
        np.broadcast_to(np.uint8(0), (rows, plane_bytes(length, bits)))
        for rows, bits in ((six, 2), (count - wide - six, 1))
    )
    return replace(blank_rows("rotated", count, length, wide), thin6=thin6, thin5=thin5)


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
