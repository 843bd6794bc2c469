"""Finds the tensors that a layer's spec declares among those of a model's files, and reads them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Protocol, TypeVar

import numpy as np

from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.part import Part
from hotcold.parts.common.weights import Expert, Experts, LayerWeights, LazyExperts, Norm, Site
from hotcold.rows.base import Rows
from hotcold.rows.plain import Plain
from hotcold.sources.deferred import deferred_sites
from hotcold.sources.ngrams import joined

P = TypeVar("P", bound=Part)
Shape = tuple[int, ...]
# Gives a new float32 array, in which a matrix is (outputs, inputs). An expert's takes its number.
Read = Callable[..., np.ndarray]
Change = Callable[[np.ndarray], np.ndarray]  # it may overwrite its argument
# Where the files have one of our tensors: its name within the layer, or the names of several whose
# rows are stacked, or a function that finds it. "*" in a name stands for an expert's number.
# Without it, one tensor holds the matrices of all experts.
Place = str | tuple[str, ...] | Callable[["Wanted"], Read]
Places = Mapping[str, Place]
EXPERT_SITES = ("experts.gate_up", "experts.down")


class Container(Protocol):
    """A model's tensors by name, whichever files hold them."""

    def __contains__(self, name: str) -> bool: ...

    def expect(self, name: str, shape: Shape) -> object:
        """Checks that the tensor is there, with this shape and a type that can be read."""

    def stack(self, *names: str, index: int | None = None) -> np.ndarray:
        """The tensors, or entry `index` of each, in one new float32 array."""

    def matrix(self, name: str) -> Any:
        """Slicing it gives those of its rows, or rows and columns, in some float type."""


@dataclass(eq=False)
class StoredLayer:
    """How to read each of a layer's tensors. A family's folds add to that before any is read."""

    container: Container
    spec: LayerSpec
    index: int
    prefix: str  # of the layer's names in the files
    outer_prefix: str  # of the names outside the layers
    embedding: Callable[[], Any]  # gives it as `Container.matrix` does
    # All by our names, to which a bias adds ".bias".
    reads: dict[str, Read] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)  # the whole ones in the files
    orders: dict[str, np.ndarray] = field(default_factory=dict)  # the stored row for each of ours
    # For experts that can run in the rows that they are published in, which have one an output.
    kept: dict[str, Callable[[int], Rows]] = field(default_factory=dict)
    ngram_shards: list[str] = field(default_factory=list)  # whole names, in the order of the rows

    @property
    def keeps_experts(self) -> bool:
        return len(self.kept) == len(EXPERT_SITES)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.container

    def part(self, kind: type[P]) -> P | None:
        return next((part for part in self.spec.parts if isinstance(part, kind)), None)

    def vector(self, name: str, size: int) -> Read:
        """One of the files' that only a fold has a use for. It is read once, when first used."""
        self.container.expect(self.prefix + name, (size,))
        return cache(lambda: self.container.stack(self.prefix + name))

    def change(self, name: str, change: Change) -> None:
        """This and the next two pass over a tensor that the layer does not have."""
        if name in self.reads:
            self.reads[name] = _changed(self.reads[name], change)

    def scale(self, name: str, factors: np.ndarray | float) -> None:
        """Multiplies each row, and its bias, by one factor or by its own."""
        for key in (name, f"{name}.bias"):
            self.change(key, lambda array: np.multiply(array.T, factors, out=array.T).T)

    def reorder(self, name: str, order: np.ndarray) -> None:
        """`order` gives the present row for each new one."""
        self.orders[name] = self.orders[name][order] if name in self.orders else order
        for key in (name, f"{name}.bias"):
            self.change(key, lambda array: array[order])

    def bias(self, name: str, *expert: int) -> np.ndarray | None:
        read = self.reads.get(f"{name}.bias")
        return read(*expert) if read else None

    def norms(self) -> dict[str, Norm]:
        return {name: Norm(self.reads[name](), self.bias(name)) for name in self.spec.norms}

    def vectors(self) -> dict[str, np.ndarray]:
        return {name: np.ascontiguousarray(self.reads[name]()) for name in self.spec.vectors}

    def check_small_tensors(self) -> None:
        self.norms()
        self.vectors()

    def weights(self) -> LayerWeights:
        """Sites and experts are read only when they are used, since they can outgrow memory."""
        spec, reads = self.spec, self.reads
        return LayerWeights(
            sites=deferred_sites(spec, reads, self.bias),
            norms=self.norms(),
            vectors=self.vectors(),
            matrices={name: Plain(reads[name]()) for name in spec.matrices},
            tables={name: Plain(reads[name]()) for name in spec.tables},
            ngrams=self._ngrams(),
            experts=self._experts() if spec.experts else None,
        )

    def _ngrams(self) -> Rows | None:
        if not (table := self.spec.ngrams):
            return None
        shards = [self.container.matrix(name) for name in self.ngram_shards]
        return joined(table, shards, f"the n-grams from {self.ngram_shards[0]!r} on")

    def _experts(self) -> Experts:
        def plain(name: str, number: int) -> Site:
            return Site.unquantized(self.reads[name](number), self.bias(name, number))

        def kept(name: str, number: int) -> Site:
            return Site.of(self.kept[name](number).transposed(), self.bias(name, number))

        def each(site: Callable[[str, int], Site]) -> LazyExperts:
            return LazyExperts(
                self.spec.units, lambda n: Expert(*(site(s, n) for s in EXPERT_SITES))
            )

        return Experts(each(plain), each(kept) if self.keeps_experts else None)


