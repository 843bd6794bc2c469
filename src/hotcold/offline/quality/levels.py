"""Each sparsity level's quality, measured on the real kernels a layer at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from hotcold.backends.cpu import CpuBackend
from hotcold.formats.manifest import Quality
from hotcold.model.head import Head
from hotcold.model.layer import Layer
from hotcold.offline.profiling.layerwise import States, new_states, source_head
from hotcold.offline.profiling.profile import Recording, record
from hotcold.offline.quality.score import Score, Truth
from hotcold.offline.quantizing.neurons import with_hot_rows
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.weights import LayerWeights, OuterWeights
from hotcold.sources.protocol import SourceModel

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
        self._skipped, self._ruled_out = dict.fromkeys(settings, 0), dict.fromkeys(settings, 0)

    def advance(
        self, index: int, source: LayerWeights, packed: LayerWeights, wanted: Collection[str] = ()
    ) -> Recording:
        """Returns the source's pass, with the inputs that are `wanted`."""
        config = self._model.config
        for setting, states in self._levels.items():
            if setting in self._prompts:
                layer = Layer(self._cpu, config, index, packed, setting if config.masked else 0)
                caches = new_states(layer, self._windows)
                self._prompts[setting].advance(layer, caches)
            layer = Layer(self._cpu, config, index, packed, setting)
            states.advance(layer, caches)
            self._skipped[setting] += layer.tally.skipped
            self._ruled_out[setting] += layer.tally.ruled_out
        if self._hot:
            self._hot.advance(Layer(self._cpu, config, index, with_hot_rows(packed)))
        return record(self._model, index, source, self._source, wanted)

    def truths(self) -> Iterator[Truth]:
        """The source's predictions for each window, after the last layer."""
        head = source_head(self._model)
        for index, window in enumerate(self._windows):
            yield Truth(window, head.logits(self._source.of(index)[len(window) // 2 :]))

    def finish(
        self, names: Mapping[float, float | None], outer: OuterWeights
    ) -> tuple[list[Quality], float | None]:
        """The quality of each setting that `names` gives a sparsity, and the KL with hot rows.

        `outer` has the head, which is complete only after the last layer.
        """
        config = self._model.config
        head = Head(self._cpu, config, outer)
        scores, hot = {setting: Score() for setting in names}, Score()
        for index, truth in enumerate(self.truths()):
            for setting, score in scores.items():
                score.add(truth, head.logits(self._levels[setting].of(index)))
            if self._hot:
                hot.add(truth, head.logits(self._hot.of(index)[-len(truth.logits) :]))
        tokens = sum(len(window) - len(window) // 2 for window in self._windows)
        all_neurons = sum(spec.neurons.count for spec in config.layer_specs if spec.neurons)
        levels = []
        for setting, score in scores.items():
            skipped, name = self._skipped[setting] / tokens / config.block_weights, names[setting]
            neurons = self._ruled_out[setting] / tokens / max(1, all_neurons)
            sparsity = round(skipped, 3) if name is None else name
            levels.append(
                score.quality(sparsity, setting=setting, skipped=skipped, neurons=neurons)
            )
        return levels, hot.quality().kl if self._hot else None
