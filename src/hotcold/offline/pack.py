"""Writes the packed file a layer at a time, so that memory follows one layer, not the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from hotcold.formats.container import replacing
from hotcold.formats.manifest import Manifest, Prediction
from hotcold.formats.packed import PackedWriter
from hotcold.offline.calibrate import Calibration
from hotcold.offline.quality.auto import TokenTime, choose_level
from hotcold.offline.quality.levels import LEVELS, MIXED_LEVELS, LevelMeter
from hotcold.offline.quantizing.quantize import quantize_outer
from hotcold.offline.quantizing.sketch import fit_sketch
from hotcold.offline.selectors import recall
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.weights import SETTINGS
from hotcold.progress import Advance, progress
from hotcold.sources.protocol import SourceModel, StoredModel

_SURVEY_STEP = 0.25  # of the time that packing a layer takes


def import_stored(model: StoredModel, path: Path, manifest: Manifest, quiet: bool) -> None:
    """With no calibration, and so with no measured quality."""
    with _writing(model, path, f"Importing {model.source.name}", quiet) as (writer, advance):
        writer.add_outer(model.stored_outer())
        advance()
        for index in range(model.config.layers):
            writer.add_layer(index, model.stored(index))
            advance()
        writer.finish(manifest)
        advance()


def pack_calibrated(
    model: SourceModel,
    path: Path,
    manifest: Manifest,
    calibration: Calibration,
    check: Sequence[Window],
    quiet: bool,
) -> None:
    """Measures each level on `check`, if it has any windows."""
    config, recipe, cpu = model.config, manifest.recipe, calibration.cpu
    title, extra = f"Preparing {model.source.name}", _SURVEY_STEP * calibration.survey_steps
    with _writing(model, path, title, quiet, extra) as (writer, advance):
        if isinstance(model, StoredModel):
            outer = model.stored_outer()
        else:
            outer = quantize_outer(model, recipe)
        writer.add_outer(outer)
        calibration.survey(lambda: advance(_SURVEY_STEP))
        settings, meter = _settings(manifest, calibration.by_neuron), None
        if check:
            meter = LevelMeter(model, outer, check, cpu.threads, settings, bool(recipe.hot_weights))
        shares, time = np.zeros(len(SETTINGS)), TokenTime()
        predictions: list[Prediction | None] = [None] * config.layers
        advance()
        for index, spec in enumerate(config.layer_specs):
            source = model.weights(index)
            weights, skipped, order = calibration.pack(index, source)
            writer.add_layer(index, weights)
            shares += skipped * spec.weights / config.block_weights
            time.add_layer(spec, weights)
            predictor = weights.neurons and weights.neurons.predictor
            if meter:
                seen = meter.advance(
                    index, source, weights, calibration.ffn_inputs if predictor else ()
                )
                if predictor and spec.neurons:
                    outcomes = recall.observe(
                        cpu, spec.neurons, source, order, predictor, seen, seen.later
                    )
                    predictions[index] = recall.assess(spec.neurons, outcomes, predictor)
            del source, weights  # before the next layer is read
            advance()
        if sketch := fit_sketch(cpu, outer, config.norm_eps, calibration.hidden()):
            writer.add_sketch(sketch)
        manifest = replace(manifest, profiled_tokens=calibration.tokens)
        if meter:
            levels, hot_kl = meter.finish(_sparsities(settings, shares))
            manifest = replace(
                manifest,
                levels=tuple(levels),
                shares=tuple(shares.round(6).tolist()),
                predictions=tuple(predictions) if any(predictions) else (),
                hot_kl=hot_kl,
            )
            if not calibration.by_neuron:
                time.add_head(replace(outer, sketch=sketch))
                manifest = replace(manifest, auto=choose_level(manifest, time))
        writer.finish(manifest)
        advance()


def _settings(manifest: Manifest, by_neuron: bool) -> list[float]:
    """Those to measure. The lowest above 0 has a model's own predictors, and little else."""
    if manifest.recipe.weights == "mixed" and not manifest.config.routed:
        return list(MIXED_LEVELS)
    lowest = [float(SETTINGS[1])] if manifest.own_predictors else [0.1] * by_neuron
    # Many 8-bit rows lose their low bits along with the first rows skipped.
    finer = [0.1, 0.15] if 5 <= manifest.recipe.bits <= 8 else []
    return sorted({*LEVELS, *lowest, *finer})


def _sparsities(settings: Sequence[float], shares: np.ndarray) -> dict[float, float]:
    """The share that each setting skips, without those that skip no more than a lower one."""
    named: dict[float, float] = {}
    for setting in settings:
        sparsity = round(float(np.interp(setting, SETTINGS, shares)), 3) if setting else 0.0
        if sparsity > max(named.values(), default=-1):
            named[setting] = sparsity
    return named


@contextmanager
def _writing(
    model: SourceModel, path: Path, title: str, quiet: bool, extra_steps: float = 0
) -> Iterator[tuple[PackedWriter, Advance]]:
    steps = model.config.layers + 2 + extra_steps
    with replacing(path) as file, progress(title, steps, quiet) as advance:
        writer = PackedWriter(file, model.config.layers)
        writer.add_tokenizer(model.tokenizer_files)
        yield writer, advance
