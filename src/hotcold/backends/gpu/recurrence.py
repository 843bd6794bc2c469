"""What the recurrent mixers' kernels share. Each runs all the sequences of a step at once."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from hotcold.backends.gpu import KEPT_TOKENS, tiles_of
from hotcold.backends.gpu.device import Arena
from hotcold.backends.gpu.kernels import convolution
from hotcold.parts.recurrent import RecurrentSpec

Spec = TypeVar("Spec", bound=RecurrentSpec)


class GpuRecurrence(ABC, Generic[Spec]):
    """One layer's small weights, its snapshots, and the inputs of its last short step."""

    def __init__(
        self, arena: Arena, spec: Spec, vectors: Mapping[str, np.ndarray], slots: int
    ) -> None:
        self.device, self.spec = arena.device, spec
        self.vectors = {name: arena.load(v) for name, v in spec.own_vectors(vectors).items()}
        self.states = arena.empty((slots, spec.snapshot_bytes // 4))
        self._kept = arena.empty((KEPT_TOKENS, spec.channels + spec.rates))

    @abstractmethod
    def run(self, x: Tensor, rates: Tensor, table: Tensor, out: Tensor | None) -> None: ...

    def replay(self, first: int, table: Tensor) -> None:
        """Runs the kept tokens from this row on again, for the state after them."""
        kept = self._kept[first : first + len(table)]
        self.run(kept, kept[:, self.spec.channels :], table, None)

    def convolve(self, x: Tensor, rates: Tensor, table: Tensor) -> Tensor:
        """(tokens, channels). It also keeps the inputs that the table asks for."""
        spec, taps, block = self.spec, self.vectors["convolution"], self.device.tiles.vector
        mixed, bias = (
            self.device.empty((len(x), spec.channels)),
            self.vectors.get("convolution_bias"),
        )
        self.device.launch(
            convolution.convolve, (tiles_of(spec.channels, block), len(x)),
            x, x.stride(0), rates, rates.stride(0), table, taps, taps if bias is None else bias,
            self.states, mixed, self._kept, CHANNELS=spec.channels, RATES=spec.rates,
            TAPS=spec.taps, MATRICES=spec.matrix_floats, BIASED=bias is not None, BLOCK=block,
        )  # fmt: skip
        return mixed
