"""How the CPU's integer kernels round what multiplies a row."""

from typing import NamedTuple

import numpy as np

from hotcold.rows.base import GROUP
from hotcold.rows.packing import pad


class Kind(NamedTuple):
    """What rounding must know of rows: one value for all, or one for each group."""

    reach: int | np.ndarray  # of the codes that one sum meets, from their middle
    weight: int | np.ndarray = 1  # of all of a row's sums together
    largest: int | np.ndarray = 1  # the most by which a sum is multiplied


SPAN = 4  # groups of trellis rows of one width that share a scale, from a multiple of as many on
NIBBLES = Kind(8)
# Of 8, 6, 5 and 4 bits. The first is summed as two rows of nibbles, of weight 16 and 1. Without
# their low bits, the next two are nibbles that take their place value as a weight.
EVEN_KINDS = Kind(8, 17, 17), Kind(32, 1, 4), Kind(16, 1, 2), NIBBLES


def round_multipliers(
    x: np.ndarray, kind: Kind = NIBBLES, spans: np.ndarray | None = None
) -> np.ndarray:
    """Each token's values as the integer kernels see them.

    A value is an int8 times its group's scale. Scales are whole numbers of one unit a token,
    which is as small as lets every scale fit an int16 and every sum an int32. A group's sum must
    fit an int16, so where codes reach beyond 8, the sizes of its values may add up to only so much.
    Neighbouring groups with the same number in `spans` share their scale.
    """
    sizes = np.abs(groups := pad(x, GROUP).reshape(len(x), -1, GROUP))
    reach, weights, largest = (np.broadcast_to(part, groups.shape[1])[:, None] for part in kind)
    peaks = sizes.max(axis=2, keepdims=True)
    while sizes.shape[2] > 1:  # the kernels' order of adding
        sizes = np.add(*np.split(sizes, 2, axis=2))
    most = 32512 // reach - 17  # rounding may add a half to each
    peaks = np.where(reach > 8, np.maximum(peaks, sizes * (127 / most).astype(np.float32)), peaks)
    if spans is not None:
        firsts = np.diff(spans, prepend=spans[0] - 1) != 0
        peaks = np.maximum.reduceat(peaks, np.flatnonzero(firsts), axis=1)[:, firsts.cumsum() - 1]
    by_sum = (peaks * weights.astype(float)).sum(axis=1, keepdims=True) / (65536 - weights.sum())
    by_peak = (peaks * largest.astype(float)).max(axis=1, keepdims=True)
    unit = (np.maximum(np.maximum(by_sum, by_peak / 32000), 1e-30) / 127).astype(np.float32)
    steps = unit * (np.floor(peaks * (1 / (127 * unit))) + 1)
    rounded: np.ndarray = np.rint(groups * (1 / steps)) * steps
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]
