"""Writes the packed file a layer at a time, so that memory follows one layer, not the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from hotcold.formats.container import replacing
from hotcold.formats.manifest import Manifest, Prediction
from hotcold.formats.packed_writer import PackedWriter
from hotcold.offline.calibrate import Calibration
from hotcold.offline.quality.auto import TokenTime, choose_level, interpolates
from hotcold.offline.quality.levels import FEW_LEVELS, LEVELS, LevelMeter
from hotcold.offline.quantizing.directions import fit_directions
from hotcold.offline.quantizing.quantize import quantize_outer
from hotcold.offline.selectors.recall import observe
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.weights import SETTINGS
from hotcold.progress import Advance, progress
from hotcold.rows.widths import table_bits
from hotcold.sources.protocol import SourceModel, StoredModel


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
    calibration: Calibration, path: Path, manifest: Manifest, check: Sequence[Window], quiet: bool
) -> None:
    """Measures each level on `check`, if it has any windows."""
    model, cpu, states = calibration.model, calibration.cpu, calibration.states
    config, recipe, by_neuron = model.config, manifest.recipe, calibration.selectors.neurons
    with _writing(model, path, f"Preparing {model.source.name}", quiet) as (writer, advance):
        outer = quantize_outer(model, recipe, cpu.threads)
        writer.add_outer(outer)
        settings, meter = _settings(manifest, by_neuron), None
        if check:
            meter = LevelMeter(
                model, outer, check, cpu.threads, settings, hot=bool(recipe.hot_weights)
            )
        shares, time = np.zeros(len(SETTINGS)), TokenTime()
        predictions: list[Prediction | None] = [None] * config.layers
        advance()
        for index, spec in enumerate(config.layer_specs):
            source = model.weights(index)
            weights, skipped, order = calibration.pack(index, source)
            writer.add_layer(index, weights)
            shares += skipped / config.block_weights
            time.add_layer(spec, weights)
            predictor = weights.neurons and weights.neurons.predictor
            if meter and predictor and spec.neurons:
                seen = meter.advance(index, source, weights, calibration.ffn_inputs)
                found = observe(cpu, spec.neurons, source, order, predictor, seen, seen.later)
                predictions[index] = found.assess(predictor)
            elif meter:
                meter.advance(index, source, weights)
            del source, weights  # before the next layer is read
            advance()
        if table_bits(recipe.bits) < 8 and not isinstance(model, StoredModel):
            hidden = states.hidden[states.positions > 0]
            if directions := fit_directions(
                cpu, outer, model.outer().head, config.norm_eps, hidden
            ):
                writer.add_directions(directions)
                outer = replace(outer, directions=directions)
        manifest = replace(manifest, profiled_tokens=len(states.hidden))
        if meter:
            levels, hot_kl = meter.finish(_sparsities(settings, shares), outer)
            manifest = replace(
                manifest,
                levels=tuple(levels),
                shares=tuple(shares.round(6).tolist()),
                predictions=tuple(predictions) if any(predictions) else (),
                hot_kl=hot_kl,
            )
            if not by_neuron:
                time.add_head(outer)
                manifest = replace(manifest, auto=choose_level(manifest, time))
        writer.finish(manifest)
        advance()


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


@contextmanager
def _writing(
    model: SourceModel, path: Path, title: str, quiet: bool
) -> Iterator[tuple[PackedWriter, Advance]]:
    steps = model.config.layers + 2
    with replacing(path) as file, progress(title, steps, quiet) as advance:
        writer = PackedWriter(file, model.config.layers)
        writer.add_tokenizer(model.tokenizer_files)
        yield writer, advance
