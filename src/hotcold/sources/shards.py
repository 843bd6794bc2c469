"""A checkpoint's tensors by name, whichever files hold them."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from hotcold.errors import ModelError
from hotcold.sources import files, fp8
from hotcold.sources.hub import Folder
from hotcold.sources.layout import Layout
from hotcold.sources.pickles import PickleFile, is_pickle
from hotcold.sources.ranges import AnyArray, Index, Sliced, finite_values, slices
from hotcold.sources.safetensors_file import SafetensorsFile
from hotcold.sources.stored import Shape
from hotcold.system.workers import for_each

_HEADERS_AT_ONCE = 8  # a large model has a hundred files, and each is a round trip away
FLOATS = ("float32", "float16", "bfloat16")
_SHARD = re.compile(r"\.shard_\d+\.")
_QUANTIZED = (".qweight", ".weight_packed", ".SCB", ".absmax")


class Shards:
    """Keeps count of the tensors that have been expected, so that none is passed over."""

    def __init__(self, model: str, folder: Folder, names: Sequence[str], layout: Layout) -> None:
        self._model, self._block = model, layout.scale_block
        unused = re.compile("|".join([*layout.unused, fp8.OTHER_SCALES]))
        self._holders: dict[str, SafetensorsFile | PickleFile] = {}
        for shard, file in zip(names, _open_all(folder, names), strict=True):
            path = file.path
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
            self._scale_block(name)
            self._unexpected.discard(self._scale_name(name))

    def expect_no_more(self) -> None:
        if unknown := self._unexpected:  # leaving them out would run a different model
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise ModelError(
                f"{self._model} has weights that are not supported or that its config "
                f"does not account for: {min(unknown)!r}{more}"
            )

    def view(self, name: str) -> AnyArray:
        """Read-only, in the stored type."""
        if name not in self._holders:
            raise ModelError(f"{self._model} is missing the tensor {name!r}")
        return self._holders[name].array(name)

    def views(self) -> dict[str, AnyArray]:
        return {name: self.view(name) for name in self._holders}

    def matrix(self, name: str) -> AnyArray | Sliced:
        """A view, unless the matrix is in FP8 and has to be decoded."""
        array = self.view(name)
        return self.table(name) if array.dtype.name in fp8.TYPES else array

    def table(self, name: str) -> Sliced:
        return Sliced(self.view(name).shape, partial(self._rows, name, None))

    def stack(self, *names: str, index: int | None = None) -> np.ndarray:
        """Converts the tensors, or one matrix of each, to float32 straight into one new array."""
        shapes = [self.view(name).shape[0 if index is None else 1 :] for name in names]
        counts = [shape[0] for shape in shapes]
        stacked = np.empty((sum(counts), *shapes[0][1:]), np.float32)
        outs = np.split(stacked, np.cumsum(counts[:-1], dtype=int))
        parts = [
            (name, index, rows, out[rows])
            for name, out in zip(names, outs, strict=True)
            for rows in slices(out.shape)
        ]
        for_each(lambda part: self._rows(*part), parts)
        return stacked

    def _rows(
        self, name: str, index: int | None, rows: Index, out: np.ndarray | None = None
    ) -> np.ndarray:
        """In float32, of the tensor or of its matrix `index`."""
        array = self.view(name) if index is None else self.view(name)[index]
        scales = self.view(self._scale_name(name)) if array.dtype.name in fp8.TYPES else None

        def read() -> np.ndarray:
            stored = array[rows]
            values = np.empty(stored.shape, np.float32) if out is None else out
            if scales is not None:
                grid = fp8.grid_of(scales, self.view(name).shape, index)
                numbers = np.arange(*rows.indices(len(array))) if isinstance(rows, slice) else rows
                fp8.decode(stored, numbers, grid, self._scale_block(name), out=values)
            else:
                values[:] = stored
            return values

        if (values := finite_values(read, array, rows, scales)) is None:
            raise ModelError(f"{self._where(name)} holds NaN or infinity")
        return values

    def _scale_name(self, name: str) -> str:
        owners = name, _SHARD.sub(".", name)  # the shards of a table may share its one scale
        names = (owner + suffix for owner in owners for suffix in fp8.SCALE_SUFFIXES)
        return max(names, key=self.__contains__)

    def _scale_block(self, name: str) -> fp8.Block:
        """What each scale of a tensor in FP8 covers."""
        shape, scale_name = self.view(name).shape, self._scale_name(name)
        if len(shape) < 2:
            raise ModelError(f"{self._where(name)} is in FP8, which only a matrix may be")
        scales, where = self.view(scale_name), self._where(scale_name)
        if scales.dtype.name not in FLOATS:
            raise ModelError(f"{where} is {scales.dtype}, not one of {', '.join(FLOATS)}")
        grid = fp8.grid_shape(scales.shape, shape)
        if grid is None or not (block := fp8.fitting_block(shape, grid, self._block)):
            raise ModelError(f"{where} has shape {scales.shape}, which does not fit {shape}")
        return block

    def _where(self, name: str) -> str:
        return f"{self._holders[name].path}: {name!r}"


def _open_all(folder: Folder, names: Sequence[str]) -> Sequence[SafetensorsFile | PickleFile]:
    if any(map(is_pickle, names)):
        return [(PickleFile if is_pickle(n) else SafetensorsFile)(folder / n) for n in names]
    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        return list(pool.map(SafetensorsFile, [folder / name for name in names]))
