"""The user's cache of packed files, keyed by source, revision and settings."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path

from hotcold.errors import ModelError, StorageError
from hotcold.formats.container import resume_folder, sweep
from hotcold.formats.manifest import Recipe
from hotcold.formats.packed import SUFFIX, PackedFile

_REVISION = 12  # characters of a revision in a file's name
_DEFAULT = "default"  # in a file's name, in place of its size
_EARLIER_DEFAULT = Recipe("mixed", 0, "quick", None)  # whose bits followed from the source
_FIRST_DEFAULT = Recipe("q4", 4.25, "quick", None)  # of version 1, and later of a ReLU model


def folder() -> Path:
    if home := os.environ.get("HOTCOLD_HOME"):
        # pathlib's expanduser raises for an unknown user.
        return Path(os.path.expanduser(home)).absolute() / "models"  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hotcold" / "models"


def _short_name(source: str) -> str:
    return re.sub(r"[^\w.-]+", "_", Path(source).name, flags=re.ASCII).strip(".-")[:64]


def path_for(source: str, revision: str, recipe: Recipe, default: bool) -> Path:
    """`default` says that this is the recipe of a `prepare` without settings. That depends on the
    source and the machine, so the name records it for `find`, which opens neither."""
    size = f"q{recipe.bits:g}" if recipe.weights == "trellis" else recipe.weights
    key = hashlib.sha256(os.fsencode(repr((source, *astuple(recipe))))).hexdigest()[:8]
    words = _short_name(source), _DEFAULT if default else size, key, revision[:_REVISION]
    return folder() / f"{'-'.join(words)}{SUFFIX}"


def find(source: str, revision: str | None = None, bits: float | None = None) -> PackedFile | None:
    """A readable file of this source, and of this revision and size if they are given.

    One with default settings comes first, so that trying others does not change what a model's
    name runs. Next comes one that is not outdated, and then the one that was prepared last.
    """
    found = []
    for path in paths():
        if path.name.startswith(f"{_short_name(source)}-"):
            with suppress(ModelError, OSError):
                packed = PackedFile(path, check=False)
                manifest = packed.manifest
                same = manifest.source == source and revision in (None, manifest.revision)
                if same and (bits is None or bits == stored_bits(packed)):
                    rank = is_default(packed), not is_outdated(packed), path.stat().st_mtime_ns
                    found.append((rank, packed))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def is_default(packed: PackedFile) -> bool:
    """Whether a `prepare` without settings, of any release, made this file in the cache."""
    recipe = packed.manifest.recipe
    if recipe == _FIRST_DEFAULT:
        return packed.version == 1 or any(layer.neurons for layer in packed.layers())
    named_so = packed.path.name.startswith(f"{_short_name(packed.manifest.source)}-{_DEFAULT}-")
    return named_so or replace(recipe, bits=0) == _EARLIER_DEFAULT


def stored_bits(packed: PackedFile) -> float | None:
    """The mean over its block weights. None for a model that was imported as it is."""
    if _is_imported(packed):
        return None
    return round(_published_bits(packed) or packed.manifest.recipe.bits, 2)


def is_outdated(packed: PackedFile) -> bool:
    """Whether an earlier release quantized it, so that preparing it again would improve it."""
    weights = packed.manifest.recipe.weights
    earlier = packed.version < 3 or weights in ("mixed", "q4")
    return earlier and not (weights == "f16" or _is_imported(packed) or _published_bits(packed))


def _is_imported(packed: PackedFile) -> bool:
    return packed.manifest.own_predictors and not packed.manifest.profiled_tokens


def _published_bits(packed: PackedFile) -> float | None:
    """Those of its source's own rows, if it keeps them whatever the recipe says."""
    neurons = packed.manifest.own_predictors and next(packed.layers()).neurons
    if neurons and (rows := neurons.gate.rows).published:
        return 8 * rows.nbytes / (rows.count * rows.length)
    return None


def paths() -> list[Path]:
    return sorted(path for path in folder().glob(f"*{SUFFIX}") if path.is_file())


def named(name: str) -> Path | None:
    """The file that `hotcold list` shows under this name, or the only one that begins with it."""
    found = [path for path in paths() if path.stem == name]
    if name and not found:
        found = [path for path in paths() if path.stem.casefold().startswith(name.casefold())]
    if len(found) > 1:
        raise ModelError(f"{name} could be {' or '.join(path.stem for path in found)}")
    return found[0] if found else None


def matching(model: str) -> list[Path]:
    """The cached files that have this name or path, or that were made from this source. Failing
    those, the one that `named` finds."""
    spellings = {model, os.path.realpath(os.path.expanduser(model))}  # noqa: PTH111
    found = []
    for path in paths():
        names = {path.stem, str(path.resolve())}
        with suppress(ModelError):  # a file that cannot be read can still be removed
            names.add(PackedFile(path, check=False).manifest.source)
        if spellings & names:
            found.append(path)
    if not found and not os.path.lexists(model) and (begun := named(model)):
        return [begun]
    return found


def delete(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)  # needs no lock, since a writer only ever renames onto it
    except OSError as error:
        raise StorageError(f"cannot remove {path}: {error.strerror}") from error
    shutil.rmtree(resume_folder(path), ignore_errors=True)
    sweep(path.parent)
