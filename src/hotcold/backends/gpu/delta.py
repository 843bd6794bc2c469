"""Launches a Gated DeltaNet's recurrence, for all the sequences of a step at once."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from hotcold.backends.gpu import KEPT_TOKENS, padded_size, tiles_of
from hotcold.backends.gpu.device import Arena
from hotcold.backends.gpu.kernels import delta
from hotcold.parts.delta import DeltaSpec


class GpuDelta:
    """One layer's small weights, its snapshots, and the inputs of its last short step."""

    def __init__(
        self, arena: Arena, spec: DeltaSpec, vectors: Mapping[str, np.ndarray], slots: int
    ) -> None:
        self._device, self.spec = arena.device, spec
        self._taps = arena.load(vectors["delta.convolution"])
        self._vectors = [
            arena.load(vectors[f"delta.{name}"]) for name in ("decay_bias", "decay_scale", "norm")
        ]
        self.states = arena.empty((slots, spec.snapshot_bytes // 4))
        self._kept = arena.empty((KEPT_TOKENS, spec.channels + 2 * spec.value_heads))

    def replay(self, first: int, table: Tensor) -> None:
        """Runs the kept tokens from this row on again, for the state after them."""
        kept = self._kept[first : first + len(table)]
        self.run(kept, kept[:, self.spec.channels :], table, None)

    def run(self, x: Tensor, rates: Tensor, table: Tensor, out: Tensor | None) -> None:
        device, spec, tokens = self._device, self.spec, len(x)
        mixed, block = device.empty((tokens, spec.channels)), device.tiles.vector
        inputs = x, x.stride(0), rates, rates.stride(0), table
        device.launch(
            delta.convolve, (tiles_of(spec.channels, block), tokens),
            *inputs, self._taps, self.states, mixed, self._kept, CHANNELS=spec.channels,
            RATES=2 * spec.value_heads, TAPS=spec.taps, MATRICES=spec.values * spec.key_dim,
            BLOCK=block,
        )  # fmt: skip
        device.launch(
            delta.recur, (spec.value_heads, tokens),
            mixed, *inputs, *self._vectors, self.states, mixed if out is None else out, tokens,
            spec.norm_eps, SNAPSHOT=self.states.shape[1], KEY_HEADS=spec.key_heads,
            HEADS=spec.value_heads, KEY_DIM=spec.key_dim, VALUE_DIM=spec.value_dim,
            OUTPUT=out is not None, KEYS=padded_size(spec.key_dim),
            VALUES=padded_size(spec.value_dim), num_warps=8,
        )  # fmt: skip
