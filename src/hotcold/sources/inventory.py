"""Where a source's tensors lie, by when they are needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from hotcold.sources.hub import HubFile
from hotcold.sources.ranges import AnyArray, Extent, Index, StoredArray


@dataclass(frozen=True)
class Inventory:
    """Only the tensors that the model uses, so none of a vision tower."""

    shared: Sequence[Extent] = ()  # needed throughout
    layers: Sequence[Sequence[Extent]] = ()
    # These are read by the row. A tied model has no head, but may store its embedding twice.
    embedding: Sequence[StoredArray] = ()
    head: Sequence[StoredArray] = ()

    @classmethod
    def of(
        cls,
        arrays: Mapping[str, AnyArray],
        prefixes: Sequence[str],
        embedding: Sequence[str],
        head: Sequence[str],
    ) -> Self:
        """`prefixes` begin the names of each layer's tensors. The last two are names."""
        stored = {name: array for name, array in arrays.items() if isinstance(array, StoredArray)}
        tables = [[stored.pop(n) for n in names if n in stored] for names in (embedding, head)]
        layers: dict[str, list[Extent]] = {prefix: [] for prefix in prefixes}
        shared: list[Extent] = []
        sizes = {len(prefix) for prefix in prefixes}
        for name, array in stored.items():
            prefix = next((name[:size] for size in sizes if name[:size] in layers), None)
            (layers[prefix] if prefix else shared).append(array.extent)
        return cls(shared, list(layers.values()), *tables)

    @property
    def extents(self) -> list[Extent]:
        tables = (table.extent for table in (*self.embedding, *self.head))
        return [*self.shared, *(extent for layer in self.layers for extent in layer), *tables]

    def layer(self, index: int) -> Sequence[Extent]:
        return self.layers[index] if self.layers else ()


def rows_of(tables: Sequence[StoredArray], rows: Index) -> list[Extent]:
    return [extent for table in tables for extent in table.extents(rows)]


def total_bytes(extents: Iterable[Extent], where: Callable[[Extent], bool] | None = None) -> int:
    return sum(extent.end - extent.start for extent in filter(where, extents))


def is_remote(extent: Extent) -> bool:
    return isinstance(extent.file, HubFile)
