"""A checkpoint's tensors by name, whichever files hold them."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hotcold.errors import ModelError
from hotcold.formats.tensorfile import TensorFile
from hotcold.sources import files, fp8
from hotcold.sources.layout import Layout
from hotcold.sources.pickles import PickleFile
from hotcold.sources.stored import Shape

FLOATS = ("float32", "float16", "bfloat16")
_QUANTIZED = (".qweight", ".weight_packed", ".SCB", ".absmax")


class Shards:
    """Keeps count of the tensors that have been expected, so that none is passed over."""

    def __init__(self, model: str, folder: Path, names: Iterable[str], layout: Layout) -> None:
        self._model, self._block = model, layout.scale_block
        unused = re.compile("|".join([*layout.unused, fp8.OTHER_SCALES]))
        self._holders: dict[str, TensorFile | PickleFile] = {}
        for shard in names:
            path = folder / shard
            file = PickleFile(path) if path.suffix == ".bin" else TensorFile(path)
            for name in file.names:
                if unused.search(name):
                    continue
                if name.endswith(_QUANTIZED):
                    raise ModelError(f"{path} is already quantized ({name!r}): {files.UNQUANTIZED}")
                if self._holders.setdefault(name, file) is not file:
                    raise ModelError(f"{name!r} is in both {self._holders[name].path} and {shard}")
        self._unexpected = set(self._holders)

    def __contains__(self, name: str) -> bool:
        return name in self._holders

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._holders)

    def expect(
        self, name: str, shape: Shape, types: tuple[str, ...] = (*FLOATS, *fp8.TYPES)
    ) -> None:
        array, where = self.view(name), self._where(name)
        if array.dtype.name not in types:
            if self._scale_name(name) in self:
                raise ModelError(f"{where} is quantized to {array.dtype}: {files.UNQUANTIZED}")
            raise ModelError(f"{where} is {array.dtype}, not one of {', '.join(types)}")
        if array.shape != shape:
            raise ModelError(f"{where} has shape {array.shape}; the config implies {shape}")
        self._unexpected.discard(name)
        if array.dtype.name in fp8.TYPES:
            self._scales(name)
            self._unexpected.discard(self._scale_name(name))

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

    def matrix(self, name: str) -> np.ndarray:
        """A view, unless the matrix is in FP8 and has to be decoded."""
        array = self.view(name)
        return self.stack(name) if array.dtype.name in fp8.TYPES else array

    def stack(self, *names: str, index: int | None = None) -> np.ndarray:
        """Converts the tensors, or one matrix of each, to float32 straight into one new array."""
        arrays = [self.view(name) if index is None else self.view(name)[index] for name in names]
        stacked = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), np.float32)
        start = 0
        for name, array in zip(names, arrays, strict=True):
            rows = stacked[start : start + len(array)]
            if array.dtype.name in fp8.TYPES:
                grid, block = self._scales(name)
                fp8.decode(array, grid if index is None else grid[index], block, out=rows)
            else:
                rows[:] = array
            # The extremes show any NaN or infinity without a mask as large as the matrix.
            if not np.isfinite([rows.min(), rows.max()]).all():
                raise ModelError(f"{self._where(name)} holds NaN or infinity")
            start += len(array)
        return stacked

    def _scale_name(self, name: str) -> str:
        return max((name + suffix for suffix in fp8.SCALE_SUFFIXES), key=self.__contains__)

    def _scales(self, name: str) -> tuple[np.ndarray, fp8.Block]:
        """Those of a tensor in FP8, and the block that each covers."""
        shape, scale_name = self.view(name).shape, self._scale_name(name)
        if len(shape) < 2:
            raise ModelError(f"{self._where(name)} is in FP8, which only a matrix may be")
        scales, where = self.view(scale_name), self._where(scale_name)
        if scales.dtype.name not in FLOATS:
            raise ModelError(f"{where} is {scales.dtype}, not one of {', '.join(FLOATS)}")
        grid = fp8.scale_grid(scales, shape)
        if grid is None or not (block := fp8.fitting_block(shape, grid.shape, self._block)):
            raise ModelError(f"{where} has shape {scales.shape}, which does not fit {shape}")
        return grid, block

    def _where(self, name: str) -> str:
        return f"{self._holders[name].path}: {name!r}"
