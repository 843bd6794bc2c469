"""The one transformer. Families differ only in config and weights, devices only in backend."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.recorder import RecordedTally, Recorder
from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.model.head import Head
from hotcold.model.layer import Layer
from hotcold.model.native import NativeHead, NativeLayers
from hotcold.model.stages import HostLayers, Stage, StreamedLayers
from hotcold.model.state import SequenceState
from hotcold.parts.common.batch import Batch, Span
from hotcold.parts.common.operators import Backend
from hotcold.parts.common.tally import Tally
from hotcold.parts.common.weights import LayerWeights, OuterWeights
from hotcold.weights.budget import PROMPT_TOKENS
from hotcold.weights.layer_stream import LayerStream

CHUNK_TOKENS = 264  # of a prompt in a step: two panels of the matrix product, and little memory


@dataclass(frozen=True)
class Chunk:
    """One sequence's part in a step: the tokens that follow those in its state."""

    state: SequenceState
    tokens: Sequence[int]
    prompt_length: int = 0  # of the whole sequence: tokens from this position on were generated
    outputs: int = 1  # how many of the last tokens need logits
    # A step that finds them on its way leaves each output's likeliest tokens here.
    candidates: list[np.ndarray] = field(default_factory=list, compare=False)

    @property
    def positions(self) -> range:
        return range(len(self.state.tokens), len(self.state.tokens) + len(self.tokens))


class SparseTokens(NamedTuple):
    """Which tokens the selectors apply to. By default, the generated ones."""

    prompts: bool = False  # whether they also apply to a prompt's
    first: int = 0  # the first position at which they ever apply

    def start(self, prompt_length: int) -> int:
        """The first position at which they apply in a sequence."""
        return self.first if self.prompts else max(self.first, prompt_length)


class Transformer:
    """On the CPU. `layers` has those in its first stage; `gpu/placed.py` adds a stage after it."""

    most_sequences: int | None = None  # that should run at once

    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        outer: OuterWeights,
        layers: Iterable[LayerWeights],
        setting: float = 0,
        *,
        sparse_tokens: SparseTokens | None = None,
        stream: LayerStream | None = None,
    ) -> None:
        """A model with weights on disk has a `stream`, even if that holds none of its layers."""
        self.backend, self.config, self.outer, self.setting = backend, config, outer, setting
        self.sparse_tokens = sparse_tokens or SparseTokens()
        self.chunk_tokens = CHUNK_TOKENS if stream is None else PROMPT_TOKENS
        # A program would pass over the operators that a subclass overrides.
        self._recorder = recorder = Recorder(backend) if type(backend) is CpuBackend else None
        self._look_up = recorder.load_table(outer.embedding) if recorder else outer.embedding.decode
        self.layers = self._load_layers(layers)
        self.head = (
            NativeHead(recorder, config, outer) if recorder else Head(backend, config, outer)
        )
        self.stages: list[Stage] = []
        self._whole: NativeLayers | None = None  # if one call can run it all
        if stream is not None and any(layer.index in stream for layer in self.layers):
            each = {layer.index: self._stage([layer]) for layer in self.layers}
            self.stages.append(StreamedLayers(each, stream))
        elif recorder and isinstance(self.head, NativeHead) and len(self.layers) == config.layers:
            self._whole = NativeLayers(recorder, self.layers, self.head)
            self.stages.append(self._whole)
        elif self.layers:
            self.stages.append(self._stage(self.layers))

    @property
    def bytes_read(self) -> int:
        """A running total of weights and KV cache, each token counted by itself."""
        return self.backend.bytes_read

    def tallies(self) -> list[Tally]:
        """Each layer's, up to date."""
        return [tally for stage in self.stages for tally in stage.tallies()]

    def count_firings(self, on: bool) -> None:
        """Whether the steps from now on add to the tallies' firing counts, which takes time."""
        for layer in self.layers:
            layer.tally.count_firings(on, self.config.ffn_units)

    def rebalance(self) -> bool:
        """Moves a few weights to where recent tokens needed them. Returns whether more wait."""
        return False

    def new_state(self, capacity: int) -> SequenceState:
        return SequenceState(self.layers, capacity)

    def step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """Runs a batch of sequences. Returns the logits that each asks for, one after another."""
        if self._whole:
            logits, candidates = self._whole.run_through_head(
                self.embed(chunks), *self._plan(chunks)
            )
            rows = iter(candidates)
            for chunk in chunks:
                chunk.candidates[:] = islice(rows, chunk.outputs)
        else:
            logits = self.logits(self.forward(self.embed(chunks), chunks))
        # Last, so that an interrupted step leaves each state as it was.
        for chunk in chunks:
            chunk.state.tokens += chunk.tokens
        return logits

    def embed(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """The chunks' tokens laid end to end, (tokens, hidden_size)."""
        for chunk in chunks:
            if (end := chunk.positions.stop) > chunk.state.capacity:
                raise InputError(f"{end} tokens do not fit a context of {chunk.state.capacity}")
        tokens = [token for chunk in chunks for token in chunk.tokens]
        positions = [position for chunk in chunks for position in chunk.positions]
        rows = self._look_up(np.array(tokens))
        return self.outer.place(rows, positions, self.config.embedding_scale, self.config.streams)

    def forward(self, embeddings: np.ndarray, chunks: Sequence[Chunk]) -> np.ndarray:
        """From embeddings, which it overwrites, to the last hidden states of the chunks' outputs.

        The layers then hold the chunks. Those count once their tokens are added to the states.
        """
        batch, states = self._plan(chunks)
        for stage in self.stages:
            stage.run(embeddings, batch, states)
        return np.asarray(embeddings[batch.wanted, : self.config.width])

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        return self.head.logits(hidden)

    def _load_layers(self, layers: Iterable[LayerWeights], first: int = 0) -> list[Layer]:
        backend, config = self._recorder or self.backend, self.config
        tally = partial(RecordedTally if self._recorder else Tally, of_experts=config.routed)
        return [
            Layer(backend, config, index, weights, self.setting, tally=tally())
            for index, weights in enumerate(layers, first)
        ]

    def _stage(self, layers: Sequence[Layer]) -> Stage:
        return NativeLayers(self._recorder, layers) if self._recorder else HostLayers(layers)

    def _plan(self, chunks: Sequence[Chunk]) -> tuple[Batch, list[SequenceState]]:
        spans: list[Span] = []
        tokens: list[int] = []
        sparse: list[bool] = []
        wanted: list[int] = []
        for chunk in chunks:
            chunk.state.plan(chunk.tokens, chunk.prompt_length)
            rows = slice(len(tokens), len(tokens) + len(chunk.tokens))
            spans.append(Span(rows, chunk.positions.start))
            tokens += chunk.tokens
            sparse_from = self.sparse_tokens.start(chunk.prompt_length)
            sparse += (position >= sparse_from for position in chunk.positions)
            wanted += range(rows.stop - chunk.outputs, rows.stop)
        states = [chunk.state for chunk in chunks]
        earlier = [state.tokens for state in states]
        return Batch(np.array(sparse), spans, wanted, tokens, earlier), states
