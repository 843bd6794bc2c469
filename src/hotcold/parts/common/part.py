"""What a part of a layer is. The writer, the loader and the planner ask it, and name no kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.experts import ExpertRunner
from hotcold.parts.common.ngrams import NGramTable
from hotcold.parts.common.operators import Array, Backend, Handle
from hotcold.parts.common.sites import LoadedSite, load_sites
from hotcold.parts.common.specs import ExpertsSpec, KvSpec, NeuronSpec, SiteSpec
from hotcold.parts.common.tally import Tally
from hotcold.parts.common.weights import LayerWeights


class LoadedPart(ABC):
    """A part on a backend."""

    # One that reads its input, and whose cutoff a GPU applies along with the norm before.
    first_site: LoadedSite | None = None

    @abstractmethod
    def run(
        self, x: Array, residual: Array, batch: Batch, states: LayerStates, add_to: Array | None
    ) -> Array:
        """Its output for x, (tokens, width), which is the residual after its norm. It updates the
        state of each of the batch's sequences, and adds the output to `add_to` if there is one."""

    def new_state(self, capacity: int) -> Handle | None:
        """Room for what it keeps of one sequence of up to `capacity` tokens."""
        return None

    def copy_state(self, source: Handle, target: Handle, length: int) -> None:  # noqa: B027
        """Makes `target` hold the first `length` tokens of `source`."""


class LoadedStreams(LoadedPart):
    """Stands between the layer's other parts and a residual of several streams."""

    @abstractmethod
    def read(self, name: str, hidden: Array, batch: Batch) -> tuple[Array, Array]:
        """The input of the part whose input norm has this name, and the strengths for `write`."""

    @abstractmethod
    def write(self, output: Array, strengths: Array, hidden: Array) -> None:
        """Adds that part's output to the streams."""


class Loading(NamedTuple):
    """What the parts of one layer are loaded with."""

    backend: Backend
    weights: LayerWeights
    setting: float  # of the selectors
    norm_eps: float
    tally: Tally
    # These take the place of the usual way to run the layer's units, as when devices share them.
    neurons: LoadedPart | None = None
    experts: ExpertRunner | None = None

    def sites(self, specs: Iterable[SiteSpec]) -> list[LoadedSite]:
        return load_sites(self.backend, self.weights, specs, self.setting)


class Part(ABC):
    """The spec of a part. Each kind is a frozen dataclass, whose fields a packed file stores.

    Its tensors have names that are unique in the layer, and the same in every packed file.
    """

    kind: ClassVar[str]  # in a packed file
    width: int  # of the residual, or of each of its streams

    streams: int = 1  # that it reads and writes, side by side
    connects: tuple[str, ...] = ()  # for a `LoadedStreams`: the input norms that it applies
    input_norm: str | None = None  # the name of the norm that its layer applies to its input
    on_gpu: bool = False  # whether a GPU has its operators
    byte_matrices: tuple[
        str, ...
    ] = ()  # its `matrices` that have 8 bits, unless all weights are f16
    short_context: int | None = None  # the longest context for which `for_context` changes nothing

    # Its units, if it has any. `sites` includes those of its neurons, but not of its experts.
    neurons: NeuronSpec | None = None
    experts: ExpertsSpec | None = None
    ngrams: NGramTable | None = None

    @cached_property
    def output_norm(self) -> str | None:
        """The name of the norm that its layer applies to its output."""
        return None

    @cached_property
    def sites(self) -> tuple[SiteSpec, ...]:
        """In the order in which they run. They are quantized, and a token skips some rows."""
        return ()

    @cached_property
    def matrices(self) -> Mapping[str, tuple[int, int]]:
        """(outputs, inputs) of those that are small or sensitive, so exact and never skipped."""
        return {}

    @cached_property
    def tables(self) -> Mapping[str, tuple[int, int]]:
        """(vocabulary, size) of those of which a token reads one row. They stay on the host."""
        return {}

    @cached_property
    def vectors(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes of its small float32 arrays."""
        return {}

    @cached_property
    def norms(self) -> Mapping[str, int]:
        """The sizes of the norms inside it."""
        return {}

    @cached_property
    def kv(self) -> KvSpec | None:
        return None

    @cached_property
    def snapshot_bytes(self) -> int:
        """Of its state, if that has a fixed size."""
        return 0

    @cached_property
    def replay_floats(self) -> int:
        """What it keeps for each token that such a state can take back."""
        return 0

    @cached_property
    def gpu_launches(self) -> int:
        """For a token, beside those of its sites, its units, and the norms around it."""
        return 0

    @abstractmethod
    def load(self, loading: Loading) -> LoadedPart: ...

    def for_context(self, context: int) -> Self:
        return self

    def with_activation(self, name: str) -> Self:
        """With another in place of the one that the model's config names."""
        return self

    def reading(self, source: int) -> Self:
        """For one that reads another layer's KV cache: as if that layer had this number."""
        return self
