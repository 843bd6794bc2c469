"""The stages that a step passes through. Each is some layers on one backend."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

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
    """Neighbouring layers whose operators run one by one, as NumPy's do."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> None:
        for layer in self.layers:
            layer.run(hidden, batch, [state.layers[layer.index] for state in states])

    def tallies(self) -> list[Tally]:
        return [layer.tally for layer in self.layers]


class StreamedLayers:
    """Of a dense model that does not fit in RAM. Each runs while the stream holds its weights."""

    def __init__(self, stages: Mapping[int, Stage], stream: LayerStream) -> None:
        """There is a stage for each layer, by its number."""
        self._stages, self._stream = stages, stream

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> None:
        for index, stage in self._stages.items():
            with self._stream.holding(index):
                stage.run(hidden, batch, states)

    def tallies(self) -> list[Tally]:
        return [tally for stage in self._stages.values() for tally in stage.tallies()]
