"""The stage of a dense model whose layers do not all fit in RAM."""

from collections.abc import Sequence

import numpy as np

from hotcold.model.batch import Batch
from hotcold.model.layer import Layer
from hotcold.model.stages import HostLayers
from hotcold.model.state import SequenceState
from hotcold.weights.layer_stream import LayerStream


class StreamedLayers(HostLayers):
    """Runs each layer only while the stream holds its weights."""

    def __init__(self, layers: Sequence[Layer], stream: LayerStream) -> None:
        super().__init__(layers)
        self._stream = stream

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> np.ndarray:
        for index, layer in enumerate(self.layers):
            with self._stream.holding(index):
                layer.run(hidden, batch, [state.layers[index] for state in states])
        return hidden
