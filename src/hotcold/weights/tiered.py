"""The weights of a model that does not fit: each is in RAM, cached, streamed, or read by row.

All of them are read into memory of our own, and none through the file's mapping. The page cache
therefore holds no second copy, and the system cannot evict what must stay.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile
from hotcold.parts.common.operators import Handle
from hotcold.parts.common.weights import DiskExperts, Expert, Experts, LayerWeights, OuterWeights
from hotcold.weights.budget import Tiers
from hotcold.weights.contents import Contents
from hotcold.weights.disk_rows import DiskRows
from hotcold.weights.expert_cache import ExpertCache
from hotcold.weights.layer_stream import LayerStream
from hotcold.weights.reader import Reader


class Traffic(NamedTuple):
    bytes: int = 0  # read from disk
    hits: int = 0  # experts, or a dense model's layers, that steps found in RAM
    misses: int = 0

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def hit_rate(self) -> float:
        return self.hits / (self.hits + self.misses) if self.misses else 1.0


class WeightStore:
    def __init__(
        self,
        packed: PackedFile,
        contents: Contents,
        tiers: Tiers,
        load_expert: Callable[[Expert], Handle],
        passing: Collection[int] = (),
    ) -> None:
        """`load_expert` makes an expert ready for the kernels. The `passing` layers go to a GPU,
        and take RAM only while they are loaded."""
        self.tiers, self._packed, self._contents = tiers, packed, contents
        self._reader = reader = Reader(packed.file)
        self.stream = LayerStream(reader.disk, contents.layers, tiers.streamed, passing)
        self._pinned = reader.block(contents.outer)
        self._streamed: dict[str, int] = {}  # each tensor's layer
        for index, block in contents.layers.items():
            if index in self.stream:
                self._streamed |= dict.fromkeys(block.places, index)
            else:
                self._pinned |= reader.block(block)
        for index, block in contents.tables.items():
            if index in tiers.tables:
                for name in block.places:
                    reader.check_on_disk(name)
            else:
                self._pinned |= reader.block(block)

        def load(layer: int, number: int, slot: np.ndarray) -> Handle:
            return load_expert(reader.expert(contents.experts[layer], number, slot))

        shape = packed.config.layers, packed.config.ffn_units if contents.experts else 0
        self.cache = ExpertCache(reader.disk, load, tiers.slots, tiers.sizes.expert, shape)
        self._at_start = 0  # bytes read

    def tokenizer_files(self) -> dict[str, bytes]:
        return self._packed.with_arrays(self._array).tokenizer_files()

    def outer(self) -> OuterWeights:
        return self._packed.with_arrays(self._array).outer()

    def layers(self) -> Iterator[LayerWeights]:
        """A streamed layer's arrays hold its weights until the next layer is asked for."""
        for index, layer in enumerate(self._packed.with_arrays(self._array).layers()):
            if layer.experts:
                stored = self._contents.experts[index]
                read = partial(self._reader.expert, stored)
                each = DiskExperts(len(stored), read, partial(self.cache.fetch, index))
                layer = replace(layer, experts=Experts(each))
            if index in self.tiers.tables:
                tables = {
                    name: DiskRows.of(rows, f"layers.{index}.{name}", self._reader)
                    for name, rows in layer.tables.items()
                }
                layer = replace(layer, tables=tables)
            yield layer

    def fill(self, profile: Profile | None, on_gpu: np.ndarray | None) -> Iterator[None]:
        """Reads the experts that `profile`, or else the file's own, counts most often, and yields
        for each. `on_gpu` is (layers, experts) bool. Traffic counts from the end of this."""
        if self._contents.experts:
            profile = profile or self._own_profile()
            wanted = np.zeros(profile.counts.shape, bool)
            for index, stored in self._contents.experts.items():
                wanted[index, : len(stored)] = True
            if on_gpu is not None:
                wanted &= ~on_gpu
            yield from self.cache.fill(profile.counts / max(profile.tokens, 1), wanted)
        self._at_start = self._reader.disk.bytes_read

    def traffic(self) -> Traffic:
        """Running totals. Any thread may ask."""
        counted = self.cache if self._contents.experts else self.stream
        return Traffic(self._reader.disk.bytes_read - self._at_start, counted.hits, counted.misses)

    def _own_profile(self) -> Profile:
        unknown = np.zeros(self._packed.config.ffn_units, np.float32)
        layers = self._packed.with_arrays(self._array).layers()
        counts = [unknown if layer.counts is None else layer.counts for layer in layers]
        return Profile(np.stack(counts), self._packed.manifest.profiled_tokens)

    def _array(self, name: str) -> np.ndarray:
        if name in self._pinned:
            return self._pinned[name]
        if (layer := self._streamed.get(name)) is not None:
            place = self._contents.layers[layer].places[name]
            return self._reader.tensor(name, self.stream.fetch(layer), place)
        return self._packed.file.array(name)  # a view, which no step on the CPU reads
