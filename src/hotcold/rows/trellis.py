"""The trellis code of rotated rows of 2 to 5 bits. docs/format.md describes its layout.

A row is runs of 32 bytes. Byte j of every run belongs to stream j, which holds columns j, j + 32
and so on. A column's code is the sum of two table entries, each chosen by 4 bits of its stream.
"""

from functools import cache

import numpy as np

from hotcold.backends import _native

BITS = 5, 4, 3, 2  # in the order of the rows
STREAMS = 32
_STEPS = 8  # codes that a block of 256 columns takes from each stream

# By bits. A code stands for the level `code - centre + 0.5`.
CENTRES = {2: 32, 3: 32, 4: 32, 5: 64}
# By bits: for the first window and the second. At 2 bits, odd steps have a pair of their own.
# These are constants of the format, and csrc/trellis_code.h has the same.
TABLES = {
    2: (
        (8, 16, 18, 0, 16, 10, 24, 12, 1, 20, 10, 26, 17, 5, 14, 8),
        (21, 33, 11, 15, 15, 24, 20, 7, 18, 13, 5, 22, 16, 24, 30, 26),
        (17, 18, 15, 10, 0, 27, 6, 20, 21, 25, 9, 17, 11, 2, 8, 13),
        (31, 15, 29, 22, 14, 21, 23, 11, 12, 19, 20, 14, 4, 17, 26, 6),
    ),
    3: (
        (15, 18, 20, 24, 0, 30, 11, 6, 6, 12, 22, 17, 26, 15, 31, 21),
        (9, 24, 3, 11, 18, 16, 23, 10, 13, 14, 29, 19, 19, 1, 14, 6),
    ),
    4: (
        (12, 24, 18, 20, 0, 29, 22, 4, 9, 11, 18, 16, 26, 7, 33, 14),
        (5, 23, 1, 10, 14, 19, 15, 19, 12, 25, 29, 21, 13, 8, 8, 17),
    ),
    5: (
        (20, 42, 21, 23, 25, 19, 12, 34, 14, 24, 31, 17, 27, 37, 6, 0),
        (3, 15, 19, 23, 27, 31, 35, 39, 43, 47, 51, 55, 59, 63, 67, 83),
    ),
}


def plane_bytes(length: int, bits: int) -> int:
    """Of a row with so many bits for each column, which are padded to 64: whole runs."""
    return STREAMS * -(-(length + -length % 64) * bits // 256)


def levels(data: np.ndarray, bits: int, columns: int) -> np.ndarray:
    """(rows, columns) float32, from (rows, bytes). `columns` is the padded length."""
    runs = data.reshape(len(data), data.shape[1] // STREAMS, STREAMS)
    here, after, shifts, tables = _windows(bits, columns // STREAMS)
    pairs = runs[:, here] | runs[:, after].astype(np.uint16) << 8  # (rows, 2, steps, streams)
    entries = _entries(bits).take((pairs >> shifts & 15) + tables)
    codes = (entries[:, 0] + entries[:, 1]).reshape(len(data), columns)
    return np.asarray(codes - np.float32(CENTRES[bits] - 0.5))


@cache
def _entries(bits: int) -> np.ndarray:
    return np.array(TABLES[bits], np.uint8).ravel()


@cache
def _windows(bits: int, steps: int) -> tuple[np.ndarray, ...]:
    """For both windows of every step: the run in which it starts, the run in which it goes on, its
    shift, and where its table starts."""
    block, step = np.divmod(np.arange(steps), _STEPS)
    if bits == 5:  # the blocks' first runs form a stream of their own
        starts, onward = np.stack([step, 8 + 4 * step]), 5
    else:
        first = step // 2 * 4 if bits == 2 else bits * step
        starts, onward = np.stack([first, first + (3 if bits == 3 else 4)]), 1
    tables = np.arange(2)[:, None] + (step % 2 * 2 if bits == 2 else 0 * step)
    here, count = bits * block + starts // 8, plane_bytes(steps * STREAMS, bits) // STREAMS
    # After its last run, a row starts again.
    here, after = (np.where(run < count, run, 0) for run in (here, here + onward))
    return here, after, *(part.astype(np.uint16)[..., None] for part in (starts % 8, 16 * tables))


class Encoder:
    """Viterbi's algorithm, in native threads. Every processor finds the same bytes."""

    def __init__(self, threads: int = 1) -> None:
        self._cpu = _native.Cpu(threads, _native.instruction_sets()[0])

    def rotate(self, matrix: np.ndarray, which: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """`hadamard` of some rows of a float32 matrix, padded and times the columns' factors. The
        matrix may be a transposed view."""
        values = np.empty((len(which), len(factors)), np.float32)
        self._cpu.rotate(matrix, which.astype(np.int32), factors, values)
        return values

    def encode(self, values: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of each padded row of float32, and the scale that keeps its length."""
        data = np.empty((len(values), plane_bytes(values.shape[1], bits)), np.uint8)
        scales = np.empty(len(values), np.float32)
        self._cpu.encode(bits, values, data, scales)
        return data, scales

    def codes(self, data: np.ndarray, bits: int, columns: int) -> np.ndarray:
        """Those of `levels`, as bytes, and far faster."""
        codes = np.empty((len(data), columns + -columns % (_STEPS * STREAMS)), np.uint8)
        self._cpu.codes(bits, data, columns, codes)
        return codes[:, :columns]
