"""MXFP4, of the Open Compute Project's microscaling formats: blocks of 32 floats of 4 bits, which
share a power of two. gpt-oss was trained in it, so its experts keep these values exactly."""

from typing import NamedTuple

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.rows import FP4_CODES, GROUP, Rows

_BIAS = 128  # of an exponent, for codes that are twice the floats
# Above this, a block's largest value overflows a float32. The format's own NaN is 255.
_MOST_EXPONENT = 252


class Mxfp4(NamedTuple):
    """A matrix as checkpoints have it, with a row for each output."""

    nibbles: np.ndarray  # (outputs, groups, 32) uint8, one a byte
    exponents: np.ndarray  # (outputs, groups) uint8

    def checked(self, where: str) -> "Mxfp4":
        if self.exponents.max() > _MOST_EXPONENT:
            raise ModelError(f"{where} holds NaN or infinity")
        return self

    def decode(self) -> np.ndarray:
        """Float32 (outputs, inputs)."""
        values: np.ndarray = FP4_CODES[self.nibbles]
        values *= _powers(self.exponents)[:, :, None]
        return values.reshape(len(values), -1)

    def by_input(self) -> Rows:
        """The same values with a row for each input, so that an input can skip its weights."""
        (outputs, groups), count = self.exponents.shape, self.exponents.shape[1] * GROUP
        padding = (0, -outputs % 64), (0, 0)
        runs = np.pad(self.nibbles.reshape(outputs, count), padding).reshape(-1, 2, 32, count)
        pairs = (runs[:, 0] | runs[:, 1] * np.uint8(16)).reshape(-1, count)
        # Scales are kept as steps down from each column's largest, which a kernel takes as shifts.
        exponents = np.pad(self.exponents, padding)
        tops = exponents.max(axis=1)
        data = np.empty((count + 2 * groups, len(pairs)), np.uint8)
        data[:count] = pairs.T
        data[count:] = (tops - exponents.T).reshape(2 * groups, -1)
        return Rows("mxfp4_t", outputs, data, columns=_powers(tops))


def _powers(exponents: np.ndarray) -> np.ndarray:
    return np.asarray(np.ldexp(np.float32(1), exponents.astype(np.int32) - _BIAS))
