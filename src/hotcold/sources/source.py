"""Turns what a user calls a model into a folder of files and a revision."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hotcold.errors import InputError, ModelError
from hotcold.formats.tensorfile import map_file
from hotcold.sources import families, files, hub, pickles
from hotcold.sources.gguf import names
from hotcold.sources.gguf.header import MAGICS
from hotcold.sources.settings import Settings
from hotcold.text.settings import CONFIG, PROCESSOR_TEMPLATE

_NAME = r"\w([\w.-]{0,94}\w)?"
_FILE_SUFFIXES = (".hotcold", ".safetensors", ".gguf", ".bin", ".json")


@dataclass(frozen=True)
class Source:
    """A checkpoint on this machine. The revision changes whenever its files do."""

    name: str  # a Hub id or an absolute path
    revision: str
    folder: Path
    gguf: tuple[str, ...] = ()  # if it is a GGUF model: its parts, as paths within the folder


def is_hub_id(model: str) -> bool:
    """Whether `model` has the form owner/name, or owner/name:FILE, and is no path.

    Makes no request.
    """
    repo, colon, wanted = model.partition(":")
    return (
        re.fullmatch(f"{_NAME}/{_NAME}", repo, re.ASCII) is not None
        and not ("--" in repo or ".." in repo)  # the Hub allows neither
        and bool(wanted if colon else not repo.lower().endswith(_FILE_SUFFIXES))  # a mistyped path
        and not os.path.lexists(model)
    )


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Find a folder or a GGUF file, or download a Hub id at a branch, tag or commit."""
    if isinstance(model, str) and is_hub_id(model):
        repo, _, wanted = model.partition(":")
        folder, parts = hub.download(repo, revision, partial(_fetch, wanted=wanted))
        return Source(model, folder.name, folder, parts)
    path = existing(model)
    if revision is not None:
        raise InputError(f"{model} is a path: only a model on the Hub has revisions")
    if not path.is_dir():
        if not _is_gguf(path):
            advice = f"give the folder that holds {files.CONFIG} and the weights"
            raise ModelError(f"{path} is not a GGUF file: {advice}")
        return _local_gguf(path, path)
    present = files.list_folder(path)
    if names.holds_only_gguf(present):
        first, *others = (found := names.models(present)).values()
        if others:
            raise ModelError(f"{path} has several GGUF files: give {names.listed(found.values())}")
        return _local_gguf(path, path / first)
    files.require_config(str(path), present)
    weights = files.weight_files(str(path), present, path)
    used = [*files.small_files(present), *weights]
    has_both = {CONFIG, PROCESSOR_TEMPLATE} <= set(used)
    if has_both and Settings.read(path / CONFIG).values.get("chat_template"):
        used.remove(PROCESSOR_TEMPLATE)  # it has no say, so it is no part of the revision
    return Source(str(path), fingerprint(path, used), path)


def existing(location: str | os.PathLike[str]) -> Path:
    """An absolute path. A linked file keeps its place, for the sake of the files beside it."""
    path = Path(os.path.expanduser(location))  # noqa: PTH111 (pathlib's raises for an unknown user)
    try:
        if not path.exists():
            raise ModelError(f"{path} does not exist, and is not a Hugging Face id (owner/name)")
        return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    except OSError as error:
        raise ModelError(f"{location} cannot be read: {error.strerror}") from error


def fingerprint(folder: Path, used: Iterable[str]) -> str:
    """A hash of names, sizes and times: hashing the weights would slow every start."""
    try:
        stats = {name: (folder / name).stat() for name in sorted(used)}
    except OSError as error:
        raise ModelError(f"{error.filename} cannot be read: {error.strerror}") from error
    facts = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _is_gguf(path: Path) -> bool:
    """By name or by content: some programs keep their files under a hash."""
    if names.is_gguf(path.name):
        return True
    with map_file(path) as data:
        return data[:4] in MAGICS


def _local_gguf(given: Path, file: Path) -> Source:
    folder = file.parent
    present = files.list_folder(folder)
    if (counts := folder / names.COUNTS).is_dir():
        present.update(f"{names.COUNTS}/{name}" for name in files.list_folder(counts))
    parts = names.parts(str(folder), present, file.name)
    revision = fingerprint(folder, [*parts, *names.count_files(present, file.name)])
    return Source(str(given), revision, folder, parts)


def _fetch(repository: hub.Repository, wanted: str) -> tuple[str, ...]:
    """Returns the GGUF parts, if any. Weights come last: with them, a snapshot has all else."""
    repo, present = repository.name, repository.present
    if wanted or names.holds_only_gguf(present):
        parts = names.parts(repo, present, names.choose(repo, present, wanted))
        counts = names.count_files(present, parts[0])
        for part in filter(repository.lacks, parts):
            # Deferred, because the gguf package takes a third of a second to import.
            from hotcold.sources.gguf.preview import refuse_by_header

            peek = partial(repository.peek, part)
            refuse_by_header(f"{repo}/{part}", peek, repository.architecture)
        repository.fetch([*counts, *parts])
        return parts
    files.require_config(repo, present)
    folder = repository.fetch([files.CONFIG])
    families.describe(Settings.read(folder / files.CONFIG, f"{repo}/{files.CONFIG}"))
    repository.fetch(files.small_files(present))
    weights = files.weight_files(repo, present, folder)
    if weights[0].endswith(".bin"):
        pickles.require_torch(repo)
    repository.fetch(weights)
    return ()
