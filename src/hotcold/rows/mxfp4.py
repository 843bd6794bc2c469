"""MXFP4, of the Open Compute Project's microscaling formats: blocks of 32 floats of 4 bits, which
share a power of two. gpt-oss was trained in it, so its experts keep these values exactly."""

from dataclasses import dataclass

import numpy as np

from hotcold.errors import ModelError
from hotcold.rows import rounding
from hotcold.rows.base import GROUP, Rows, Shapes
from hotcold.rows.transposed import TransposedBlocks

# Twice the value of each of the 4-bit floats.
_CODES = np.array([0, 1, 2, 3, 4, 6, 8, 12, -0.0, -1, -2, -3, -4, -6, -8, -12], np.float32)
_BIAS = 128  # of an exponent, for codes that are twice the floats
# Above this, a block's largest value overflows a float32. The format's own NaN is 255.
_MOST_EXPONENT = 252


@dataclass(frozen=True, eq=False)
class Mxfp4(Rows):
    """As sources have it, with a row for each output. Only its transposed form is stored."""

    name = "mxfp4"
    published = True

    data: np.ndarray  # (outputs, groups, 32) uint8: a code in each byte
    exponents: np.ndarray  # (outputs, groups) uint8

    @classmethod
    def of(cls, codes: np.ndarray, exponents: np.ndarray, where: str = "a matrix") -> "Mxfp4":
        if exponents.max() > _MOST_EXPONENT:
            raise ModelError(f"{where} holds NaN or infinity")
        return cls(GROUP * exponents.shape[1], codes, exponents)

    @classmethod
    def from_gguf(cls, length: int, parts: list[tuple[str, np.ndarray]]) -> "Mxfp4":
        """A block has an exponent, then 16 bytes: the first 16 values are their low nibbles."""
        blocks = np.concatenate([part.reshape(-1, length // GROUP, 17) for _, part in parts])
        codes = np.concatenate([blocks[:, :, 1:] & 15, blocks[:, :, 1:] >> 4], axis=2)
        return cls.of(codes, blocks[:, :, 0], where=parts[0][0])

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        chosen = slice(None) if which is None else which
        values: np.ndarray = _CODES[self.data[chosen]]
        values *= _powers(self.exponents[chosen])[:, :, None]
        return values.reshape(len(values), -1)

    def transposed(self) -> "TransposedMxfp4":
        outputs, inputs = self.count, self.length
        padding = (0, -outputs % 64), (0, 0)
        runs = np.pad(self.data.reshape(outputs, inputs), padding).reshape(-1, 2, 32, inputs)
        pairs = (runs[:, 0] | runs[:, 1] * np.uint8(16)).reshape(-1, inputs)
        exponents = np.pad(self.exponents, padding)
        tops = exponents.max(axis=1)
        data = np.empty(TransposedMxfp4.shapes(inputs, outputs)["rows"], np.uint8)
        data[:inputs] = pairs.T
        data[inputs:] = (tops - exponents.T).reshape(-1, len(pairs))
        return TransposedMxfp4(outputs, data, _powers(tops))


@dataclass(frozen=True, eq=False)
class TransposedMxfp4(TransposedBlocks):
    """Scales are kept as steps down from each column's largest, which a kernel takes as shifts."""

    name = "mxfp4_t"
    gpu_kernel = 4
    scale_rows = 2

    columns: np.ndarray  # (padded length,): the largest scale of each

    @classmethod
    def shapes(cls, count: int, length: int) -> Shapes:
        return {"columns": (cls.padded(length),)} | super().shapes(count, length)

    @property
    def column_scales(self) -> np.ndarray:
        return self.columns

    def tensors(self) -> dict[str, np.ndarray]:
        return {"columns": self.columns, "rows": self.data}

    def _values(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray(_CODES[codes])

    def _scales(self, stored: np.ndarray) -> np.ndarray:
        return np.asarray(np.ldexp(self.columns, -stored.astype(np.int32)))

    def axpy(self, x: np.ndarray, coarse: np.ndarray | None = None) -> np.ndarray:
        # Its codes reach 12, so the limit of 5-bit rows serves.
        return super().axpy(rounding.round_multipliers(x, rounding.Kind(reach=16)))


def _powers(exponents: np.ndarray) -> np.ndarray:
    return np.asarray(np.ldexp(np.float32(1), exponents.astype(np.int32) - _BIAS))
