"""Each sparsity level's quality, measured on the real kernels a layer at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.formats.manifest import Quality
from hotcold.model.layer import Layer
from hotcold.offline.profiling.layerwise import States, new_states
from hotcold.offline.profiling.profile import Recording, record
from hotcold.offline.quality.score import Score, Truth
from hotcold.offline.quality.scoring import Scoring
from hotcold.offline.quality.sliced import head_of, vocabulary_slices, with_head_rows
from hotcold.offline.quantizing.neurons import with_hot_rows
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.weights import LayerWeights, OuterWeights
from hotcold.sources.protocol import SourceModel
from hotcold.system.workers import in_threads

LEVELS = (0.0, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5)  # settings
# Few, since each takes a fourteenth of the time of `prepare`. `auto` may lie between them.
FEW_LEVELS = (0.0, 0.125, 0.175, 0.3)


class LevelMeter:
    """Carries every setting's hidden states through the layers, beside the source's."""

    def __init__(
        self,
        model: SourceModel,
        outer: OuterWeights,
        windows: Sequence[Window],
        threads: int,
        settings: Sequence[float] = LEVELS,
        hot: bool = False,
        kv_cache: str = "f16",
    ) -> None:
        """`hot` also measures the dense model with its hot neurons' 16-bit copies."""
        self._model, self._windows = model, windows
        self._cpu, config = CpuBackend(threads, kv_cache=kv_cache), model.config
        self._source = States(config, model.outer(), windows)
        # Dense prompts are the same at every level, so the first one's serve all.
        apart = settings if config.masked else settings[:1]
        self._prompts = {s: States(config, outer, windows, "prompt") for s in apart}
        self._levels = {s: States(config, outer, windows, "generated") for s in settings}
        self._hot = States(config, outer, windows) if hot else None
        self.carried = [self._source, *self._prompts.values(), *self._levels.values()]
        self.carried += [self._hot] if self._hot else []
        # By setting, the shares of block weights skipped and of neurons ruled out, so far.
        self.skipped = np.zeros((len(settings), 2))
        tokens = sum(len(window) - len(window) // 2 for window in windows)
        neurons = sum(spec.neurons.count for spec in config.layer_specs if spec.neurons)
        self._whole = tokens * np.array([config.block_weights, max(1, neurons)], float)

    def advance(
        self, index: int, source: LayerWeights, packed: LayerWeights, wanted: Collection[str] = ()
    ) -> Recording:
        """Returns the source's pass, with the inputs that are `wanted`."""
        config = self._model.config
        for skipped, (setting, states) in zip(self.skipped, self._levels.items(), strict=True):
            if setting in self._prompts:
                layer = Layer(self._cpu, config, index, packed, setting if config.masked else 0)
                caches = new_states(layer, self._windows)
                self._prompts[setting].advance(layer, caches)
            layer = Layer(self._cpu, config, index, packed, setting)
            states.advance(layer, caches)
            skipped += (layer.tally.skipped, layer.tally.ruled_out) / self._whole
        if self._hot:
            self._hot.advance(Layer(self._cpu, config, index, with_hot_rows(packed)))
        return record(self._model, index, source, self._source, wanted)

    def truths(self) -> Iterator[Truth]:
        """The source's predictions for each window, after the last layer."""
        config, outer = self._model.config, self._model.outer()

        def logits(hidden: np.ndarray, rows: slice) -> np.ndarray:
            return head_of(config, with_head_rows(outer, rows)).logits(hidden)

        for index, window in enumerate(self._windows):
            hidden = self._source.of(index)[len(window) // 2 :]
            parts = in_threads(partial(logits, hidden), vocabulary_slices(config, len(hidden)))
            yield Truth(window, np.hstack(list(parts)))

    def scoring(self) -> Scoring:
        """After the last layer. Its models are the source, each setting, and any with hot rows."""
        models = [self._source, *self._levels.values(), *([self._hot] if self._hot else [])]
        # Each window's second half is scored, but for the last token, which has no successor.
        successors = [window[len(window) // 2 + 1 :] for window in self._windows]
        hidden = [
            np.concatenate([states.of(i)[-len(s) - 1 : -1] for i, s in enumerate(successors)])
            for states in models
        ]
        return Scoring(self._model.config, np.array(hidden), np.concatenate(successors).astype(int))


def qualities(
    settings: Sequence[float],
    names: Mapping[float, float | None],
    scores: Sequence[Score],
    skipped: np.ndarray,
) -> list[Quality]:
    """Of each setting that `names` gives a sparsity. `skipped` is a `LevelMeter`'s."""
    levels = []
    for setting, name in names.items():
        index = settings.index(setting)
        weights, neurons = skipped[index].tolist()
        sparsity = round(weights, 3) if name is None else name
        levels.append(scores[index].quality(sparsity, weights, setting, neurons))
    return levels
