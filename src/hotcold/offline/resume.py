"""What a `prepare` that is under way keeps beside its file, so that another can go on."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.checksums import verify
from hotcold.formats.container import replacing, storing
from hotcold.formats.tensor_writer import PAGE, TensorWriter
from hotcold.formats.tensorfile import TensorFile
from hotcold.formats.unfinished import Unfinished
from hotcold.system import in_use

Arrays = Mapping[str, np.ndarray]
_VERSION = 2  # of what is kept; results of another, or of another release, are made again


class Saved(NamedTuple):
    facts: Any  # whatever JSON can hold
    arrays: Arrays


class Resume:
    """The caller holds the lock of the file."""

    def __init__(self, unfinished: Unfinished, settings: object) -> None:
        """The results depend on the source, its revision and `settings`. Any others are deleted."""
        self._unfinished = unfinished
        work = _VERSION, version("hotcold"), unfinished.source, unfinished.revision, settings
        self.folder = unfinished.folder / _key(work)
        for other in unfinished.folder.glob("*"):
            if other != self.folder and other.is_dir():
                in_use.discard_folder(other)

    @property
    def target(self) -> Path:
        """The file that the work is for, which errors name."""
        return self._unfinished.path

    def within(self, work: object) -> Self:
        """For the results that also depend on `work`."""
        inner = copy(self)
        inner.folder = self.folder / _key(work)
        return inner

    def note_share(self, share: float) -> None:
        """Of the work that is done, for `list`."""
        replace(self._unfinished, share=share).record()

    def path(self, name: str) -> Path:
        """Where to write a file that goes when the work is done."""
        with storing(self.target):
            self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def save(self, name: str, facts: Any, arrays: Arrays | None = None) -> None:
        """In place of what was saved under this name, which stays if this is interrupted."""
        arrays = {key: np.ascontiguousarray(array) for key, array in (arrays or {}).items()}
        kinds = {key: (array.dtype.str, array.shape) for key, array in arrays.items()}
        metadata = {"facts": json.dumps(facts), "kinds": json.dumps(kinds)}
        room = PAGE + 3 * sum(map(len, metadata.values())) + 256 * len(arrays)
        with replacing(self.path(name), named=self.target) as file:
            writer = TensorWriter(file, room)
            for key, array in arrays.items():
                writer.add(key, array.reshape(-1).view(np.uint8))
            writer.finish(metadata)

    def load(self, name: str) -> Saved | None:
        """None unless it was saved, and is still whole."""
        with suppress(ModelError, LookupError, ValueError):
            verify(file := TensorFile(self.folder / name))
            arrays = {
                key: file.array(key).view(kind).reshape(shape).copy()
                for key, (kind, shape) in json.loads(file.metadata["kinds"]).items()
            }
            return Saved(json.loads(file.metadata["facts"]), arrays)
        return None

    def kept(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        """What an earlier attempt kept under this name, or else what `make` gives."""
        if saved := self.load(name):
            return saved.arrays
        self.save(name, None, arrays := make())
        return {key: np.ascontiguousarray(array) for key, array in arrays.items()}

    def clear(self) -> None:
        in_use.discard_folder(self.folder)


def _key(work: object) -> str:
    return hashlib.sha256(os.fsencode(repr(work))).hexdigest()[:16]
