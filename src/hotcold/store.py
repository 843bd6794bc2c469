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


def folder() -> Path:
    if home := os.environ.get("HOTCOLD_HOME"):
        # pathlib's expanduser raises for an unknown user.
        return Path(os.path.expanduser(home)).absolute() / "models"  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hotcold" / "models"


def _stem(source: str, recipe: Recipe) -> str:
    name = re.sub(r"[^\w.-]+", "_", Path(source).name, flags=re.ASCII).strip(".-")[:64]
    if recipe.weights == "mixed":  # its bits follow from the source, which a look-up does not open
        recipe = replace(recipe, bits=0)
    key = repr((source, *astuple(recipe)))
    return f"{name}-{recipe.weights}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"


def path_for(source: str, revision: str, recipe: Recipe) -> Path:
    return folder() / f"{_stem(source, recipe)}-{revision[:_REVISION]}{SUFFIX}"


def find(source: str, recipe: Recipe, revision: str | None = None) -> Path | None:
    """The file of this revision, or without one, of the revision that was prepared last."""
    if revision is not None:
        path = path_for(source, revision, recipe)
        return path if path.exists() else None
    stem = _stem(source, recipe)
    revisions = (path for path in paths() if path.name.startswith(f"{stem}-"))
    return max(revisions, key=lambda path: path.stat().st_mtime_ns, default=None)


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
