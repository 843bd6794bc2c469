"""GGUF's Q4_0: blocks of a float16 scale and 32 codes of 4 bits. Imports keep these values."""

import numpy as np

from hotcold.errors import ModelError
from hotcold.rows import rounding
from hotcold.rows.base import GROUP, Rows, Shapes
from hotcold.rows.packing import unpack
from hotcold.rows.transposed import TransposedBlocks

_BLOCK = 18  # bytes


class Q4_0(Rows):
    name = "q4_0"
    cpu_operators = ("axpy", "dot")
    gpu_kernel = 1
    published = True

    @classmethod
    def from_gguf(cls, length: int, parts: list[tuple[str, np.ndarray]]) -> "Q4_0":
        for where, blocks in parts:
            scales = blocks.view(np.uint16)[:, :: _BLOCK // 2]  # NumPy's float16 is slow
            if (scales & 0x7FFF).max() >= 0x7C00:
                raise ModelError(f"{where} holds NaN, infinity or a value too large for 16 bits")
        arrays = [blocks for _, blocks in parts]
        return cls(length, arrays[0] if len(arrays) == 1 else np.concatenate(arrays))

    @classmethod
    def shapes(cls, count: int, length: int) -> Shapes:
        return {"rows": (count, cls.padded(length) // GROUP * _BLOCK)}

    def decode(self, which: np.ndarray | None = None) -> np.ndarray:
        data = self.data if which is None else self.data[which]
        blocks = data.reshape(-1, _BLOCK)
        values = (unpack(blocks[:, 2:], 16) - np.float32(8)) * blocks[:, :2].view(np.float16)
        return np.ascontiguousarray(values.reshape(len(data), -1)[:, : self.length])

    def dot(self, x: np.ndarray) -> np.ndarray:
        return super().dot(rounding.round_multipliers(x))

    def transposed(self) -> "TransposedQ4_0":
        count, groups = self.count, self.length // GROUP
        padded = TransposedQ4_0.padded(count)
        data = np.empty(TransposedQ4_0.shapes(self.length, count)["rows"], np.uint8)
        nibbles = data[: self.length].reshape(groups, 2, 16, padded // 2)
        scales = data[self.length :].reshape(groups, -1).view(np.uint16)
        for first in range(0, padded, 64):  # 64 source rows fill 32 bytes of each new one
            blocks = np.zeros((64, groups, _BLOCK), np.uint8)
            blocks[: count - first] = self.data[first : first + 64].reshape(-1, groups, _BLOCK)
            scales[:, first : first + 64] = blocks.view(np.uint16)[:, :, 0].T
            low, high = blocks[:32, :, 2:], blocks[32:, :, 2:]
            for half, pairs in enumerate((low & 15 | high * np.uint8(16), low >> 4 | high & 240)):
                nibbles[:, half, :, first // 2 : first // 2 + 32] = pairs.transpose(1, 2, 0)
        return TransposedQ4_0(count, data)


class TransposedQ4_0(TransposedBlocks):
    name = "q4_0_t"
    gpu_kernel = 2
    scale_rows = 4

    def _values(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray(codes - np.float32(8))

    def _scales(self, stored: np.ndarray) -> np.ndarray:
        return stored.view(np.float16).astype(np.float32)

    def axpy(self, x: np.ndarray, coarse: np.ndarray | None = None) -> np.ndarray:
        return super().axpy(rounding.round_multipliers(x))
