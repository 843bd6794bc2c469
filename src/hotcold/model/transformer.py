"""The one transformer. Families differ only in config and weights, devices only in backend."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig
from hotcold.errors import InputError
from hotcold.formats.weights import LayerWeights, OuterWeights
from hotcold.model.batch import Batch, Span
from hotcold.model.head import HostHead
from hotcold.model.layer import Layer
from hotcold.model.stages import HostLayers, HostLogits, Stage
from hotcold.model.state import SequenceState
from hotcold.model.tally import Tally


@dataclass(frozen=True)
class Chunk:
    """One sequence's part in a step: the tokens that follow those in its state."""

    state: SequenceState
    tokens: Sequence[int]
    prompt_length: int = 0  # of the whole sequence: tokens from this position on were generated
    outputs: int = 1  # how many of the last tokens need logits
    # Whether only their greatest logits are needed, up to `head.SHORTLIST`. Others may be -inf.
    shortlist: bool = False


class SparseTokens(NamedTuple):
    """Which tokens the selectors apply to. By default, the generated ones."""

    prompts: bool = False  # whether they also apply to a prompt's
    first: int = 0  # the first position at which they ever apply

    def start(self, prompt_length: int) -> int:
        """The first position at which they apply in a sequence."""
        return self.first if self.prompts else max(self.first, prompt_length)


class Transformer:
    """On the CPU. `layers` has those in its first stage; `gpu/placed.py` adds a stage after it."""

    chunk_tokens = 264  # of a prompt in a step: two panels of the matrix product, little memory
    sparse_tokens = SparseTokens()
    most_sequences: int | None = None  # that should run at once

    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        outer: OuterWeights,
        layers: Iterable[LayerWeights],
        setting: float = 0,
    ) -> None:
        self.backend, self.config, self.outer = backend, config, outer
        self.layers = [
            Layer(backend, config, i, weights, setting) for i, weights in enumerate(layers)
        ]
        self.head = HostHead(backend, config, outer)
        self.stages: list[Stage] = [HostLayers(self.layers), HostLogits(self.head, setting > 0)]

    @property
    def bytes_read(self) -> int:
        """A running total of weights and KV cache, each token counted by itself."""
        return self.backend.bytes_read

    def tallies(self) -> list[Tally]:
        """Each layer's, up to date."""
        return [tally for stage in self.stages for tally in stage.tallies()]

    def count_firings(self, on: bool) -> None:
        """Whether the steps from now on add to the tallies' firing counts, which takes time."""
        for tally in self.tallies():
            tally.count_firings(on, self.config.ffn_units)

    def rebalance(self) -> bool:
        """Moves a few weights to where recent tokens needed them. Returns whether more wait."""
        return False

    def new_state(self, capacity: int) -> SequenceState:
        return SequenceState([layer.mixer for layer in self.layers], capacity)

    def step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """Runs a batch of sequences. Returns the logits that each asks for, one after another."""
        values, batch = self._embed(chunks)
        states = [chunk.state for chunk in chunks]
        for chunk, state in zip(chunks, states, strict=True):
            state.plan(chunk.tokens, chunk.prompt_length)
        for stage in self.stages:  # from hidden states to hidden states, and at last to logits
            values = stage.run(values, batch, states)
        # Last, so that an interrupted step leaves each state as it was.
        for chunk in chunks:
            chunk.state.tokens += chunk.tokens
        return values

    def _embed(self, chunks: Sequence[Chunk]) -> tuple[np.ndarray, Batch]:
        """The chunks' hidden states laid end to end, (tokens, width), and where each lies."""
        spans: list[Span] = []
        tokens: list[int] = []
        positions: list[int] = []
        sparse: list[bool] = []
        wanted: list[int] = []
        shortlists: list[bool] = []
        for chunk in chunks:
            start = len(chunk.state.tokens)
            end = start + len(chunk.tokens)
            if end > chunk.state.capacity:
                raise InputError(f"{end} tokens do not fit a context of {chunk.state.capacity}")
            spans.append(Span(slice(len(tokens), len(tokens) + end - start), start))
            tokens += chunk.tokens
            positions += range(start, end)
            sparse_from = self.sparse_tokens.start(chunk.prompt_length)
            sparse += (position >= sparse_from for position in range(start, end))
            wanted += range(len(tokens) - chunk.outputs, len(tokens))
            shortlists += [chunk.shortlist] * chunk.outputs
        scale = self.config.embedding_scale
        hidden = self.outer.embed(np.array(tokens), np.array(positions), scale)
        return hidden, Batch(np.array(sparse), spans, wanted, tokens, shortlists)
