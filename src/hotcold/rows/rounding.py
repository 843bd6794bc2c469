"""How the CPU's integer kernels round what multiplies a row."""

import numpy as np

from hotcold.rows.base import GROUP
from hotcold.rows.packing import pad

# By the rows' bits, what the sizes of a group's multipliers may add up to before they are rounded.
# The group's sum then fits an int16, as that of 4-bit rows does with any multipliers.
MOST_MULTIPLIERS = {5: 2015, 6: 999}


def round_multipliers(
    x: np.ndarray, bits: np.ndarray | None = None, most: int | None = None
) -> np.ndarray:
    """Each token's values as the integer kernels see them, meeting rows of `bits`, or of 4.

    A value is an int8 times its group's scale. Scales are whole numbers of one unit a token,
    which is as small as lets every scale fit an int16 and every sum an int32. `most` limits
    every group as MOST_MULTIPLIERS does.
    """
    sizes = np.abs(groups := pad(x, GROUP).reshape(len(x), -1, GROUP))
    bits = np.full((groups.shape[1], 1), 4) if bits is None else bits[::GROUP, None]
    peaks = sizes.max(axis=2, keepdims=True)
    while sizes.shape[2] > 1:  # the kernels' order of adding
        sizes = np.add(*np.split(sizes, 2, axis=2))
    for width, limit in MOST_MULTIPLIERS.items():
        peaks = np.where(bits == width, np.maximum(peaks, sizes * np.float32(127 / limit)), peaks)
    if most:
        peaks = np.maximum(peaks, sizes * np.float32(127 / most))
    weights = np.where(bits == 8, 17.0, 1.0)  # an 8-bit row is summed as two, of weight 16 and 1
    by_sum = (peaks * weights).sum(axis=1, keepdims=True) / (65536 - weights.sum())
    by_peak = (peaks * np.where(bits == 8, 17.0, 2.0 ** (bits - 4))).max(axis=1, keepdims=True)
    unit = (np.maximum(np.maximum(by_sum, by_peak / 32000), 1e-30) / 127).astype(np.float32)
    steps = unit * (np.floor(peaks * (1 / (127 * unit))) + 1)
    rounded: np.ndarray = np.rint(groups * (1 / steps)) * steps
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]
