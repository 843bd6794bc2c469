"""Some of a matrix's rows, as a matrix of their own."""

from dataclasses import replace

import numpy as np

from hotcold.formats.rows import GROUP, Rows, encode_f16


def take(rows: Rows, which: np.ndarray) -> Rows:
    """The rows numbered in `which`, which rises."""
    if rows.format == "q4_0_t":  # a group's rows share their scales
        return encode_f16(rows.decode(which))
    if rows.format != "rotated":
        return replace(rows, data=rows.data[which])
    return rows.take(which)


def slab(rows: Rows, span: slice) -> Rows:
    """Whole groups of neighbouring rows, in the same format."""
    if rows.format != "q4_0_t" and not rows.refined:  # needs no copy
        return replace(rows, data=rows.data[span], scales=rows.scales[span])
    which = np.arange(span.start, span.stop)
    if rows.format != "q4_0_t":
        return take(rows, which)
    scales = rows.count + np.arange(span.start // GROUP * 4, span.stop // GROUP * 4)
    return replace(rows, data=rows.data[np.concatenate([which, scales])])
