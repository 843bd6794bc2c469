"""From a checkpoint to a packed file: profile, fit, quantize and measure, a layer at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from hotcold.checkpoint.reader import Checkpoint
from hotcold.checkpoint.source import Source
from hotcold.errors import InputError, ModelError
from hotcold.formats.container import locked, replacing
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.formats.packed import SUFFIX, PackedFile, PackedWriter
from hotcold.formats.weights import SETTINGS
from hotcold.offline import corpus
from hotcold.offline.layerwise import States
from hotcold.offline.levels import LevelMeter
from hotcold.offline.profile import profile_layer
from hotcold.offline.quantize import quantize_layer, quantize_outer
from hotcold.offline.thresholds import fit_thresholds
from hotcold.progress import progress, say
from hotcold.text.tokenizer import Tokenizer


def ensure_packed(
    source: Source, path: Path, recipe: Recipe, texts: Sequence[str], threads: int, quiet: bool
) -> None:
    """Writes `path`, unless it already holds this source and recipe."""
    checkpoint = Checkpoint(source)
    _refuse_to_overwrite(path)

    def waiting() -> None:
        if not quiet:
            say(f"Waiting for another process that is writing {path}")

    with locked(path, waiting):
        if not _holds(path, source, recipe):
            # Overflow surfaces as an error about the logits, not as a stream of warnings.
            with threadpool_limits(threads, "blas"), np.errstate(all="ignore"):
                _pack(checkpoint, path, recipe, texts, threads, quiet)


def _refuse_to_overwrite(path: Path) -> None:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder: name the file to write")
        if path.exists() and path.suffix != SUFFIX:
            PackedFile(path, check=False)
    except ModelError:
        raise InputError(f"{path} exists and is not a packed model: name another file") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _holds(path: Path, source: Source, recipe: Recipe) -> bool:
    try:
        held = PackedFile(path).manifest
    except ModelError:
        return False
    return (held.source, held.revision, held.recipe) == (source.name, source.revision, recipe)


def _pack(
    checkpoint: Checkpoint,
    path: Path,
    recipe: Recipe,
    texts: Sequence[str],
    threads: int,
    quiet: bool,
) -> None:
    config, source = checkpoint.config, checkpoint.source
    tokenizer = Tokenizer(checkpoint.tokenizer_files)
    fit, check = corpus.calibration(texts, tokenizer, config.context, recipe.effort)
    title = f"Preparing {source.name}"
    with replacing(path) as file, progress(title, config.layers + 2, quiet) as advance:
        writer = PackedWriter(file, config.layers)
        writer.add_tokenizer(checkpoint.tokenizer_files)
        outer = quantize_outer(checkpoint, recipe)
        writer.add_outer(outer)
        states = States(config, checkpoint.outer(), fit)
        meter = LevelMeter(checkpoint, outer, check, threads)
        advance()
        for index in range(config.layers):
            original = checkpoint.weights(index)
            profiles = profile_layer(config, index, original, states)
            packed = quantize_layer(original, profiles, fit_thresholds(config, profiles), recipe)
            writer.add_layer(index, packed)
            meter.advance(index, original, packed)
            del original, profiles, packed  # before the next layer is read
            advance()
        writer.finish(
            Manifest(
                source.name,
                source.revision,
                recipe,
                config,
                meter.finish(),
                tuple(SETTINGS.tolist()),
            )
        )
        advance()
