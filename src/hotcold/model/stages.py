"""The stages that a step passes through. Each is some layers, or the head, on one backend."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from hotcold.model.batch import Batch
from hotcold.model.head import HostHead
from hotcold.model.layer import Layer
from hotcold.model.state import SequenceState
from hotcold.model.tally import Tally


class Stage(Protocol):
    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> np.ndarray:
        """Takes the hidden states, (tokens, width), and returns them for the next stage.

        The last stage returns the logits of the batch's wanted tokens.
        """

    def tallies(self) -> list[Tally]:
        """Of each of its layers, up to date."""


class HostLayers:
    """The model's first layers, or all of them."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> np.ndarray:
        by_layer = zip(*(state.layers for state in states), strict=True)
        for layer, held in zip(self.layers, by_layer, strict=True):
            layer.run(hidden, batch, held)
        return hidden

    def tallies(self) -> list[Tally]:
        return [layer.tally for layer in self.layers]


class HostLogits:
    def __init__(self, head: HostHead, skips: bool) -> None:
        """Only if `skips` do sparse tokens read less of the head."""
        self.head, self.skips = head, skips

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> np.ndarray:
        sparse = batch.sparse[batch.wanted] if self.skips else None
        return self.head.logits(hidden[batch.wanted], sparse)

    def tallies(self) -> list[Tally]:
        return []
