"""The weights of a model that does not fit: each is in RAM, cached, streamed, or read by row.

All of them are read into memory of our own, and none through the file's mapping. The page cache
therefore holds no second copy, and the system cannot evict what must stay.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile
from hotcold.formats.tensor_writer import PAGE
from hotcold.parts.common.operators import Handle
from hotcold.parts.common.weights import DiskExperts, Expert, Experts, LayerWeights, OuterWeights
from hotcold.weights.budget import Tiers
from hotcold.weights.contents import Contents
from hotcold.weights.disk_rows import DiskRows, with_ngrams_on_disk
from hotcold.weights.expert_cache import ExpertCache
from hotcold.weights.filler import Filler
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
        self.tiers, self._packed, self._contents = tiers, with_ngrams_on_disk(packed), contents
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
            stored = contents.experts[layer]
            slot[stored.unit_bytes :: PAGE] = 0  # or it would grow unseen, for a larger expert
            return load_expert(reader.expert(stored, number, slot))

        shape = packed.config.layers, packed.config.ffn_units if contents.experts else 0
        self.cache = ExpertCache(reader.disk, load, tiers.slots, tiers.sizes.expert, shape)
        self.filler = Filler(self.cache, reader.disk)
        weakref.finalize(self, self.filler.stop)  # which also runs at exit
        self._at_start = 0  # bytes read
        self._counts = np.zeros(shape, np.float32)  # of the layers that `layers` has given

    def tokenizer_files(self) -> dict[str, bytes]:
        return self._packed.with_arrays(self._array).tokenizer_files()

    def outer(self) -> OuterWeights:
        return self._packed.with_arrays(self._array).outer()

    def layers(self) -> Iterator[LayerWeights]:
        """A streamed layer's arrays hold its weights until the next layer is asked for."""
        for index, layer in enumerate(self._packed.with_arrays(self._array).layers()):
            if layer.experts:
                if layer.counts is not None:
                    self._counts[index] = layer.counts
                stored = self._contents.experts[index]
                read = partial(self._reader.expert, stored)
                elsewhere = partial(self.cache.popularity.count_elsewhere, index)
                each = DiskExperts(len(stored), read, partial(self.cache.fetch, index), elsewhere)
                layer = replace(layer, experts=Experts(each))
            if index in self.tiers.tables:
                tables = {
                    name: DiskRows.of(rows, f"layers.{index}.{name}", self._reader)
                    for name, rows in layer.tables.items()
                }
                layer = replace(layer, tables=tables)
            yield layer

    def fill(self, profile: Profile, on_gpu: np.ndarray | None) -> None:
        """Begins to read the experts that `profile` counts most often, in the background. `on_gpu`
        is (layers, experts) bool. Traffic counts from here, and leaves those reads out."""
        self._at_start = self._reader.disk.bytes_read
        if self._contents.experts:
            wanted = np.zeros(profile.counts.shape, bool)
            for index, stored in self._contents.experts.items():
                wanted[index, : len(stored)] = True
            if on_gpu is not None:
                wanted &= ~on_gpu
            self.cache.expect(profile.counts / max(profile.tokens, 1), wanted)
            self.filler.wake()

    def traffic(self) -> Traffic:
        """Running totals. Any thread may ask."""
        counted = self.cache if self._contents.experts else self.stream
        return Traffic(self._reader.disk.bytes_read - self._at_start, counted.hits, counted.misses)

    def own_profile(self) -> Profile:
        """The packed file's counts of experts, once the model is built from `layers`."""
        return Profile(self._counts, self._packed.manifest.profiled_tokens)

    def _array(self, name: str) -> np.ndarray:
        if name in self._pinned:
            return self._pinned[name]
        if (layer := self._streamed.get(name)) is not None:
            place = self._contents.layers[layer].places[name]
            return self._reader.tensor(name, self.stream.fetch(layer), place)
        return self._packed.file.array(name)  # a view, which no step on the CPU reads
