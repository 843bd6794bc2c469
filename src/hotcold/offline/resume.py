"""Slow results of a `prepare` that is under way, kept beside its file until it has finished."""

import hashlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from hotcold.formats.container import replacing, resume_folder, storing

Arrays = Mapping[str, np.ndarray]
_VERSION = 1  # of what is kept; results of another are made again


class Resume:
    def __init__(self, path: Path, work: object) -> None:
        """`work` describes everything that the results depend on. The caller holds the lock."""
        self._root = resume_folder(path)
        key = hashlib.sha256(os.fsencode(repr((_VERSION, work)))).hexdigest()[:16]
        self._folder = self._root / key

    def path(self, name: str) -> Path:
        """Where to write a file that goes when the work is done."""
        with storing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def kept(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        """What an earlier attempt kept under this name, or else what `make` gives."""
        path = self.path(f"{name}.safetensors")
        try:
            return load_file(path)
        except (OSError, SafetensorError):
            arrays = {key: np.ascontiguousarray(array) for key, array in make().items()}
        with replacing(path) as file:
            file.write(save(arrays))
        return arrays

    def clear(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
