"""Mamba-2, a state space mixer. `backends/reference_mamba.py` has its arithmetic."""

from dataclasses import dataclass
from functools import cached_property

from hotcold.errors import ModelError
from hotcold.parts.recurrent import RecurrentSpec


@dataclass(frozen=True)
class MambaSpec(RecurrentSpec):
    width: int
    heads: int
    head_dim: int
    groups: int  # of heads that share B, C and a norm
    state_size: int
    taps: int
    norm_eps: float
    least_step: float = 0.0
    most_step: float = 0.0  # 0 stands for no limit

    kind = "mamba"
    gpu_launches = 4  # its rates, its convolution, its scan and its gated norm

    def __post_init__(self) -> None:
        self.check(self.head_dim, self.state_size)
        if self.heads % self.groups:
            raise ModelError(f"{self.heads} Mamba heads cannot form {self.groups} groups")

    @property
    def values(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The values, B and C."""
        return self.values + 2 * self.groups * self.state_size

    @property
    def rates(self) -> int:
        """Each head's step, before its bias."""
        return self.heads

    @property
    def matrix_floats(self) -> int:
        return self.values * self.state_size

    @cached_property
    def vectors(self) -> dict[str, tuple[int, ...]]:
        return {
            "mamba.convolution": (self.taps, self.channels),  # the oldest token's first
            "mamba.convolution_bias": (self.channels,),
            # A head's step is softplus(rate + bias), and its matrix decays by exp(scale * step).
            "mamba.step_bias": (self.heads,),
            "mamba.decay_scale": (self.heads,),
            "mamba.skip": (self.heads,),  # how much of a head's input joins its output
            "mamba.norm": (self.values,),  # the weight of each group's RMSNorm, after the gates
        }
