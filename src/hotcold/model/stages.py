"""The stages that a step passes through. Each is some layers, or the head, on one backend."""

from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

import numpy as np

from hotcold.backends.cpu import FUSED_TOKENS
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
    """Layers on the CPU, from the one of number `first` on."""

    def __init__(self, layers: Sequence[Layer], first: int = 0) -> None:
        self.layers, self._own = layers, slice(first, first + len(layers))

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> np.ndarray:
        if len(states) == 1 and len(hidden) <= FUSED_TOKENS:
            self._decode(hidden, batch, states[0])
            return hidden
        by_layer = zip(*(state.layers[self._own] for state in states), strict=True)
        for layer, held in zip(self.layers, by_layer, strict=True):
            layer.run(hidden, batch, held)
        return hidden

    def _decode(self, hidden: np.ndarray, batch: Batch, state: SequenceState) -> None:
        """Weights push Python out of the caches, so each return to it is slow. Neighbouring layers
        of the usual kinds therefore run in one native call."""
        tokens, start = len(hidden), batch.spans[0].start
        forms = [layer.fused_for(tokens) for layer in self.layers]
        parts = zip(self.layers, forms, state.layers[self._own], strict=True)
        for is_fused, neighbours in groupby(parts, key=lambda part: part[1] is not None):
            layers, fused, held = zip(*neighbours, strict=True)
            if is_fused:
                skipped = layers[0].backend.decode(fused, hidden, batch.sparse, held, start)
                for layer, weights in zip(layers, skipped, strict=True):
                    layer.count_fused(tokens, weights)
            else:
                for layer, own in zip(layers, held, strict=True):
                    layer.run(hidden, batch, [own])

    def tallies(self) -> list[Tally]:
        return [layer.tally for layer in self.layers]


class HostLogits:
    def __init__(self, head: HostHead, skips: bool) -> None:
        """Only if `skips` do sparse tokens get the shortlists that they ask for."""
        self.head, self.skips = head, skips

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> np.ndarray:
        hidden = hidden[batch.wanted]
        # If one token needs the whole head, it is read once for all of them.
        if self.skips and all(batch.shortlists) and batch.sparse[batch.wanted].all():
            return self.head.shortlist(hidden)
        return self.head.logits(hidden)

    def tallies(self) -> list[Tally]:
        return []
