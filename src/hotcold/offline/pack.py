"""What goes into a packed file, a layer at a time, so that memory follows one layer."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import numpy as np

from hotcold.formats.manifest import Manifest, Prediction
from hotcold.formats.packed_writer import PackedWriter
from hotcold.offline.calibrate import Calibration, Selectors
from hotcold.offline.ngrams import NGramPacking
from hotcold.offline.profiling.layerwise import States
from hotcold.offline.quality.auto import TokenTime, choose_level, interpolates
from hotcold.offline.quality.levels import FEW_LEVELS, LEVELS, LevelMeter, qualities
from hotcold.offline.resume import Resume, Saved
from hotcold.offline.selectors.recall import observe
from hotcold.offline.steps import Step
from hotcold.offline.tables import Tables
from hotcold.offline.text.windows import Texts
from hotcold.parts.common.weights import SETTINGS
from hotcold.sources.protocol import SourceModel, StoredModel
from hotcold.sources.ranges import Extent


class Import:
    """A `Packing` with no calibration, and so with no measured quality."""

    shared: Sequence[Extent] = ()

    def __init__(self, model: StoredModel, manifest: Manifest) -> None:
        self._model, self._manifest = model, manifest
        self.steps: Sequence[Step] = _layer_steps(model, self._pack_layer)

    def begin(self, done: int, saved: Saved | None) -> None:
        pass  # no step needs anything of an earlier one

    def saved(self) -> Saved:
        return Saved(None, {})

    def finish(self, writer: PackedWriter) -> Manifest:
        writer.add_outer(self._model.stored_outer())
        return self._manifest

    def _pack_layer(self, index: int, writer: PackedWriter) -> None:
        writer.add_layer(index, self._model.stored(index))


class CalibratedPacking:
    """A `Packing` that measures each level on the texts' `check`, if that has any windows."""

    def __init__(
        self,
        model: SourceModel,
        manifest: Manifest,
        selectors: Selectors,
        texts: Texts,
        threads: int,
        resume: Resume,
    ) -> None:
        self._model, self._manifest, self._selectors = model, manifest, selectors
        self._texts, self._threads, self._resume = texts, threads, resume
        self._settings = _settings(manifest, selectors.neurons)
        self._tables = Tables(model, manifest.recipe, sum(map(len, texts.check)) // 2, resume)
        windows, bits = [window for text in texts for window in text], manifest.recipe.bits
        self._ngrams = {
            index: NGramPacking(model, index, bits, windows, resume)
            for index, spec in enumerate(model.config.layer_specs)
            if spec.ngrams
        }
        steps = [step for table in self._ngrams.values() for step in table.steps()]
        steps += _layer_steps(model, self._pack_layer)
        self._last_layer_step = len(steps)
        self.steps: Sequence[Step] = steps + self._tables.steps()
        self.shared: Sequence[Extent] = self._tables.reads(texts.tokens())
        # These two last until the last layer is packed.
        self._calibration: Calibration | None = None
        self._meter: LevelMeter | None = None
        self._shares, self._time = np.zeros(len(SETTINGS)), TokenTime()
        self._predictions: list[Prediction | None] = [None] * model.config.layers
        self._skipped = np.zeros((len(self._settings), 2))  # the meter's, which outlast it

    def begin(self, done: int, saved: Saved | None) -> None:
        if done < self._last_layer_step:
            self._begin_layers()
        if saved:
            self._restore(saved)

    def saved(self) -> Saved:
        arrays = {"shares": self._shares, "time": self._time.seconds, "skipped": self._skipped}
        facts: dict[str, Any] = {"predictions": [p and astuple(p) for p in self._predictions]}
        if self._calibration:
            facts["budget"] = self._calibration.budget
            for number, states in enumerate(self._carried()):
                arrays |= {f"{number}.{name}": array for name, array in states.saved().items()}
        else:
            arrays |= self._tables.saved()
        return Saved(facts, arrays)

    def finish(self, writer: PackedWriter) -> Manifest:
        outer = self._tables.finish(writer)
        manifest = replace(self._manifest, profiled_tokens=sum(map(len, self._texts.fit)))
        if not (scoring := self._tables.scoring):
            return manifest
        names = _sparsities(self._settings, self._shares)
        _, *scores = scoring.scores()
        levels = qualities(self._settings, names, scores, self._skipped)
        manifest = replace(
            manifest,
            levels=tuple(levels),
            shares=tuple(self._shares.round(6).tolist()),
            predictions=tuple(self._predictions) if any(self._predictions) else (),
            hot_kl=scores[-1].quality().kl if manifest.recipe.hot_weights else None,
        )
        if self._selectors.neurons:
            return manifest
        self._time.add_head(outer)
        return replace(manifest, auto=choose_level(manifest, self._time))

    def _begin_layers(self) -> None:
        model, recipe, texts = self._model, self._manifest.recipe, self._texts
        self._calibration = Calibration(
            model,
            recipe,
            self._selectors,
            texts.fit,
            generated=texts.generated,
            threads=self._threads,
            resume=self._resume,
        )
        if texts.check:
            outer, hot = self._tables.for_embedding(), bool(recipe.hot_weights)
            self._meter = LevelMeter(model, outer, texts.check, self._threads, self._settings, hot)
            self._skipped = self._meter.skipped

    def _carried(self) -> list[States]:
        """The hidden states that go from layer to layer."""
        assert self._calibration
        return [*self._calibration.carried, *(self._meter.carried if self._meter else ())]

    def _restore(self, saved: Saved) -> None:
        facts, arrays = saved
        self._shares[:], self._time.seconds[:] = arrays["shares"], arrays["time"]
        self._skipped[:] = arrays["skipped"]
        self._predictions = [each and Prediction(*each) for each in facts["predictions"]]
        if not self._calibration:
            self._tables.restore(arrays)
            return
        self._calibration.budget = facts["budget"]
        for number, states in enumerate(self._carried()):
            own = (name for name in arrays if name.startswith(f"{number}."))
            states.restore({name.partition(".")[2]: arrays[name] for name in own})

    def _pack_layer(self, index: int, writer: PackedWriter) -> None:
        calibration, meter, config = self._calibration, self._meter, self._model.config
        assert calibration
        spec, source = config.layer_specs[index], self._model.weights(index)
        exact, rounded = self._ngrams[index].for_calibration() if spec.ngrams else (None, None)
        source = replace(source, ngrams=exact)
        weights, skipped, order = calibration.pack(index, source)
        weights = replace(weights, ngrams=rounded)
        writer.add_layer(index, weights)
        self._shares += skipped / config.block_weights
        self._time.add_layer(spec, weights)
        predictor = weights.neurons and weights.neurons.predictor
        if meter and predictor and spec.neurons:
            seen = meter.advance(index, source, weights, calibration.ffn_inputs)
            cpu = calibration.cpu
            found = observe(cpu, spec.neurons, source, order, predictor, seen, seen.later)
            self._predictions[index] = found.assess(predictor)
        elif meter:
            meter.advance(index, source, weights)
        if index == config.layers - 1:
            states = calibration.states
            self._tables.begin(
                states.last[states.positions > 0], meter.scoring() if meter else None
            )
            self._calibration = self._meter = None


def _layer_steps(model: SourceModel, pack: Callable[[int, PackedWriter], None]) -> list[Step]:
    return [
        Step(partial(pack, index), model.inventory.layer(index), spec.stored_weights)
        for index, spec in enumerate(model.config.layer_specs)
    ]


def _settings(manifest: Manifest, by_neuron: bool) -> list[float]:
    """Those to measure. The lowest above 0 has a model's own predictors, and little else."""
    if interpolates(manifest) and not by_neuron:
        return list(FEW_LEVELS)
    settings = set(LEVELS)
    if by_neuron:
        settings.add(float(SETTINGS[1]) if manifest.own_predictors else 0.1)
    # Many 8-bit rows lose their low bits along with the first rows skipped.
    if 5 <= manifest.recipe.bits <= 8:
        settings |= {0.1, 0.15}
    return sorted(settings)


def _sparsities(settings: Sequence[float], shares: np.ndarray) -> dict[float, float]:
    """The share that each setting skips, without those that skip no more than a lower one."""
    named: dict[float, float] = {}
    for setting in settings:
        sparsity = round(float(np.interp(setting, SETTINGS, shares)), 3) if setting else 0.0
        if sparsity > max(named.values(), default=-1):
            named[setting] = sparsity
    return named
