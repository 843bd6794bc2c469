"""Each sparsity level's quality, measured on the real kernels a layer at a time."""

from collections.abc import Iterator, Sequence

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.checkpoint.reader import Checkpoint
from hotcold.formats.manifest import Quality
from hotcold.formats.weights import LayerWeights, OuterWeights
from hotcold.model.transformer import Head, Layer
from hotcold.offline.corpus import Window
from hotcold.offline.layerwise import States, new_caches
from hotcold.offline.score import Score, Truth

LEVELS = (0.0, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5)


class LevelMeter:
    """Carries every level's hidden states through the layers, beside the source's."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        outer: OuterWeights,
        windows: Sequence[Window],
        threads: int,
        levels: Sequence[float] = LEVELS,
    ) -> None:
        self._checkpoint, self._outer, self._windows = checkpoint, outer, windows
        self._cpu = CpuBackend(threads)
        self._source = States(checkpoint.config, checkpoint.outer(), windows)
        self._prompts = States(
            checkpoint.config, outer, windows, "prompt"
        )  # dense, so all levels share it
        self._levels = {
            level: States(checkpoint.config, outer, windows, "generated") for level in levels
        }
        self._skipped = dict.fromkeys(levels, 0)

    def advance(self, index: int, source: LayerWeights, packed: LayerWeights) -> None:
        config, native = self._checkpoint.config, self._cpu.native
        self._source.advance(Layer(ReferenceBackend(), config, index, source))
        dense = Layer(self._cpu, config, index, packed)
        caches = new_caches(dense, self._windows)
        self._prompts.advance(dense, caches)
        for level, states in self._levels.items():
            before = native.weights_skipped
            states.advance(Layer(self._cpu, config, index, packed, level), caches)
            self._skipped[level] += native.weights_skipped - before

    def truths(self) -> Iterator[Truth]:
        """The source's predictions for each window, after the last layer."""
        head = Head(ReferenceBackend(), self._checkpoint.config, self._checkpoint.outer())
        for index, window in enumerate(self._windows):
            yield Truth(window, head.logits(self._source.of(index)[len(window) // 2 :]))

    def finish(self) -> tuple[Quality, ...]:
        config = self._checkpoint.config
        head = Head(self._cpu, config, self._outer)
        scores = {level: Score() for level in self._levels}
        for index, truth in enumerate(self.truths()):
            for level, states in self._levels.items():
                scores[level].add(truth, head.logits(states.of(index)))
        tokens = len(self._source.hidden) - len(self._prompts.hidden)
        weights = tokens * config.layers * config.layer_weights
        return tuple(score.quality(s, self._skipped[s] / weights) for s, score in scores.items())
