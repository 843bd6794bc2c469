"""Running totals of one layer's work."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from hotcold.parts.common.operators import Array
from hotcold.parts.common.specs import NeuronSpec


class Firings(Protocol):
    def add_firings(self, spec: NeuronSpec, gate: Array, up: Array | None) -> None: ...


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
    of_experts: bool = False  # in a mixture, whose other layers count only their tokens

    def count_firings(self, on: bool, units: int) -> None:
        self.counting = on
        if on and not len(self.firings):
            self.firings = np.zeros(units, np.int64)

    def add_tokens(self, tokens: int) -> None:
        self.tokens += tokens
        if self.counting:
            self.counted_tokens += tokens

    def add_firings(self, spec: NeuronSpec, gate: np.ndarray, up: np.ndarray | None) -> None:
        if self.counting and not self.of_experts:
            self.firings[: spec.count] += spec.fires(gate, up).sum(axis=0)

    def add_ruled_out(self, neurons: Array) -> None:
        self.ruled_out += int(np.count_nonzero(neurons))

    def add_picks(self, experts: np.ndarray) -> None:
        """`experts` is (tokens, picks), with none left out."""
        if self.counting:
            self.firings += np.bincount(experts.ravel(), minlength=len(self.firings))
