"""What all parts ask of a backend. One that needs more has a protocol of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from hotcold.parts.common.specs import NeuronSpec, Routing
from hotcold.parts.common.weights import Cutoff, Expert, Norm, Router, Site
from hotcold.rows.base import Rows

Handle = Any  # something that a backend made, and that only it can use
Array = Any  # NumPy's on the host and PyTorch's on a GPU: shared code uses what both have


class Picks(NamedTuple):
    """Each token's experts, the router's favourite first."""

    experts: Array  # (tokens, picks) int32; -1 for a pick that is left out
    weights: Array  # (tokens, picks) float32

    def only(self, held: np.ndarray) -> "Picks":
        """On the host: without the experts that `held`, (experts,) bool, does not flag."""
        kept = held[self.experts] & (self.experts >= 0)
        return Picks(np.where(kept, self.experts, np.int32(-1)), self.weights)


class Backend(Protocol):
    """Activations are float32, (tokens, width). `backends/reference.py` is the specification."""

    @property
    def weights_skipped(self) -> int:
        """A running total, each token counted by itself."""

    @property
    def bytes_read(self) -> int:
        """A running total of weights and KV cache, each token counted by itself."""

    # The few things that NumPy and PyTorch spell differently.
    def load(self, array: np.ndarray) -> Array: ...

    def empty(self, shape: Sequence[int]) -> Array: ...

    def flags(self, count: int, value: bool) -> Array: ...

    def where(self, condition: Array, chosen: Array, other: Array) -> Array: ...

    def load_rows(self, rows: Rows) -> Handle: ...

    def load_site(self, site: Site) -> Handle: ...

    def load_router(self, router: Router, routing: Routing) -> Handle: ...

    def norm(self, x: Array, norm: Norm, eps: float) -> Array: ...

    def norm_in_place(self, x: Array, norm: Norm, eps: float) -> None:
        """Of each of the vectors that lie side by side in a token's row."""

    def norm_for(
        self, site: Handle, cutoff: Cutoff, sparse: Array, x: Array, norm: Norm, eps: float
    ) -> Array:
        """`norm`, for a result that goes to `project` with these."""

    def project(
        self, site: Handle, x: Array, cutoff: Cutoff, sparse: Array, add_to: Array | None = None
    ) -> Array:
        """A site's output. The cutoff applies to the tokens that `sparse` flags."""

    def activate(
        self, gate: Array, up: Array | None, activation: str, threshold: float = 0
    ) -> Array: ...

    def project_activated(
        self,
        site: Handle,
        gate_up: Array,
        spec: NeuronSpec,
        cutoff: Cutoff,
        sparse: Array,
        add_to: Array | None,
    ) -> Array:
        """`activate` and then `project`."""

    def dot(
        self, rows: Handle, x: Array, selected: Array | None = None, bias: Array | None = None
    ) -> Array:
        """(tokens, rows): each selected row times x, plus its bias, and zero for the others."""

    def exact_dot(self, rows: Handle, x: Array) -> Array:
        """`dot` in full float32, where a device would otherwise round x."""

    def route(self, router: Handle, x: Array) -> Picks:
        """Of two experts with equal scores, the one with the lower number goes first."""


class ExpertBackend(Backend, Protocol):
    """A backend that can run any of a layer's experts."""

    def load_experts(self, experts: Sequence[Expert], spec: NeuronSpec) -> Handle: ...

    def mix(
        self,
        experts: Handle,
        x: Array,
        picks: Picks,
        cutoffs: tuple[Cutoff, Cutoff],
        sparse: Array,
        add_to: Array | None = None,
    ) -> Array:
        """The sum of each token's picked experts, each times its weight, in the picks' order.

        For the tokens that `sparse` flags, an expert's sites have the thresholds of `cutoffs`
        over its weight.
        """


def load_norm(backend: Backend, norm: Norm) -> Norm:
    return Norm(backend.load(norm.weight), None if norm.bias is None else backend.load(norm.bias))
