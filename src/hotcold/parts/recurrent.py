"""What recurrent mixers share. Their state has the same size after any number of tokens.

Each projects a token to the channels of a short convolution and to gates, and apart from those to
a few rates for each head. A kernel makes its values from these, and they are projected back.
"""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Protocol, cast

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.common.batch import Batch, LayerStates
from hotcold.parts.common.operators import Array, Backend, Handle
from hotcold.parts.common.part import LoadedPart, Loading, Part
from hotcold.parts.common.snapshots import Snapshots
from hotcold.parts.common.specs import SiteSpec, check_fields

MOST_TAPS = 16  # kMostTaps in csrc/


class RecurrentSpec(Part):
    taps: int  # the tokens that its convolution spans

    input_norm: str | None = "attention_norm"
    on_gpu = True
    gpu_launches = 3  # its rates, its convolution and its recurrence

    @property
    @abstractmethod
    def values(self) -> int:
        """The number of its outputs, and of their gates."""

    @property
    @abstractmethod
    def channels(self) -> int:
        """Of the convolution."""

    @property
    @abstractmethod
    def rates(self) -> int: ...

    @property
    @abstractmethod
    def matrix_floats(self) -> int:
        """Of the matrices that all its heads keep."""

    @property
    def inputs(self) -> int:
        """Of its kernel, beside the rates: the first site's outputs."""
        return self.channels + self.values

    def check(self, *head_sizes: int) -> None:
        check_fields(self)
        for size in head_sizes:
            if size % 8:
                raise ModelError(f"head size {size} is not supported: use a multiple of 8")
        if self.taps > MOST_TAPS:
            raise ModelError(f"a convolution can span {MOST_TAPS} tokens, not {self.taps}")

    @cached_property
    def sites(self) -> tuple[SiteSpec, ...]:
        """The first one's outputs are the convolution's channels, then the gates."""
        return (
            SiteSpec("qkv", self.width, self.inputs, normed=True),
            SiteSpec("out", self.values, self.width, normed=False),
        )

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The rates are few, and an error in one would outlast its token."""
        return {f"{self.kind}.rates": (self.rates, self.width)}

    @cached_property
    def snapshot_bytes(self) -> int:
        """The heads' matrices, and the convolution's last inputs."""
        return 4 * (self.matrix_floats + (self.taps - 1) * self.channels)

    @cached_property
    def replay_floats(self) -> int:
        return self.inputs + self.rates

    def own_vectors(self, vectors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Its own among a layer's, named without its kind."""
        return {name.removeprefix(f"{self.kind}."): vectors[name] for name in self.vectors}

    def load(self, loading: Loading) -> LoadedPart:
        return Recurrent(self, loading)


class RecurrentBackend(Backend, Protocol):
    def load_recurrence(self, spec: RecurrentSpec, vectors: Mapping[str, np.ndarray]) -> Handle: ...

    def recur(
        self, kernel: Handle, x: Array, rates: Array, batch: Batch, states: LayerStates
    ) -> Array:
        """(tokens, values), from the first site's output. Advances each sequence's state."""


class WithSnapshots(LoadedPart):
    def new_state(self, capacity: int) -> Snapshots:
        return Snapshots()

    def copy_state(self, source: Snapshots, target: Snapshots, length: int) -> None:
        source.share(target, length)


class Recurrent(WithSnapshots):
    def __init__(self, spec: RecurrentSpec, loading: Loading) -> None:
        self._backend = backend = cast(RecurrentBackend, loading.backend)
        self._sites = loading.sites(spec.sites)
        self.first_site = self._sites[0]
        self._rates = backend.load_rows(loading.weights.matrices[f"{spec.kind}.rates"])
        self._kernel = backend.load_recurrence(spec, loading.weights.vectors)

    def run(
        self, x: Array, residual: Array, batch: Batch, states: LayerStates, add_to: Array | None
    ) -> Array:
        rates = self._backend.exact_dot(self._rates, x)
        x = self._sites[0].project(x, batch)
        mixed = self._backend.recur(self._kernel, x, rates, batch, states)
        return self._sites[1].project(mixed, batch, add_to)
