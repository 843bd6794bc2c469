"""What the transformer asks of a backend."""

from typing import Any, Protocol

import numpy as np

from hotcold.config import ModelConfig
from hotcold.formats.rows import Rows
from hotcold.formats.weights import Cutoff, Norm, Site

Handle = Any  # something that a backend made, and that only it can use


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

    def new_cache(self, config: ModelConfig, capacity: int) -> Handle:
        """Room for one layer's keys and values of one sequence."""

    def copy_cache(self, source: Handle, target: Handle, length: int) -> None:
        """Copies at least the first `length` positions, which both caches have room for."""

    def norm(self, x: np.ndarray, norm: Norm, eps: float) -> np.ndarray: ...

    def project(
        self,
        site: Handle,
        x: np.ndarray,
        cutoff: Cutoff,
        sparse: np.ndarray,
        add_to: np.ndarray | None = None,
    ) -> np.ndarray:
        """A site's output. The cutoff applies to the tokens that `sparse` flags."""

    def attend(
        self,
        qkv: np.ndarray,
        frequencies: np.ndarray,
        cache: Handle,
        start: int,
        out: np.ndarray,
        window: int = 0,
        cap: float = 0,
    ) -> None:
        """Causal attention for one sequence's tokens from position `start`, which it caches.

        Unless they are 0, a token sees only the last `window` positions, its own among them, and
        scores become `cap * tanh(score / cap)`.
        """

    def activate(
        self, gate: np.ndarray, up: np.ndarray | None, activation: str, threshold: float = 0
    ) -> np.ndarray: ...

    def dot(
        self,
        rows: Handle,
        x: np.ndarray,
        selected: np.ndarray | None = None,
        bias: np.ndarray | None = None,
    ) -> np.ndarray:
        """(tokens, rows): each selected row times x, plus its bias, and zero for the others."""
