"""Layers and a head on the CPU, which a step passes through in one native call."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotcold.backends.program import Program
from hotcold.backends.recorder import Recorder
from hotcold.backends.symbols import Symbol
from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.model.head import NOT_FINITE, Head
from hotcold.model.layer import Layer
from hotcold.model.state import SequenceState
from hotcold.parts.common.batch import Batch, Span
from hotcold.parts.common.tally import Tally
from hotcold.parts.common.weights import OuterWeights

CANDIDATES = 96  # for sampling: the usual top-k of 40 or 64, and some that penalties may push out


class Outputs(NamedTuple):
    logits: np.ndarray  # (outputs, vocabulary)
    candidates: np.ndarray  # (outputs, CANDIDATES): the likeliest tokens, in rising order of id


class NativeHead(Head):
    def __init__(self, recorder: Recorder, config: ModelConfig, weights: OuterWeights) -> None:
        super().__init__(recorder, config, weights)
        recording, _ = recorder.start(any_sparse=False)
        hidden = recording.new(config.width)
        self._alone = Program(recorder.cpu, recording, hidden, self.record(hidden))
        self._vocabulary = config.vocab_size

    def record(self, hidden: Symbol) -> tuple[Symbol, Symbol]:
        """The fields of `Outputs`."""
        logits = self.scores(hidden)
        candidates = hidden.recording.new(min(CANDIDATES, logits.size))
        hidden.recording.add("finish", logits, self.cap, candidates)
        return logits, candidates

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        if not (count := len(hidden)):
            return np.empty((0, self._vocabulary), np.float32)
        batch = Batch(np.zeros(count, bool), [Span(slice(0, count), 0)])
        return _outputs(*self._alone.run(np.array(hidden, np.float32), batch, [()])).logits


class NativeLayers:
    """Neighbouring layers, loaded on the recorder. With a head, they are all of a model's."""

    def __init__(
        self, recorder: Recorder, layers: Sequence[Layer], head: NativeHead | None = None
    ) -> None:
        self._recorder, self.layers, self.head = recorder, layers, head
        self._programs: dict[tuple[bool, ...], Program] = {}
        self._program(True, head)  # now, since it checks that the weights fit together

    def run(self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]) -> None:
        self._run(hidden, batch, states, None)

    def run_through_head(
        self, hidden: np.ndarray, batch: Batch, states: Sequence[SequenceState]
    ) -> Outputs:
        return _outputs(*self._run(hidden, batch, states, self.head))

    def tallies(self) -> list[Tally]:
        return [layer.tally for layer in self.layers]

    def _run(
        self,
        hidden: np.ndarray,
        batch: Batch,
        states: Sequence[SequenceState],
        head: NativeHead | None,
    ) -> list[np.ndarray]:
        program = self._program(any(batch.sparse.tolist()), head)
        results = program.run(hidden, batch, [state.layers for state in states])
        for layer in self.layers:
            layer.tally.add_tokens(len(hidden))
        return results

    def _program(self, any_sparse: bool, head: NativeHead | None) -> Program:
        key = any_sparse, self.layers[0].tally.counting, head is None
        if key in self._programs:
            return self._programs[key]
        recording, batch = self._recorder.start(any_sparse)
        config = self.layers[0].config
        hidden, results = recording.new(config.hidden_size), []
        for layer in self.layers:
            recording.tally = layer.tally
            layer.compute(hidden, batch, [layer.index])
        if head:
            recording.tally, recording.narrowed = None, True
            wanted = recording.new(config.width)
            recording.add("narrow", hidden[:, : config.width], wanted)
            results = list(head.record(wanted))
        self._programs[key] = Program(self._recorder.cpu, recording, hidden, results)
        return self._programs[key]


def _outputs(logits: np.ndarray, candidates: np.ndarray) -> Outputs:
    candidates = candidates.view(np.int32)
    if -1 in candidates[:, 0].tolist():
        raise ModelError(NOT_FINITE)
    return Outputs(logits, candidates)
