"""A GGUF file's matrices with their biases, and how their rows and columns map to ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.tensors import Tensor


@dataclass(frozen=True, eq=False)
class Linear:
    """A matrix of the file, with a row for each output."""

    weight: Tensor
    bias: np.ndarray
    order: np.ndarray | None = None  # the file's row for each of ours
    inputs: np.ndarray | None = None  # likewise its columns; only in a site's only matrix

    def arranged(self) -> Tensor:
        return self.weight if self.order is None else self.weight.take(self.order)


def bias_of(parts: Sequence[Linear]) -> np.ndarray:
    return np.concatenate([p.bias if p.order is None else p.bias[p.order] for p in parts])


def read_linear(file: GgufFile, name: str, outputs: int, inputs: int) -> Linear:
    weight = file.tensor(f"{name}.weight", outputs, inputs)
    return Linear(weight, read_bias(file, name, outputs))


def read_bias(file: GgufFile, name: str, size: int) -> np.ndarray:
    bias = file.optional(f"{name}.bias", size)
    return bias.vector() if bias else np.zeros(size, np.float32)


def read_parts(file: GgufFile, fused: str, parts: Mapping[str, int], inputs: int) -> list[Linear]:
    """Matrices with these names and outputs, which the file may hold as one named `fused`."""
    if f"{fused}.weight" not in file:
        return [read_linear(file, name, outputs, inputs) for name, outputs in parts.items()]
    whole, ends = (
        read_linear(file, fused, sum(parts.values()), inputs),
        np.cumsum([*parts.values()]),
    )
    cuts = (slice(end - size, end) for end, size in zip(ends, parts.values(), strict=True))
    return [Linear(whole.weight.take(rows), whole.bias[rows]) for rows in cuts]
