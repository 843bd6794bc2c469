"""Text carried through a model a layer at a time, so that only one layer is ever in memory."""

from collections.abc import Mapping, Sequence

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.model.layer import Layer
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.batch import Batch, Span
from hotcold.parts.common.operators import Handle
from hotcold.parts.common.weights import OuterWeights

BATCH = 1024  # tokens in one pass through a layer


class States:
    """The hidden states of some windows, or of one half of each."""

    def __init__(
        self,
        config: ModelConfig,
        outer: OuterWeights,
        windows: Sequence[Window],
        part: str = "whole",
    ) -> None:
        """`part` is "whole", "prompt" or "generated". Only a masked model's prompts skip rows."""
        self.windows, self._sparse = windows, part == "generated" or config.masked
        self._starts = [len(window) // 2 if part == "generated" else 0 for window in windows]
        ends = [len(window) // 2 if part == "prompt" else len(window) for window in windows]
        pieces = [w[start:end] for w, start, end in zip(windows, self._starts, ends, strict=True)]
        self.offsets = np.cumsum([0, *map(len, pieces)])  # where each window lies in `hidden`
        tokens = np.concatenate(pieces).astype(int)
        if tokens.max() >= outer.embedding.count:
            raise ModelError(
                f"the tokenizer gives the id {tokens.max()}, "
                f"but the model has only {outer.embedding.count} tokens"
            )
        self._tokens = tokens
        self._shared: dict[int, list[Handle]] = {}  # by layer: caches that later ones read
        self.positions = np.concatenate([*map(np.arange, self._starts, ends)])
        rows, self._width = outer.embedding.decode(tokens), config.width
        self.hidden = outer.place(rows, self.positions, config.embedding_scale, config.streams)

    @property
    def last(self) -> np.ndarray:
        """After the last layer: what the head reads, (tokens, width)."""
        return self.hidden[:, : self._width]

    def saved(self) -> dict[str, np.ndarray]:
        """All that the next layer needs of the earlier ones."""
        arrays = {"hidden": self.hidden}
        for layer, caches in self._shared.items():
            arrays |= {f"{layer}.{window}": cache for window, cache in enumerate(caches)}
        return arrays

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        self.hidden = saved["hidden"]
        for layer in {name.partition(".")[0] for name in saved} - {"hidden"}:
            self._shared[int(layer)] = [saved[f"{layer}.{n}"] for n in range(len(self.windows))]

    def of(self, window: int) -> np.ndarray:
        """Its share of `last`."""
        return np.ascontiguousarray(self.last[self.offsets[window] : self.offsets[window + 1]])

    def advance(
        self, layer: Layer, caches: Sequence[Handle] | None = None, tokens: int = BATCH
    ) -> None:
        """Passes through one layer, about `tokens` at a time. Generated halves need the caches
        that their prompts filled."""
        if (kv := layer.spec.kv) and kv.source is not None:
            caches = self._shared[kv.source]
        if is_source := layer.index in layer.config.kv_sources:
            caches = caches or new_states(layer, self.windows)
        step = max(1, tokens * len(self.windows) // len(self.hidden))
        for first in range(0, len(self.windows), step):
            batch = slice(first, first + step)
            edges = self.offsets[first : first + step + 1].tolist()
            hidden = self.hidden[edges[0] : edges[-1]]
            spans = [
                Span(slice(edges[i] - edges[0], edges[i + 1] - edges[0]), start)
                for i, start in enumerate(self._starts[batch])
            ]
            held = new_states(layer, self.windows[batch]) if caches is None else caches[batch]
            ids = self._tokens[edges[0] : edges[-1]].tolist()
            earlier = [w[:n] for w, n in zip(self.windows[batch], self._starts[batch], strict=True)]
            sparse = np.full(len(hidden), self._sparse)
            layer.run(hidden, Batch(sparse, spans, tokens=ids, earlier=earlier), held)
        if is_source and caches:  # copies, since other levels go on to write to the same caches
            self._shared[layer.index] = copies = new_states(layer, self.windows)
            for cache, copy, window in zip(caches, copies, self.windows, strict=True):
                layer.copy_state(cache, copy, len(window))


def new_states(layer: Layer, windows: Sequence[Window]) -> list[Handle]:
    return [layer.new_state(len(window)) for window in windows]
