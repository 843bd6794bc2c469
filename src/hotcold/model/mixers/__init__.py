"""Mixers: the half of a layer that lets a token see the earlier ones."""

from collections.abc import Iterable
from typing import Protocol

from hotcold.backends.protocol import Array, Handle
from hotcold.layer_spec import AttentionSpec, DeltaSpec
from hotcold.model.batch import Batch


class Mixer(Protocol):
    @property
    def spec(self) -> AttentionSpec | DeltaSpec: ...

    def new_state(self, capacity: int) -> Handle:
        """Room for what it keeps of one sequence of up to `capacity` tokens."""

    def copy_state(self, source: Handle, target: Handle, length: int) -> None:
        """Makes `target` hold the first `length` tokens of `source`."""

    def run(self, x: Array, batch: Batch, states: Iterable[Handle], add_to: Array | None) -> Array:
        """Mixes x, (tokens, width), and updates the state of each of the batch's sequences."""
