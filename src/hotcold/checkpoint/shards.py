"""A checkpoint's tensors by name, whichever files hold them."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hotcold.checkpoint import files
from hotcold.checkpoint.layout import Parts
from hotcold.checkpoint.pickles import PickleFile
from hotcold.errors import ModelError
from hotcold.formats.tensorfile import TensorFile

_FLOATS = ("float32", "float16", "bfloat16")
_QUANTIZED = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".SCB", ".absmax")


class Shards:
    """Keeps count of the tensors that have been expected, so that none is passed over."""

    def __init__(self, model: str, folder: Path, names: Iterable[str], unused: str) -> None:
        self._model = model
        self._holders: dict[str, TensorFile | PickleFile] = {}
        for shard in names:
            path = folder / shard
            file = PickleFile(path) if path.suffix == ".bin" else TensorFile(path)
            for name in file.names:
                if re.search(unused, name):
                    continue
                if name.endswith(_QUANTIZED):
                    raise ModelError(f"{path} is already quantized ({name!r}): {files.UNQUANTIZED}")
                if self._holders.setdefault(name, file) is not file:
                    raise ModelError(f"{name!r} is in both {self._holders[name].path} and {shard}")
        self._unexpected = set(self._holders)

    def __contains__(self, name: str) -> bool:
        return name in self._holders

    def expect(self, parts: Parts, types: tuple[str, ...] = _FLOATS) -> None:
        for name, shape in parts.items():
            array, where = self.view(name), self._where(name)
            if array.dtype.name not in types:
                raise ModelError(f"{where} is {array.dtype}, not one of {', '.join(types)}")
            if array.shape != shape:
                raise ModelError(f"{where} has shape {array.shape}; the config implies {shape}")
            self._unexpected.discard(name)

    def expect_no_more(self) -> None:
        if unknown := self._unexpected:  # leaving them out would run a different model
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise ModelError(
                f"{self._model} has weights that are not supported or that its config "
                f"does not account for: {min(unknown)!r}{more}"
            )

    def view(self, name: str) -> np.ndarray:
        """Read-only, in the stored type."""
        if name not in self._holders:
            raise ModelError(f"{self._model} is missing the tensor {name!r}")
        return self._holders[name].array(name)

    def stack(self, *names: str, index: int | None = None) -> np.ndarray:
        """Converts the tensors, or one matrix of each, to float32 straight into one new array."""
        arrays = [self.view(name) if index is None else self.view(name)[index] for name in names]
        stacked = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), np.float32)
        start = 0
        for name, array in zip(names, arrays, strict=True):
            rows = stacked[start : start + len(array)]
            rows[:] = array
            # The extremes show any NaN or infinity without a mask as large as the matrix.
            if not np.isfinite([rows.min(), rows.max()]).all():
                raise ModelError(f"{self._where(name)} holds NaN or infinity")
            start += len(array)
        return stacked

    def _where(self, name: str) -> str:
        return f"{self._holders[name].path}: {name!r}"
