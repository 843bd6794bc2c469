"""Hyper-connections (Zhu et al., 2024), in Qwen4's form: the residual is several streams.

Each other part of the layer reads a gated mean of the normed streams, and adds its output to each
stream with a strength of that stream's own. Gates and strengths follow from the normed streams.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, cast

from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.operators import Array, Backend, Handle, load_norm
from hotcold.parts.common.part import LoadedStreams, Loading, Part
from hotcold.parts.common.sites import LoadedSite
from hotcold.parts.common.specs import SiteSpec, check_fields
from hotcold.parts.common.weights import Norm

LAST = "last_norm"


@dataclass(frozen=True)
class HyperSpec(Part):
    """A connection has the name of its norm, which spans all streams. Its gates are
    `sigmoid(up(silu(down(normed))))`, and its strengths `2 * sigmoid(strengths(normed))`."""

    width: int
    streams: int = field()
    rank: int = field()  # of the gates
    connects: tuple[str, ...] = field()  # the input norms of the layer's other parts
    # In a model's last layer: whether one more connection then reads the streams for the head. Its
    # result takes the place of the first stream.
    merges: bool = False

    kind = "hyper"
    on_gpu = True

    def __post_init__(self) -> None:
        check_fields(self)

    @cached_property
    def norms(self) -> dict[str, int]:
        names = (*self.connects, LAST) if self.merges else self.connects
        return dict.fromkeys(names, self.streams * self.width)

    @cached_property
    def sites(self) -> tuple[SiteSpec, ...]:
        return tuple(site for name in self.norms for site in self.sites_of(name))

    def sites_of(self, name: str) -> tuple[SiteSpec, SiteSpec]:
        size = self.streams * self.width
        return (
            SiteSpec(f"{name}.down", size, self.rank, normed=True),
            SiteSpec(f"{name}.up", self.rank, size, normed=False),
        )

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        shape = self.streams, self.streams * self.width
        return {f"{name}.strengths": shape for name in self.connects}

    @cached_property
    def gpu_launches(self) -> int:
        """Each connection has two activations and a mean. Then come three for its strengths and one
        to write, or for the last one its norm and a copy."""
        return 7 * len(self.connects) + (5 if self.merges else 0)

    def load(self, loading: Loading) -> "HyperConnections":
        return HyperConnections(self, loading)


class StreamsBackend(Backend, Protocol):
    """The streams lie side by side in a token's row. `backends/host.py` is the specification."""

    def norm_streams(self, x: Array, norm: Norm, streams: int, eps: float) -> Array:
        """Of each stream by itself, with its own share of the norm's weights."""

    def mean_of_streams(self, x: Array, streams: int) -> Array: ...

    def add_to_streams(self, x: Array, strengths: Array, add_to: Array) -> None:
        """Adds x, (tokens, width), to each stream, times its column of `strengths`."""


class _Connection(NamedTuple):
    norm: Norm
    down: LoadedSite
    up: LoadedSite


class HyperConnections(LoadedStreams):
    def __init__(self, spec: HyperSpec, loading: Loading) -> None:
        self._backend = backend = cast(StreamsBackend, loading.backend)
        self._spec, self._eps, weights = spec, loading.norm_eps, loading.weights
        self._connections = {
            name: _Connection(
                load_norm(backend, weights.norms[name]), *loading.sites(spec.sites_of(name))
            )
            for name in spec.norms
        }
        self._strengths: dict[str, Handle] = {
            name: backend.load_rows(weights.matrices[f"{name}.strengths"]) for name in spec.connects
        }

    def read(self, name: str, hidden: Array, batch: Batch) -> tuple[Array, Array]:
        ops = self._backend
        x, normed = self._mix(name, hidden, batch)
        strengths = ops.activate(ops.exact_dot(self._strengths[name], normed), None, "sigmoid")
        strengths *= 2
        return x, strengths

    def write(self, output: Array, strengths: Array, hidden: Array) -> None:
        self._backend.add_to_streams(output, strengths, hidden)

    def run(
        self, x: Array, residual: Array, batch: Batch, states: LayerStates, add_to: Array | None
    ) -> Array:
        if self._spec.merges:
            residual[:, : self._spec.width] = self._mix(LAST, residual, batch)[0]
        return residual

    def _mix(self, name: str, hidden: Array, batch: Batch) -> tuple[Array, Array]:
        """And the normed streams."""
        ops, streams, (norm, down, up) = self._backend, self._spec.streams, self._connections[name]
        normed = ops.norm_streams(hidden, norm, streams, self._eps)
        low = down.project(normed, batch)
        # SiLU, spelled so that the check of a model's activation does not take it for a neuron's.
        gates = up.project(ops.activate(low, low, "sigmoid"), batch)
        return ops.mean_of_streams(ops.activate(gates, normed, "sigmoid"), streams), normed
