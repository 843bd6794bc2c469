"""Files written by `torch.save`. Only tensors and plain containers are ever unpickled.

PyTorch is imported late: it is slow to import, and the base install lacks it.
"""

import importlib.util
import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.tensor_header import bfloat16, lookalike
from hotcold.formats.tensorfile import map_file
from hotcold.sources.hub import File

_INSTALL = 'pip install "hotcold[train]"'


class PickleFile:
    """Named arrays, like a TensorFile. Those of a file from before PyTorch 1.6 are in memory."""

    def __init__(self, path: File) -> None:
        self.path = path
        self._tensors = load(path)
        if not isinstance(self._tensors, dict) or any(type(k) is not str for k in self._tensors):
            raise ModelError(f"{path} does not hold tensors by name")
        self.names: tuple[str, ...] = tuple(self._tensors)

    def array(self, name: str) -> np.ndarray:
        """A read-only view of one tensor."""
        if name not in self._tensors:
            raise ModelError(f"{self.path} has no tensor {name!r}")
        return as_array(self._tensors[name], f"{self.path}: {name!r}")


def is_pickle(name: str) -> bool:
    return name.endswith(".bin")


def require_torch(what: str | File) -> None:
    """Fails without importing it, so that a download can be spared."""
    if importlib.util.find_spec("torch") is None:
        raise ModelError(f"{what} is in PyTorch's format, which needs PyTorch: {_INSTALL}")


def load(path: File) -> Any:
    """Whatever the file holds, memory-mapped where its place and its format allow."""
    stored: Path | io.BytesIO
    if isinstance(path, Path):
        with map_file(path) as data:
            stored, opening = path, data[:256]
    else:
        stored = io.BytesIO(path.whole())
        opening = bytes(stored.getbuffer()[:256])
    zipped = opening.startswith(b"PK\x03\x04")
    if not zipped and not opening.startswith(b"\x80"):  # how a pickle begins
        raise ModelError(f"{path} is {lookalike(opening) or 'damaged or not a PyTorch file'}")
    require_torch(path)
    import torch

    if torch.__version__ < "2.6":  # a crafted file could get past weights_only
        raise ModelError(f"{path} is only safe to open with PyTorch 2.6 or later: {_INSTALL}")
    try:
        with warnings.catch_warnings(action="ignore"):
            mapped = zipped and isinstance(stored, Path) and _uncompressed(stored)
            return torch.load(stored, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # damage surfaces as almost any type
        if code := re.search(r"GLOBAL ([\w.]{1,200})", str(error)):
            cause = f"refers to code ({code[1]}), which is never run: save its tensors alone"
        else:
            cause = "is cut short, damaged or holds more than tensors: download or save it again"
        raise ModelError(f"{path} {cause}") from error


def as_array(tensor: object, where: str) -> np.ndarray:
    """A read-only view of a tensor that `load` gave. `where` begins any message."""
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise ModelError(f"{where} is not a tensor")
    array: np.ndarray
    try:
        # A stride of zero lets a few stored bytes pose as a matrix of any size.
        if tensor.nbytes > tensor.untyped_storage().nbytes():
            raise ModelError(f"{where} has more values than the file stores for it")
        if tensor.dtype == torch.bfloat16:
            array = tensor.detach().view(torch.int16).numpy().view(bfloat16())
        else:
            array = tensor.detach().numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{where} is not a plain tensor of a supported type") from error
    array.flags.writeable = False
    return array


def _uncompressed(path: Path) -> bool:
    """PyTorch would map the compressed bytes of an archive that was zipped again."""
    with zipfile.ZipFile(path) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
