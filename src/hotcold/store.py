"""The user's cache of packed files, keyed by source, revision and settings.

A file that someone else published may claim any source. So it lies apart, in a folder that is named
after its repository, and is known only by that.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, replace
from pathlib import Path, PurePath
from urllib.parse import quote, unquote

from hotcold.errors import ModelError, StorageError
from hotcold.formats.container import locked, sweep
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.formats.packed import SUFFIX, PackedFile
from hotcold.formats.unfinished import Unfinished
from hotcold.system import in_use
from hotcold.system.paths import (
    cache_folder,
    is_same,
    is_storable,
    lexists,
    real_path,
    recorded_path,
    user_path,
)

_REVISION = 12  # characters of a revision in a file's name
_DEFAULT = "default"  # in a file's name, in place of its size
_PUBLISHED = "published"  # likewise, and the folder of such files
_ENCODERS = "encoders"  # a folder beside that of the packed files
_HOT_EXPERTS = "hot-experts"  # likewise
_EARLIER_DEFAULT = Recipe("mixed", 0, "quick", None)  # whose bits followed from the source
_FIRST_DEFAULT = Recipe("q4", 4.25, "quick", None)  # of version 1, and later of a ReLU model


def folder() -> Path:
    if home := os.environ.get("HOTCOLD_HOME"):
        return user_path(home).absolute() / "models"
    return cache_folder() / "models"


def last_name(source: str) -> str:
    """Of a repository, or of a path, which another system may have recorded."""
    return (recorded_path(source) or PurePath(source)).name


def short_name(source: str) -> str:
    source = re.sub(r"^([\w.-]+/[\w.-]+)@[^:]+", r"\1", source)  # a branch may be refs/pr/1
    name = re.sub(r"[^\w.-]+", "_", last_name(source), flags=re.ASCII).strip(".-")[:64]
    return name if is_storable(f"{name}-") else f"_{name}"  # on Windows, aux.x- is a device


def _key(*facts: object) -> str:
    return hashlib.sha256(os.fsencode(repr(facts))).hexdigest()[:8]


def path_for(source: str, revision: str, recipe: Recipe, default: bool) -> Path:
    """`default` says that this is the recipe of a `prepare` without settings. That depends on the
    source and the machine, so the name records it for `find`, which opens neither."""
    size = f"q{recipe.bits:g}" if recipe.weights == "trellis" else recipe.weights
    key = _key(source, *astuple(recipe))
    words = short_name(source), _DEFAULT if default else size, key, revision[:_REVISION]
    return folder() / f"{'-'.join(words)}{SUFFIX}"


def published_path(repository: str, file: str) -> Path:
    """`repository` is owner/name[@REVISION]. The file's name is a stranger's, so it is hashed."""
    name = f"{short_name(repository)}-{_PUBLISHED}-{_key(repository, file)}{SUFFIX}"
    return _published_folder(repository) / name


def _published_folder(repository: str) -> Path:
    return folder() / _PUBLISHED / quote(repository, safe="@")


def _repository_and_file(source: str) -> tuple[str, str]:
    """Of REPOSITORY[:FILE]. The colon in a path parts nothing."""
    repository, _, file = source.partition(":")
    return (source, "") if recorded_path(source) else (repository, file)


def encoder_path(repository: str) -> Path:
    """The folder for a copy of an embedding model on the Hub."""
    return folder().parent / _ENCODERS / quote(repository, safe="@")


def hot_experts_path(packed: Path) -> Path:
    """Where the picks of a mixture's own traffic are kept. It follows from the path alone, so it
    is found when that file is damaged, new or gone."""
    real = real_path(packed)
    name = f"{short_name(name_of(real))}-{_key(os.path.normcase(str(real)))}.profile"
    return folder().parent / _HOT_EXPERTS / name


def forget_hot_experts(packed: Path) -> None:
    if lexists(path := hot_experts_path(packed)):
        with _deleting(path):
            in_use.delete(path)


def encoders() -> dict[str, Path]:
    """The complete copies, by repository. An unfinished one has a + in its name."""
    found = sorted((folder().parent / _ENCODERS).glob("*%2F*"))
    return {unquote(path.name): path for path in found if path.is_dir() and "+" not in path.name}


def origin(path: Path) -> str | None:
    """The repository that a file in the cache was fetched from. None for any other file."""
    parent = real_path(path.parent)
    is_published = parent.parent == real_path(folder() / _PUBLISHED)
    return unquote(parent.name) if is_published else None


def source_of(packed: PackedFile) -> str:
    """The name by which the cache knows its model."""
    return origin(packed.path) or packed.manifest.source


def find_published(source: str) -> list[PackedFile]:
    """The readable files that were fetched from this REPOSITORY[:FILE]."""
    found = []
    for path in paths():
        if _is_from(path, source):
            with suppress(ModelError):
                found.append(PackedFile(path, check=False))
    return found


def _is_from(path: Path, source: str) -> bool:
    repository, file = _repository_and_file(source)
    if file:
        return path == published_path(repository, file)
    # Where capitals do not matter, owner/name has the folder that Owner/Name was given.
    return bool(origin(path)) and is_same(path.parent, _published_folder(repository))


def find(source: str, revision: str | None = None, bits: float | None = None) -> PackedFile | None:
    """A readable file that was prepared here from this source, at any given revision and size.

    One with default settings comes first, so that trying others does not change what a model's
    name runs. Next comes one that is not outdated, and then the one that was prepared last.
    """
    found = []
    for path in _files_in(folder()):
        if path.name.startswith(f"{short_name(source)}-"):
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
    named_so = packed.path.name.startswith(f"{short_name(packed.manifest.source)}-{_DEFAULT}-")
    return named_so or replace(recipe, bits=0) == _EARLIER_DEFAULT


def stored_bits(packed: PackedFile) -> float | None:
    """The mean over its block weights. None for a model that was imported as it is."""
    if is_imported(packed.manifest):
        return None
    return round(_published_bits(packed) or packed.manifest.recipe.bits, 2)


def is_outdated(packed: PackedFile) -> bool:
    """Whether an earlier release quantized it, so that preparing it again would improve it."""
    weights = packed.manifest.recipe.weights
    earlier = packed.version < 3 or weights in ("mixed", "q4")
    return earlier and not (
        weights == "f16" or is_imported(packed.manifest) or _published_bits(packed)
    )


def is_imported(manifest: Manifest) -> bool:
    """Whether its rows were copied from the source as they are."""
    return manifest.own_predictors and not manifest.profiled_tokens


def _published_bits(packed: PackedFile) -> float | None:
    """Those of its source's own rows, if it keeps them whatever the recipe says."""
    neurons = packed.manifest.own_predictors and next(packed.layers()).neurons
    if neurons and (rows := neurons.gate.rows).published:
        return 8 * rows.nbytes / (rows.count * rows.length)
    return None


