"""The stages that a step passes through. Each is some layers on one backend."""

from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

import numpy as np

from hotcold.backends.fused import FUSED_TOKENS
from hotcold.model.layer import Layer
from hotcold.model.state import SequenceState
from hotcold.parts.common.batch import Batch
from hotcold.parts.common.tally import Tally
from hotcold.weights.layer_stream import LayerStream


class Stage(Protocol):
    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> None:
        """Updates the hidden states, (tokens, width): at least those of the wanted tokens, in
        the last stage."""

    def tallies(self) -> list[Tally]:
        """Of each of its layers, up to date."""


class HostLayers:
    """Neighbouring layers on the CPU."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> None:
        if len(states) == 1 and len(hidden) <= FUSED_TOKENS:
            self._decode(hidden, batch, states[0])
            return
        for layer in self.layers:
            layer.run(hidden, batch, [state.layers[layer.index] for state in states])

    def _decode(self, hidden: np.ndarray, batch: Batch, state: SequenceState) -> None:
        """Weights push Python out of the caches, so each return to it is slow. Neighbouring layers
        of the usual kinds therefore run in one native call."""
        tokens, start = len(hidden), batch.spans[0].start
        forms = [(layer, layer.fused_for(tokens)) for layer in self.layers]
        for is_fused, neighbours in groupby(forms, key=lambda pair: pair[1] is not None):
            layers, fused = zip(*neighbours, strict=True)
            held = state.layers[layers[0].index : layers[-1].index + 1]
            if is_fused:
                natives = [form.native for form in fused]
                skipped = layers[0].backend.decode(natives, hidden, batch.sparse, held, start)
                for layer, weights in zip(layers, skipped, strict=True):
                    layer.count_fused(tokens, weights)
            else:
                for layer, own in zip(layers, held, strict=True):
                    layer.run(hidden, batch, [own])

    def tallies(self) -> list[Tally]:
        return [layer.tally for layer in self.layers]


class StreamedLayers(HostLayers):
    """Of a dense model that does not fit in RAM. Each runs while the stream holds its weights."""

    def __init__(self, layers: Sequence[Layer], stream: LayerStream) -> None:
        super().__init__(layers)
        self._stream = stream

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> None:
        for layer in self.layers:
            with self._stream.holding(layer.index):
                layer.run(hidden, batch, [state.layers[layer.index] for state in states])
