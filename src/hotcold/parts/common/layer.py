"""A layer is a list of parts, each of which adds to the residual."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from hotcold.errors import ModelError
from hotcold.parts.common.ngrams import NGramTable
from hotcold.parts.common.part import Part
from hotcold.parts.common.specs import ExpertsSpec, KvSpec, NeuronSpec, SiteSpec, check_fields

T = TypeVar("T")

# serial: each part reads the residual, through its norm, after the one before has added to it.
# parallel: all read the layer's input. post_norm: each reads the residual as it is, and its norm
# replaces the residual afterwards.
BLOCKS = ("serial", "parallel", "post_norm")
OUTPUT_SCALE = "output_scale"
MOST_LAYERS = 4096  # of a model


@dataclass(frozen=True)
class LayerSpec:
    """Most properties gather those of `Part` over its parts."""

    parts: tuple[Part, ...]
    block: str = "serial"
    scaled: bool = False  # whether the vector OUTPUT_SCALE, (1,), multiplies the residual after it

    def __post_init__(self) -> None:
        check_fields(self)
        if self.block not in BLOCKS:
            raise ModelError(f"layers of the kind {self.block!r} are not supported")
        with_state = [part for part in self.parts if part.kv or part.snapshot_bytes]
        with_units = [part for part in self.parts if part.neurons or part.experts]
        if not self.sites and not self.experts:
            raise ModelError("a layer must have a mixer or an FFN")
        if len(with_state) > 1 or len(with_units) > 1:
            raise ModelError("a layer can have only one mixer and one FFN")
        if len({part.kind for part in self.parts}) < len(self.parts):
            raise ModelError("a layer can have only one part of each kind")
        if (self.streams > 1 or any(part.connects for part in self.parts)) and not self._connected:
            raise ModelError("a layer's parts do not fit the streams of its residual")

    @property
    def streams(self) -> int:
        """Of the residual."""
        return max(part.streams for part in self.parts)

    @property
    def _connected(self) -> bool:
        """Whether each part either takes all streams, or is connected to them by one that does."""
        single = [part for part in self.parts if part.streams == 1]
        return (
            self.block == "serial"
            and {part.streams for part in self.parts} <= {1, self.streams}
            and [part.input_norm for part in single] == [n for p in self.parts for n in p.connects]
            and not any(part.output_norm for part in single)
        )

    def changed(self, change: Callable[[Part], Part]) -> "LayerSpec":
        return replace(self, parts=tuple(map(change, self.parts)))

    @cached_property
    def sites(self) -> tuple[SiteSpec, ...]:
        return tuple(site for part in self.parts for site in part.sites)

    @cached_property
    def fixed_sites(self) -> tuple[SiteSpec, ...]:
        """Without those of its neurons: the sites that lie wherever the layer does."""
        of_neurons = self.neurons.sites if self.neurons else ()
        return tuple(site for site in self.sites if site not in of_neurons)

    def site(self, name: str) -> SiteSpec:
        return {site.name: site for site in self.sites}[name]

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        return _merged(part.matrices for part in self.parts)

    @cached_property
    def byte_matrices(self) -> set[str]:
        return {name for part in self.parts for name in part.byte_matrices}

    @cached_property
    def tables(self) -> dict[str, tuple[int, int]]:
        return _merged(part.tables for part in self.parts)

    @cached_property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        own = {OUTPUT_SCALE: (1,)} if self.scaled else {}
        return _merged([*(part.vectors for part in self.parts), own])

    @cached_property
    def norms(self) -> dict[str, int]:
        """Before, inside and after its parts."""
        around = {
            name: self.streams * part.width
            for part in self.parts
            for name in (part.input_norm, part.output_norm)
            if name
        }
        return _merged([around, *(part.norms for part in self.parts)])

    @cached_property
    def neurons(self) -> NeuronSpec | None:
        return next((part.neurons for part in self.parts if part.neurons), None)

    @cached_property
    def experts(self) -> ExpertsSpec | None:
        return next((part.experts for part in self.parts if part.experts), None)

    @cached_property
    def ngrams(self) -> NGramTable | None:
        return next((part.ngrams for part in self.parts if part.ngrams), None)

    @property
    def units(self) -> int:
        """The number of its experts, or else of its neurons. A layer may have neither."""
        if self.experts:
            return self.experts.routing.experts
        return self.neurons.count if self.neurons else 0

    @cached_property
    def kv(self) -> KvSpec | None:
        return next((part.kv for part in self.parts if part.kv), None)

    @property
    def own_kv(self) -> KvSpec | None:
        """Its KV cache, unless it reads an earlier layer's."""
        return self.kv if self.kv and self.kv.source is None else None

    @property
    def snapshot_bytes(self) -> int:
        return sum(part.snapshot_bytes for part in self.parts)

    @property
    def replay_floats(self) -> int:
        return sum(part.replay_floats for part in self.parts)

    @cached_property
    def weights(self) -> int:
        """The number that a token meets: those of its sites, and of the experts picked."""
        picked = self.experts.picked_sites if self.experts else ()
        return sum(site.weights for site in (*self.sites, *picked))

    @property
    def stored_weights(self) -> int:
        """In all its sites, tables and experts, picked or not. N-grams are counted apart."""
        in_experts = self.units * self.experts.expert.weights if self.experts else 0
        in_tables = sum(count * length for count, length in self.tables.values())
        return sum(site.weights for site in self.sites) + in_experts + in_tables


def _merged(mappings: Iterable[Mapping[str, T]]) -> dict[str, T]:
    return {name: value for mapping in mappings for name, value in mapping.items()}
