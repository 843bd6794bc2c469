"""Running totals of one layer's work."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from hotcold.backends.protocol import Array
from hotcold.layer_spec import FfnSpec


def fires(spec: FfnSpec, gate: Array, up: Array | None) -> Array:
    """Which neurons fire, from their inputs. Under a smooth activation, a positive gate counts."""
    fired = gate > spec.relu_threshold
    return fired & (up > 0) if up is not None and spec.activation == "drelu" else fired


class Firings(Protocol):
    def add_firings(self, spec: FfnSpec, gate: Array, up: Array | None) -> None: ...


@dataclass
class Tally:
    """Each token counts by itself, also where a batch shares a read."""

    tokens: int = 0
    skipped: int = 0  # block weights that no unit computed
    on_gpu: int = 0  # block weights that the GPU computed; the CPU did the rest
    ruled_out: int = 0  # neurons, by the predictor
    counting: bool = False
    counted_tokens: int = 0
    # (ffn_units,): the tokens for which each neuron fired, or in a mixture that picked each expert.
    firings: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    hot: np.ndarray | None = None  # (ffn_units,) bool: those on the GPU, if any
    of_experts: bool = False  # in a mixture, whose dense layers count only their tokens

    def count_firings(self, on: bool, neurons: int) -> None:
        self.counting = on
        if on and not len(self.firings):
            self.firings = np.zeros(neurons, np.int64)

    def add_firings(self, spec: FfnSpec, gate: np.ndarray, up: np.ndarray | None) -> None:
        if self.counting:
            self.counted_tokens += len(gate)
            if not self.of_experts:
                self.firings[: spec.neurons] += fires(spec, gate, up).sum(axis=0)

    def add_picks(self, experts: np.ndarray) -> None:
        """`experts` is (tokens, picks), with none left out."""
        if self.counting:
            self.counted_tokens += len(experts)
            self.firings += np.bincount(experts.ravel(), minlength=len(self.firings))
