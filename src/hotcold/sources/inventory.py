"""Where a source's tensors lie, by when they are needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from hotcold.sources.hub import HubFile
from hotcold.sources.ngrams import in_shards
from hotcold.sources.ranges import AnyArray, Extent, Index, StoredArray
from hotcold.sources.stored import StoredLayer


@dataclass(frozen=True)
class Inventory:
    """Only the tensors that the model uses, so none of a vision tower."""

    shared: Sequence[Extent] = ()  # needed throughout
    layers: Sequence[Sequence[Extent]] = ()
    # These are read by the row. A tied model has no head, but may store its embedding twice.
    embedding: Sequence[StoredArray] = ()
    head: Sequence[StoredArray] = ()
    ngrams: Mapping[int, Sequence[StoredArray]] = field(default_factory=dict)  # shards, by layer

    @classmethod
    def of(
        cls,
        arrays: Mapping[str, AnyArray],
        stored_layers: Sequence[StoredLayer],
        embedding: Sequence[str],
        head: Sequence[str],
    ) -> Self:
        """The last two are names."""
        stored = {name: array for name, array in arrays.items() if isinstance(array, StoredArray)}
        tables = [[stored.pop(n) for n in names if n in stored] for names in (embedding, head)]
        ngrams = {
            layer.index: [stored.pop(name) for name in layer.ngram_shards if name in stored]
            for layer in stored_layers
            if layer.ngram_shards
        }
        layers: dict[str, list[Extent]] = {layer.prefix: [] for layer in stored_layers}
        shared: list[Extent] = []
        sizes = sorted({len(prefix) for prefix in layers}, reverse=True)  # one may begin another
        for name, array in stored.items():
            prefix = next((name[:size] for size in sizes if name[:size] in layers), None)
            (layers[prefix] if prefix else shared).append(array.extent)
        by_layer = list(layers.values())
        for index in ngrams:  # any scale of the table is needed long before its layer
            shared, by_layer[index] = shared + by_layer[index], []
        return cls(shared, by_layer, tables[0], tables[1], ngrams)

    @property
    def extents(self) -> list[Extent]:
        shards = (shard for table in self.ngrams.values() for shard in table)
        tables = (table.extent for table in (*self.embedding, *self.head, *shards))
        return [*self.shared, *(extent for layer in self.layers for extent in layer), *tables]

    def layer(self, index: int) -> Sequence[Extent]:
        return self.layers[index] if self.layers else ()

    def ngram_rows(self, layer: int, rows: Index) -> list[Extent]:
        """Where these rising rows of a layer's table lie."""
        parts = in_shards(self.ngrams.get(layer, ()), rows)
        return [extent for shard, own in parts for extent in shard.extents(own)]


def rows_of(tables: Sequence[StoredArray], rows: Index) -> list[Extent]:
    return [extent for table in tables for extent in table.extents(rows)]


def total_bytes(extents: Iterable[Extent], where: Callable[[Extent], bool] | None = None) -> int:
    return sum(extent.end - extent.start for extent in filter(where, extents))


def is_remote(extent: Extent) -> bool:
    return isinstance(extent.file, HubFile)
