"""What the transformer asks of a backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from hotcold.errors import InputError
from hotcold.formats.weights import Cutoff, DeltaWeights, Expert, Norm, Router, Site
from hotcold.layer_spec import AttentionSpec, DeltaSpec, FfnSpec, Routing
from hotcold.rows.base import Rows

Handle = Any  # something that a backend made, and that only it can use
Array = Any  # NumPy's on the host and PyTorch's on a GPU: shared code uses what both have


def checked_kv_cache(kind: str) -> str:
    if kind not in ("f16", "q8"):
        raise InputError(f"the KV cache must be f16 or q8, not {kind!r}")
    return kind


class Backend(Protocol):
    """Activations are float32, (tokens, width). `reference` specifies each operation."""

    @property
    def weights_skipped(self) -> int:
        """A running total, each token counted by itself."""

    @property
    def bytes_read(self) -> int:
        """A running total of weights and KV cache, each token counted by itself."""

    def load_rows(self, rows: Rows) -> Handle: ...

    def load_site(self, site: Site) -> Handle: ...

    def new_cache(self, spec: AttentionSpec, capacity: int) -> Handle:
        """Room for one layer's keys and values of one sequence."""

    def copy_cache(self, source: Handle, target: Handle, length: int) -> None:
        """Copies at least the first `length` positions, which both caches have room for."""

    def norm(self, x: Array, norm: Norm, eps: float) -> Array: ...

    def project(
        self,
        site: Handle,
        x: Array,
        cutoff: Cutoff,
        sparse: Array,
        add_to: Array | None = None,
    ) -> Array:
        """A site's output. The cutoff applies to the tokens that `sparse` flags."""

    def attend(
        self, spec: AttentionSpec, qkv: Array, cache: Handle, start: int, out: Array
    ) -> None:
        """Causal attention for one sequence's tokens from position `start`, which it caches."""

    def activate(
        self, gate: Array, up: Array | None, activation: str, threshold: float = 0
    ) -> Array: ...

    def dot(
        self,
        rows: Handle,
        x: Array,
        selected: Array | None = None,
        bias: Array | None = None,
    ) -> Array:
        """(tokens, rows): each selected row times x, plus its bias, and zero for the others."""


class Picks(NamedTuple):
    """Each token's experts, the router's favourite first."""

    experts: Array  # (tokens, picks) int32; -1 for a pick that is left out
    weights: Array  # (tokens, picks) float32

    def only(self, held: np.ndarray) -> "Picks":
        """On the host: without the experts that `held`, (experts,) bool, does not flag."""
        kept = held[self.experts] & (self.experts >= 0)
        return Picks(np.where(kept, self.experts, np.int32(-1)), self.weights)


@runtime_checkable
class RoutingBackend(Backend, Protocol):
    def load_router(self, router: Router, routing: Routing) -> Handle: ...

    def route(self, router: Handle, x: Array) -> Picks:
        """Of two experts with equal scores, the one with the lower number goes first."""


@runtime_checkable
class ExpertBackend(RoutingBackend, Protocol):
    """A backend that holds all of a layer's experts."""

    def load_experts(self, experts: Sequence[Expert], spec: FfnSpec) -> Handle: ...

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


@runtime_checkable
class DeltaBackend(Backend, Protocol):
    """A backend that also runs Gated DeltaNets."""

    def load_delta(self, spec: DeltaSpec, weights: DeltaWeights) -> Handle: ...

    def recur(
        self, delta: Handle, x: Array, rates: Array, before: Handle | None, out: Array
    ) -> Handle:
        """Runs some tokens of one sequence, and returns a snapshot of the state after them.

        `before` is an earlier result, which stays as it is, or None at the sequence's start. x is
        what the "qkv" site gave, and `rates` what the rows of that name gave. `out`, (tokens,
        values), gets the input of the "out" site.
        """


class Arrays(Protocol):
    """The few things that NumPy and PyTorch spell differently."""

    def load(self, array: np.ndarray) -> Array: ...

    def empty(self, shape: Sequence[int]) -> Array: ...

    def flags(self, count: int, value: bool) -> Array: ...

    def where(self, condition: Array, chosen: Array, other: Array) -> Array: ...


class HostArrays:
    def load(self, array: np.ndarray) -> np.ndarray:
        return array

    def empty(self, shape: Sequence[int]) -> np.ndarray:
        return np.empty(shape, np.float32)

    def flags(self, count: int, value: bool) -> np.ndarray:
        return np.ones(count, bool) if value else np.zeros(count, bool)

    def where(self, condition: np.ndarray, chosen: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where(condition, chosen, other)


def arrays_of(backend: Backend) -> Arrays:
    """A backend with memory of its own makes its own arrays."""
    return getattr(backend, "arrays", None) or HostArrays()


def load_norm(backend: Backend, norm: Norm) -> Norm:
    load = arrays_of(backend).load
    return Norm(load(norm.weight), None if norm.bias is None else load(norm.bias))