@dataclass(frozen=True)
class Wanted:
    """One of a layer's tensors."""

    layer: StoredLayer
    name: str
    shape: Shape
    # The rows of each of the tensors that may be stacked to give it, if they are not all alike. A
    # tensor of no rows is not stored.
    shares: Sequence[int] = ()
    experts: int = 0  # how many there are, if it is an expert's
    is_bias: bool = False  # then ".weight" in a name stands for ".bias"
    is_optional: bool = False  # whether zeros take the place of a tensor that the files lack

    def find(self, place: Place, shape: Shape | None = None, change: Change | None = None) -> Read:
        """Checks names and shapes. A tensor that is stored in another `shape` needs a `change`."""
        read = place(self) if callable(place) else self._find(place, shape or self.shape)
        return _changed(read, change) if change else read

    def spelled(self, name: str) -> list[str]:
        """For each expert, if they are stored one by one."""
        return [name.replace("*", str(n)) for n in range(self.experts)] if "*" in name else [name]

    def _find(self, place: str | tuple[str, ...], shape: Shape) -> Read:
        container, shapes = self.layer.container, self._shapes(place, shape)
        found = self.layer.names[self.name] = []
        is_stacked = self.experts and not any("*" in name for name in shapes)
        for pattern, expected in shapes.items():
            for name in self.spelled(pattern):
                if name in container or not self.is_optional:
                    container.expect(name, (self.experts, *expected) if is_stacked else expected)
                    found.append(name)
        if is_stacked:
            return lambda number: container.stack(*shapes, index=number)
        if self.experts:
            return lambda number: container.stack(*(n.replace("*", str(number)) for n in shapes))
        if len(found) == len(shapes):
            return lambda: container.stack(*shapes)

        def or_zeros(name: str) -> np.ndarray:
            return container.stack(name) if name in found else np.zeros(shapes[name], np.float32)

        return lambda: np.concatenate(list(map(or_zeros, shapes)))

    def _shapes(self, place: str | tuple[str, ...], shape: Shape) -> dict[str, Shape]:
        rows = {place: shape[0]}
        if not isinstance(place, str):
            shares = self.shares or [shape[0] // len(place)] * len(place)
            rows = dict(zip(place, shares, strict=True))
        ending, prefix = ".bias" if self.is_bias else ".weight", self.layer.prefix
        return {
            f"{prefix}{name}".replace(".weight", ending): (count, *shape[1:])
            for name, count in rows.items()
            if count
        }


def either(*places: str | tuple[str, ...]) -> Place:
    """The first of which the files have any tensor. What they lack is reported of the last."""

    def find(wanted: Wanted) -> Read:
        for place in places:
            names = [place] if isinstance(place, str) else place
            if any(each in wanted.layer for name in names for each in wanted.spelled(name)):
                break
        return wanted.find(place)

    return find


def outside(name: str) -> Place:
    """For a tensor that the files do not count to any layer."""

    def find(wanted: Wanted) -> Read:
        layer = replace(wanted.layer, prefix=wanted.layer.outer_prefix)
        return replace(wanted, layer=layer).find(name)

    return find


def transposed(name: str) -> Place:
    """For a matrix that is stored as (inputs, outputs)."""
    return lambda wanted: wanted.find(name, wanted.shape[::-1], np.transpose)


def convolution(name: str) -> Place:
    """PyTorch's, which is (channels, 1, taps)."""
    return lambda wanted: wanted.find(
        name, (wanted.shape[1], 1, wanted.shape[0]), lambda array: array[:, 0].T
    )


def negative_exponential(name: str) -> Place:
    """For a rate of decay that is stored as its logarithm."""
    return lambda wanted: wanted.find(name, change=lambda array: -np.exp(array))


def _changed(read: Read, change: Change) -> Read:
    return lambda *expert: change(read(*expert))
