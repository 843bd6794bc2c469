"""Blocks that a source has already quantized, as rows that keep their values exactly.

They have a row for each output. Values that are not finite raise a `ModelError`.
"""

import numpy as np

from hotcold.rows.base import GROUP, Rows
from hotcold.rows.mxfp4 import Mxfp4
from hotcold.rows.q4_0 import Q4_0

_GGUF_TYPES = {"Q4_0": Q4_0.from_gguf, "MXFP4": Mxfp4.from_gguf}


def from_gguf(kind: str, length: int, parts: list[tuple[str, np.ndarray]]) -> Rows:
    """Stacks tensors of one GGUF type. Each has its name in messages, and (rows, bytes) uint8."""
    return _GGUF_TYPES[kind](length, parts)


def from_safetensors(blocks: np.ndarray, scales: np.ndarray, where: str) -> Rows:
    """The `_blocks` and `_scales` of a checkpoint in MXFP4. Neighbours share a byte."""
    codes = np.stack([blocks & 15, blocks >> 4], axis=3).reshape(*scales.shape, GROUP)
    return Mxfp4.of(codes, scales, where)
