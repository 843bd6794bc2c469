"""Reads a checkpoint a layer at a time, under the same names for every family."""

from dataclasses import replace

import numpy as np

from hotcold.checkpoint import families, files
from hotcold.checkpoint.layout import Parts
from hotcold.checkpoint.settings import Settings, read_bytes
from hotcold.checkpoint.source import Source
from hotcold.config import SITES, ModelConfig
from hotcold.errors import ModelError
from hotcold.formats.rows import Rows
from hotcold.formats.tensorfile import TensorFile
from hotcold.formats.weights import LayerWeights, Norm, OuterWeights, Predictor, Site

_FLOATS = ("float32", "float16", "bfloat16")


class Checkpoint:
    """A source model. Opening checks every name, shape and type, so that work fails early."""

    def __init__(self, source: Source) -> None:
        self.source = source
        folder, present = source.folder, files.list_folder(source.folder)
        files.require_config(source.name, present)
        self._layout = layout = families.describe(Settings.read(folder / files.CONFIG))
        self._holders = self._open(files.weight_files(source.name, present, folder))
        self.tokenizer_files = {
            name: read_bytes(folder / name) for name in files.TOKENIZER_FILES if name in present
        }

        # A tied matrix may be stored under either name, or under both.
        tables = [layout.embedding, layout.head]
        if layout.config.tied_head:
            tables = [name for name in tables if name in self._holders] or tables
        self._check(tables)
        self._embedding, self._head = self._array(tables[0]), self._array(tables[-1])
        # Like transformers, believe two different matrices over a config that calls them one.
        tied = layout.config.tied_head and (len(tables) == 1 or _same(self._embedding, self._head))

        ends = set(layout.config.end_tokens)
        if files.GENERATION_CONFIG in present:
            ends.update(
                Settings.read(folder / files.GENERATION_CONFIG).several("eos_token_id", int)
            )
        end_tokens = tuple(sorted(end for end in ends if 0 <= end < layout.config.vocab_size))
        self.config: ModelConfig = replace(layout.config, tied_head=tied, end_tokens=end_tokens)

    def outer(self) -> OuterWeights:
        embedding = Rows("plain", self.config.width, self.embedding())
        head = embedding if self.config.tied_head else Rows("plain", self.config.width, self.head())
        return OuterWeights(embedding, Norm(self.final_norm()), head)

    def weights(self, layer: int) -> LayerWeights:
        arrays = self.layer(layer)
        sites = {s: Site.unquantized(arrays[f"{s}.weight"], arrays.get(f"{s}.bias")) for s in SITES}
        return LayerWeights(Norm(arrays["attention_norm"]), Norm(arrays["ffn_norm"]), sites)

    def predictor(self, layer: int) -> Predictor | None:
        return None

    def embedding(self) -> np.ndarray:
        """(vocab, width): a read-only view in the stored type."""
        return self._embedding

    def head(self) -> np.ndarray:
        """(vocab, width): a read-only view in the stored type; the embedding itself if tied."""
        return self._embedding if self.config.tied_head else self._head

    def final_norm(self) -> np.ndarray:
        """(width,), float32."""
        return self._stack({self._layout.final_norm: (self.config.width,)})

    def layer(self, index: int) -> dict[str, np.ndarray]:
        """Fresh float32 arrays, which the caller may change.

        The names are `attention_norm`, `ffn_norm` and, for each site, `<site>.weight` of shape
        (outputs, inputs) and `<site>.bias` if the model has one.
        """
        if not 0 <= index < self.config.layers:
            raise IndexError(f"no layer {index} in a model of {self.config.layers}")
        return {name: self._stack(parts) for name, parts in self._layout.layer_parts(index).items()}

    def _open(self, shards: list[str]) -> dict[str, TensorFile]:
        """The file that holds each tensor."""
        holders: dict[str, TensorFile] = {}
        for shard in shards:
            file = TensorFile(self.source.folder / shard)
            for name in file.names:
                if name.endswith(self._layout.unused):
                    continue
                if holders.setdefault(name, file) is not file:
                    raise ModelError(f"{name!r} is in both {holders[name].path} and {shard}")
        return holders

    def _check(self, tables: list[str]) -> None:
        layout, config = self._layout, self._layout.config
        unknown = set(self._holders)

        def expect(parts: Parts) -> None:
            for name, shape in parts.items():
                array = self._array(name)
                where = f"{self._holders[name].path}: {name!r}"
                if array.dtype.name not in _FLOATS:
                    raise ModelError(f"{where} is {array.dtype}, not one of {', '.join(_FLOATS)}")
                if array.shape != shape:
                    raise ModelError(f"{where} has shape {array.shape}; the config implies {shape}")
                unknown.remove(name)

        expect(dict.fromkeys(tables, (config.vocab_size, config.width)))
        expect({layout.final_norm: (config.width,)})
        for index in range(config.layers):
            for parts in layout.layer_parts(index).values():
                expect(parts)
        if unknown:  # leaving them out would run a different model
            more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise ModelError(
                f"{self.source.name} has weights that are not supported or that its config "
                f"does not account for: {min(unknown)!r}{more}"
            )

    def _array(self, name: str) -> np.ndarray:
        if name not in self._holders:
            raise ModelError(f"{self.source.name} is missing the tensor {name!r}")
        return self._holders[name].array(name)

    def _stack(self, parts: Parts) -> np.ndarray:
        """Convert the parts to float32 straight into one new array."""
        arrays = [self._array(name) for name in parts]
        stacked = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), np.float32)
        start = 0
        for name, array in zip(parts, arrays, strict=True):
            rows = stacked[start : start + len(array)]
            rows[:] = array
            # The extremes show any NaN or infinity without a mask as large as the matrix.
            if not np.isfinite([rows.min(), rows.max()]).all():
                raise ModelError(f"{self._holders[name].path}: {name!r} holds NaN or infinity")
            start += len(array)
        return stacked


def _same(first: np.ndarray, second: np.ndarray, rows: int = 1024) -> bool:
    """Compared in blocks, to need little memory and to stop at the first difference."""
    blocks = (slice(start, start + rows) for start in range(0, len(first), rows))
    return all(np.array_equal(first[block], second[block]) for block in blocks)
