"""The table in which a step's kernels look up each token. The host fills it before each step."""

import numpy as np

COLUMNS = 9
SEQUENCE, POSITION, SLOT = range(3)  # the slot is that of the KV cache
WANTED = 3  # this column lists the tokens that need logits
FIRST, BEFORE, AFTER, KEPT = range(4, 8)  # of recurrent layers: see kernels/convolution.py
START = 8  # for an index: where the sequence's slots begin in their `order`


def blank(tokens: int) -> np.ndarray:
    """Rows that only pad a step: they see nothing, and leave nothing behind."""
    table = np.full((tokens, COLUMNS), -1, np.int32)
    table[:, SEQUENCE], table[:, POSITION], table[:, WANTED] = -2, 0, 0
    table[:, FIRST] = np.arange(tokens)
    return table
