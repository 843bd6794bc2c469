"""Rotated rows as released files have them, so that their kernels stay tested."""

import numpy as np

from hotcold.rows.hadamard import hadamard
from hotcold.rows.packing import pack, pad
from hotcold.rows.rotated import Rotated

STEPS = {4: 0.335, 5: 0.188, 6: 0.104}  # in units of a row's RMS


def even_rows(matrix: np.ndarray, wide: int = 0, six: int = 0, five: int = 0) -> Rotated:
    """`wide` rows of 8 bits, `six` of 6, `five` of 5 and the others of 4, all with even levels."""
    count, length = matrix.shape
    padded = pad(matrix, 64)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), padded.shape[1])
    columns = signs * np.sqrt(np.einsum("rc,rc->c", padded, padded) / count)
    values = hadamard(padded * np.divide(1, columns, out=0 * columns, where=columns != 0))

    high, low, scales = [], {}, []
    parts = np.split(values, np.cumsum([wide, six, five]))
    for bits, part in zip((8, 6, 5, 4), parts, strict=True):
        if not len(part):
            continue
        rms = np.sqrt(np.mean(part**2, axis=1))
        steps = np.abs(part).max(axis=1) / 128 if bits == 8 else STEPS[bits] * rms
        codes = part / np.where(steps > 0, steps, 1)[:, None] + 2 ** (bits - 1)
        codes = np.clip(codes, 0, 2**bits - 1).astype(np.uint8)
        scales.append(steps)
        high.append(pack(codes >> bits - 4, 4))
        if bits > 4:
            low[bits] = pack(codes & (2 ** (bits - 4) - 1), bits - 4)

    data = np.concatenate([*high, low.pop(8)] if wide else high)
    thin = {f"thin{bits}": plane for bits, plane in low.items()}
    rows = Rotated(length, data, np.concatenate(scales), columns, **thin)
    assert rows.well_formed(), "each width ends with a whole group, or with the matrix"
    return rows
