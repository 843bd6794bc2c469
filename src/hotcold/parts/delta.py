"""Gated DeltaNet, a linear attention. `backends/reference_delta.py` has its arithmetic."""

from dataclasses import dataclass
from functools import cached_property

from hotcold.errors import ModelError
from hotcold.parts.recurrent import RecurrentSpec


@dataclass(frozen=True)
class DeltaSpec(RecurrentSpec):
    width: int
    key_heads: int  # and query heads
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm_eps: float = 1e-6
    sigmoid_gates: bool = False  # whether the sigmoid of a gate weighs an output, and not its SiLU

    kind = "delta"

    def __post_init__(self) -> None:
        self.check(self.key_dim, self.value_dim)
        if self.value_heads % self.key_heads:
            raise ModelError(
                f"{self.value_heads} recurrent value heads cannot share {self.key_heads} key heads"
            )

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The queries, the keys and the values."""
        return 2 * self.keys + self.values

    @property
    def rates(self) -> int:
        """How strongly a token writes to each head, and then how far each decays."""
        return 2 * self.value_heads

    @property
    def matrix_floats(self) -> int:
        return self.values * self.key_dim

    @cached_property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        return {
            "delta.convolution": (self.taps, self.channels),  # the oldest token's first
            # A head's matrix decays by exp(scale * softplus(rate + bias)).
            "delta.decay_bias": (self.value_heads,),
            "delta.decay_scale": (self.value_heads,),
            "delta.norm": (self.value_dim,),  # the weight of the RMSNorm of each head's output
        }
