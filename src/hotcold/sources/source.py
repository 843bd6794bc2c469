"""Turns what a user calls a model into a folder of files and a revision."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from hotcold.errors import InputError, ModelError, ReadError
from hotcold.formats.packed import SUFFIX
from hotcold.sources import families, files, pickles
from hotcold.sources.address import HubAddress, hub_address
from hotcold.sources.gguf import names
from hotcold.sources.gguf.header import MAGICS
from hotcold.sources.hub import Folder, HubFile, Repository
from hotcold.sources.ranges import open_bytes
from hotcold.sources.settings import Settings
from hotcold.system.paths import long_path, user_path
from hotcold.text.settings import CONFIG, PROCESSOR_TEMPLATE


@dataclass(frozen=True)
class Source:
    """A model's files, here or on the Hub. The revision changes whenever they do."""

    name: str  # a Hub id or an absolute path
    revision: str
    folder: Folder
    # These are paths within the folder.
    gguf: tuple[str, ...] = ()  # if it is a GGUF model: its parts
    shards: tuple[str, ...] = ()  # if it is a checkpoint: its files of weights
    packed: tuple[str, ...] = ()  # the packed files that a repository offers

    @property
    def has_weights(self) -> bool:
        """Whether it can be prepared. A repository may have packed files alone."""
        return bool(self.gguf or self.shards)

    @property
    def remote_weights(self) -> list[HubFile]:
        """The files of weights that are not on this machine."""
        found = (self.folder / name for name in (*self.gguf, *self.shards))
        return [file for file in found if isinstance(file, HubFile)]

    @property
    def needs_whole_download(self) -> bool:
        """Whether its weights cannot be fetched a tensor at a time."""
        remote = self.remote_weights
        return bool(remote) and (pickles.is_pickle(remote[0].name) or not remote[0].has_ranges)


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Finds a folder, a GGUF file, or a model on the Hub at a branch, tag or commit.

    Of the Hub it fetches only a config and an index.
    """
    if address := hub_address(model):
        repository = Repository(address.repo, revision or address.revision)
        try:
            return _on_hub(address, repository)
        except ModelError:
            if repository.failure:  # what is missing is only missing from the cache
                raise repository.failure from repository.failure.__cause__
            raise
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
    return Source(str(path), fingerprint(path, used), path, shards=tuple(weights))


def existing(location: str | os.PathLike[str]) -> Path:
    """An absolute path. A linked file keeps its place, for the sake of the files beside it."""
    path = user_path(location)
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
        path = long_path(error.filename)
        raise ModelError(f"{path} cannot be read: {error.strerror}") from error
    facts = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _is_gguf(path: Path) -> bool:
    """By name or by content: some programs keep their files under a hash."""
    if names.is_gguf(path.name):
        return True
    file = open_bytes(path)
    return file.read(0, min(4, file.size)).tobytes() in MAGICS


def _local_gguf(given: Path, file: Path) -> Source:
    folder = file.parent
    present = names.with_counts(folder)
    parts = names.parts(str(folder), present, file.name)
    revision = fingerprint(folder, [*parts, *names.count_files(present, file.name)])
    return Source(str(given), revision, folder, parts)


def _on_hub(address: HubAddress, repository: Repository) -> Source:
    source, wanted = Source(address.name, repository.commit, repository), address.wanted
    packed = sorted(name for name in repository.present if name.endswith(SUFFIX))
    if wanted.lower().endswith(SUFFIX):
        if wanted not in packed:
            advice = f": use {address.repo}:NAME with {names.listed(packed)}" if packed else ""
            raise ModelError(f"{address.repo} has no file {wanted!r}{advice}")
        return replace(source, packed=(wanted,))
    source = replace(source, packed=() if wanted else tuple(packed))
    try:
        return _with_weights(source, repository, wanted)
    except ModelError as error:
        if isinstance(error, ReadError) or not source.packed:
            raise
    return source


def _with_weights(source: Source, repository: Repository, wanted: str) -> Source:
    repo, present = repository.name, repository.present
    if wanted or names.holds_only_gguf(present):
        return replace(source, gguf=names.parts(repo, present, names.choose(repo, present, wanted)))
    files.require_config(repo, present)
    families.describe(Settings.read(repository / files.CONFIG, f"{repo}/{files.CONFIG}"))
    weights = files.weight_files(repo, present, repository)
    if pickles.is_pickle(weights[0]):
        pickles.require_torch(repo)
    return replace(source, shards=tuple(weights))