def _folders() -> list[Path]:
    return [folder(), *sorted(folder().glob(f"{_PUBLISHED}/*"))]


def _files_in(place: Path) -> list[Path]:
    return sorted(path for path in place.glob(f"*{SUFFIX}") if path.is_file())


def paths() -> list[Path]:
    return [path for place in _folders() for path in _files_in(place)]


def unfinished() -> list[Unfinished]:
    return [work for place in _folders() for work in Unfinished.all_in(place)]


def begun(source: str, output: Path | None) -> list[Unfinished]:
    """The work that preparing this source into `output`, or else the cache, could go on with."""
    works = unfinished() if output is None else [Unfinished.of(output)]
    return [work for work in works if _is_of(work, source)]


def _is_of(work: Unfinished, source: str) -> bool:
    """The download of a published file records REPOSITORY:FILE, and is its repository's too."""
    repository, file = _repository_and_file(work.source)
    return source == work.source or (source == repository and file.lower().endswith(SUFFIX))


def name_of(path: Path) -> str:
    """As `hotcold list` shows it."""
    return path.name.removesuffix(SUFFIX)


def named(name: str, among: Collection[Path]) -> Path | None:
    """The one that has this name, or the only one that begins with it."""
    found = [path for path in among if name_of(path) == name]
    if name and not found:
        found = [path for path in among if name_of(path).casefold().startswith(name.casefold())]
    if len(found) > 1:
        raise ModelError(f"{name} could be {' or '.join(map(name_of, found))}")
    return found[0] if found else None


def matching(model: str) -> list[Path]:
    """The cached files, finished or not, that have this name or path, or are of this source.

    Failing those, a path elsewhere that has unfinished work, or the one that `named` finds.
    """
    given = user_path(model)
    # A source that is a linked file is recorded under the link's name.
    in_place = real_path(given.parent) / given.name
    spellings = {model, str(real_path(given)), str(in_place)}
    works = unfinished()
    cached = sorted({*paths(), *(work.path for work in works)})
    found = {work.path for work in works if any(_is_of(work, each) for each in spellings)}
    folded = set(map(os.path.normcase, spellings))
    found.update(path for path in cached if folded & _names(path) or _is_from(path, model))
    if found:
        return sorted(found)
    if given.name and os.path.isdir(Unfinished(given).folder):  # noqa: PTH112
        return [in_place]
    begins_so = None if lexists(model) else named(model, cached)
    return [begins_so] if begins_so else []


def _names(path: Path) -> set[str]:
    names = {name_of(path), str(real_path(path))}
    with suppress(ModelError):  # a file that cannot be read can still be removed
        names.add(source_of(PackedFile(path, check=False)))
    return set(map(os.path.normcase, names))  # on Windows, capitals do not matter


def is_cached(path: Path) -> bool:
    """Whether a file at this path would be one of `paths`."""
    return real_path(path.parent) == real_path(folder()) or bool(origin(path))


def delete(doomed: Collection[Path]) -> None:
    """Their unfinished work, and the files that are in the cache with what was found hot in them.
    Nothing if one is in use."""
    with ExitStack() as locks:
        for path in doomed:
            locks.enter_context(removing(path))
            with _deleting(path):
                if is_cached(path):
                    in_use.check_unused(path)
        for path in doomed:
            with _deleting(path):
                if is_cached(path):
                    forget_hot_experts(path)
                    in_use.delete(path)
            (work := Unfinished(path)).remove()
            if lexists(work.folder):
                raise StorageError(f"cannot remove all of {work.folder}")


def delete_encoder(copy: Path) -> None:
    """It loses its name first, so that a file in use cannot leave half a model under it."""
    doomed = copy.with_name(f"{copy.name}+removed")
    with _deleting(copy):
        in_use.delete_folder(doomed)
        in_use.rename_folder(copy, doomed)
        in_use.delete_folder(doomed)


@contextmanager
def _deleting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot remove {path}: {error.strerror or error}") from error


@contextmanager
def removing(path: Path) -> Iterator[None]:
    """Holds its lock, without waiting for it."""

    def refuse() -> None:
        raise StorageError(f"cannot remove {name_of(path)}: another process is writing it")

    try:
        with locked(path, refuse):
            yield
    finally:
        tidy(path)


def tidy(path: Path) -> None:
    """Removes what killed writers left beside it, and the folders of published files once empty."""
    sweep(path.parent)
    if origin(path):
        with suppress(OSError):
            path.parent.rmdir()
            path.parent.parent.rmdir()
