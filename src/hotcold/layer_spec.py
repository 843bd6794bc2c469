"""What a layer is made of: a mixer and an FFN, each of which lists its own sites.

A site is a place where a vector meets a matrix. Packing, calibration and placement go through a
layer's `sites`, so a new kind of mixer or FFN needs no change in them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hotcold.errors import ModelError

# relu2 is ReLU squared. drelu is ReLU on the up projection as well as on the gate.
RECTIFIERS = ("relu", "relu2", "drelu")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", *RECTIFIERS)
# gpt-oss's: (up + 1) * gate * sigmoid(GLU_SLOPE * gate), where the gate is at most GLU_LIMIT, and
# the up projection is within that of 0. No other model can be given it.
CLAMPED_GLU, GLU_SLOPE, GLU_LIMIT = "clamped_glu", 1.702, 7.0
SCORINGS = ("softmax", "sigmoid")
_MOST_TAPS = 16  # kMostTaps in csrc/delta.h


class SiteSpec(NamedTuple):
    name: str  # unique in its layer
    inputs: int
    outputs: int
    normed: bool  # whether it reads the residual after a norm, and not values made inside its part

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class AttentionSpec:
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...]  # as `ModelConfig.rope_frequencies`; all zero for no positions
    window: int = 0  # the positions that a token sees, or 0 for all
    cap: float = 0  # unless 0, scores become cap * tanh(score / cap)
    norm_eps: float = 1e-6  # for the norms of query and key heads, in families that have them
    gated: bool = False  # whether the sigmoid of a gate multiplies each of the heads' outputs
    # A query at position p is multiplied by 1 + growth * ln(1 + p // growth_span).
    growth: float = 0
    growth_span: int = 1
    # For each query head, a score that takes its share of the softmax but has no value. They are
    # weights, so only a loaded layer's spec has them.
    sinks: tuple[float, ...] = ()
    value_norm: bool = False  # whether each head of values is scaled to an RMS of 1
    keys_as_values: bool = False  # whether one projection gives both, before their norms
    lender: int | None = None  # the earlier layer whose keys and values it reads, having none

    @property
    def plain_qkv(self) -> bool:
        """Whether its first site gives just the queries, keys and values that it attends with."""
        return not (self.gated or self.value_norm or self.keys_as_values) and self.lender is None

    @cached_property
    def sink_array(self) -> np.ndarray | None:
        return np.array(self.sinks, np.float32) if self.sinks else None

    @cached_property
    def frequency_array(self) -> np.ndarray:
        return np.array(self.frequencies, np.float32)

    @property
    def sites(self) -> tuple[SiteSpec, SiteSpec]:
        """The first one's outputs are the queries, then any keys, values and gates."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        gates = queries if self.gated else 0
        cached = 0 if self.lender is not None else keys if self.keys_as_values else 2 * keys
        return (
            SiteSpec("qkv", self.width, queries + cached + gates, normed=True),
            SiteSpec("out", queries, self.width, normed=False),
        )


@dataclass(frozen=True)
class DeltaSpec:
    """A Gated DeltaNet, the recurrent mixer. `backends/reference_delta.py` has its arithmetic."""

    width: int
    key_heads: int  # and query heads
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the tokens that its convolution spans
    norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ModelError(
                f"{self.value_heads} recurrent value heads cannot share {self.key_heads} key heads"
            )
        for size in (self.key_dim, self.value_dim):
            if size % 8:
                raise ModelError(f"head size {size} is not supported: use a multiple of 8")
        if self.taps > _MOST_TAPS:
            raise ModelError(f"a convolution can span {_MOST_TAPS} tokens, not {self.taps}")

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and the values."""
        return 2 * self.keys + self.values

    @property
    def snapshot_bytes(self) -> int:
        """Of its state: a matrix for each value head, and the convolution's last inputs."""
        return 4 * (self.values * self.key_dim + (self.taps - 1) * self.channels)

    @property
    def sites(self) -> tuple[SiteSpec, SiteSpec]:
        """The first one's outputs are the queries, the keys, the values and the gates."""
        return (
            SiteSpec("qkv", self.width, self.channels + self.values, normed=True),
            SiteSpec("out", self.values, self.width, normed=False),
        )


@dataclass(frozen=True)
class FfnSpec:
    width: int
    neurons: int
    activation: str
    gated: bool = True  # whether an up projection multiplies the activation
    relu_threshold: float = 0  # FATReLU: a gate at or below it gives zero

    @property
    def rectified(self) -> bool:
        """Whether a neuron that does not fire is exactly zero."""
        return self.activation in RECTIFIERS

    @property
    def sites(self) -> tuple[SiteSpec, SiteSpec]:
        """The first one's outputs are the gates, then any up projections."""
        halves = 2 if self.gated else 1
        return (
            SiteSpec("gate_up", self.width, halves * self.neurons, normed=True),
            SiteSpec("down", self.neurons, self.width, normed=False),
        )


@dataclass(frozen=True)
class Routing:
    """How a router's logits become a token's experts and their weights."""

    experts: int
    picks: int
    scoring: str = "softmax"  # over all experts; or the sigmoid of each
    renormalize: bool = True  # whether the picked scores are then made to add up to 1
    scale: float = 1  # multiplies the weights last

    def __post_init__(self) -> None:
        if not 1 <= self.picks <= self.experts:
            raise ModelError(f"a token cannot pick {self.picks} of {self.experts} experts")
        if self.scoring not in SCORINGS:
            raise ModelError(f"a router that scores by {self.scoring!r} is not supported")


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts: each token runs the few FFNs that a router picks for it."""

    expert: FfnSpec  # the shape of each
    routing: Routing
    shared: FfnSpec | None = None  # an FFN that every token runs as well
    shared_gate: bool = False  # whether a sigmoid of the token's input weighs that one

    @property
    def sites(self) -> tuple[SiteSpec, ...]:
        """The shared expert's. Each of the others has `expert.sites`."""
        return self.shared.sites if self.shared else ()

    @property
    def picked_sites(self) -> tuple[SiteSpec, ...]:
        """Each of an expert's sites, with as many rows as one token meets in all its picks."""
        return tuple(
            site._replace(name=f"experts.{site.name}", inputs=self.routing.picks * site.inputs)
            for site in self.expert.sites
        )

    @property
    def expert_weights(self) -> int:
        return sum(site.weights for site in self.expert.sites)


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | DeltaSpec
    ffn: FfnSpec | ExpertsSpec

    @property
    def sites(self) -> tuple[SiteSpec, ...]:
        """In the order in which they run."""
        return (*self.mixer.sites, *self.ffn.sites)

    @property
    def weights(self) -> int:
        """The number that a token meets: those of its sites, and of the experts picked."""
        weights = sum(site.weights for site in self.sites)
        if isinstance(self.ffn, ExpertsSpec):
            weights += self.ffn.routing.picks * self.ffn.expert_weights
        return weights

    @property
    def stored_weights(self) -> int:
        """With all experts, picked or not."""
        weights = sum(site.weights for site in self.sites)
        if isinstance(self.ffn, ExpertsSpec):
            weights += self.ffn.routing.experts * self.ffn.expert_weights
        return weights

    def site(self, name: str) -> SiteSpec:
        return {site.name: site for site in self.sites}[name]
