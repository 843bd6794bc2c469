"""Turns what a user calls a model into a folder of files and a revision."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from hotcold.checkpoint import files, hub
from hotcold.errors import InputError, ModelError

_NAME = r"\w([\w.-]{0,94}\w)?"
_FILE_SUFFIXES = (".hotcold", ".safetensors", ".gguf", ".bin", ".json")


@dataclass(frozen=True)
class Source:
    """A checkpoint on this machine. The revision changes whenever its files do."""

    name: str  # a Hub id or an absolute path
    revision: str
    folder: Path


def is_hub_id(model: str) -> bool:
    """Whether `model` has the form owner/name and is no path. Makes no request."""
    return (
        re.fullmatch(f"{_NAME}/{_NAME}", model, re.ASCII) is not None
        and not ("--" in model or ".." in model)  # the Hub allows neither
        and not model.lower().endswith(_FILE_SUFFIXES)  # more likely a mistyped path
        and not os.path.lexists(model)
    )


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Source:
    """Find a folder, or download a Hub id at a branch, tag or commit."""
    if isinstance(model, str) and is_hub_id(model):
        folder = hub.download(model, revision)
        return Source(model, folder.name, folder)
    try:
        folder = _folder(Path(model))
        if revision is not None:
            raise InputError(f"{model} is a folder: only a model on the Hub has revisions")
        return Source(str(folder), _fingerprint(folder), folder)
    except OSError as error:
        raise ModelError(f"{model} cannot be read: {error.strerror}") from error


def _folder(path: Path) -> Path:
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if not path.exists():
        raise ModelError(f"{path} does not exist, and is not a Hugging Face id (owner/name)")
    if path.is_dir():
        return path.resolve()
    if path.suffix.lower() == ".gguf":
        raise ModelError(f"{path} is a GGUF file, which is not supported yet")
    raise ModelError(f"{path} is a file: give the folder that holds {files.CONFIG} and the weights")


def _fingerprint(folder: Path) -> str:
    """A hash of names, sizes and times: hashing the weights would slow every start."""
    present = files.list_folder(folder)
    files.require_config(str(folder), present)
    weights = files.weight_files(str(folder), present, folder)
    names = sorted(present.intersection([*files.SMALL_FILES, *weights]))
    stats = {name: (folder / name).stat() for name in names}
    facts = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
