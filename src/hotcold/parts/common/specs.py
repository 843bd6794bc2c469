"""The terms in which a part describes itself: its sites, its KV cache, its neurons or experts.

Neurons and experts are a layer's units. The profile counts them, and placement divides them into
hot and cold.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np

from hotcold.errors import ModelError

# relu2 is ReLU squared. drelu is ReLU on the up projection as well as on the gate.
RECTIFIERS = ("relu", "relu2", "drelu")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", *RECTIFIERS)
# gpt-oss's: (up + 1) * gate * sigmoid(GLU_SLOPE * gate), where the gate is at most GLU_LIMIT, and
# the up projection is within that of 0. No other model can be given it.
CLAMPED_GLU, GLU_SLOPE, GLU_LIMIT = "clamped_glu", 1.702, 7.0
SCORINGS = ("softmax", "sigmoid")
_LARGEST_INT, _LARGEST_FLOAT = 2**63 - 1, 3.4e38  # that the kernels take
_LARGEST_GROUP = 128  # of an index: kSegment in csrc/scattered_attention.h


def check_fields(spec: Any) -> None:
    """Each field of a dataclass must have its declared type, since a file may hold anything. An
    `int` must also be positive, or may be 0 if that is its default."""
    for field in fields(spec):
        value, least = getattr(spec, field.name), 0 if field.default == 0 else 1
        if field.type is int and (type(value) is not int or value < least):
            raise ModelError(f"{field.name} must be a positive whole number, not {value!r}")
        if not _has_type(value, field.type):
            raise ModelError(f"{field.name} cannot be {value!r:.60}")


def _has_type(value: Any, declared: Any) -> bool:
    if get_origin(declared) is tuple:
        item_type, _ = get_args(declared)
        return isinstance(value, tuple) and all(_has_type(item, item_type) for item in value)
    if choices := get_args(declared):
        return any(_has_type(value, choice) for choice in choices)
    if declared is float:
        return type(value) in (int, float, np.float32, np.float64) and abs(value) <= _LARGEST_FLOAT
    return isinstance(value, declared) and (declared is not int or value <= _LARGEST_INT)


def check_activation(name: str) -> None:
    if name not in (*ACTIVATIONS, CLAMPED_GLU):
        raise ModelError(f"activation {name!r} is not supported (only {', '.join(ACTIVATIONS)})")


class SiteSpec(NamedTuple):
    """A place where a vector meets a matrix whose rows can be skipped."""

    name: str  # unique in its layer
    inputs: int
    outputs: int
    normed: bool  # whether it reads the residual after a norm, and not values made inside its part

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs


class Rope(NamedTuple):
    """How a token's position enters its queries and keys. `AttentionSpec` explains the fields."""

    frequencies: tuple[float, ...]
    growth: float
    growth_span: int


@dataclass(frozen=True)
class IndexSpec:
    """Chooses the positions that a token attends to, as Qwen4's indexer does.

    Its matrix gives each token `heads` queries and one key. Positions form groups, and a complete
    group's key is the mean of theirs. A token scores each such group by the sum over heads of
    relu(query * key). It sees the best groups, the earlier of equals, and its own unfinished one.

    Queries and the groups' keys have a norm, and then rotate, a key as its group's first position.
    They rotate by the attention's frequencies, up to the last that is not zero, so no field says
    how. Of n such, frequency j rotates elements j and j + n. That is transformers' order, so the
    index's tensors are not permuted as attention's heads are.
    """

    heads: int
    head_dim: int
    budget: int  # the positions in the groups that a token picks
    group: int  # positions

    def __post_init__(self) -> None:
        check_fields(self)
        if self.head_dim % 8:
            raise ModelError(f"an index's head size, {self.head_dim}, must be a multiple of 8")
        if self.budget % self.group or self.group > _LARGEST_GROUP:
            raise ModelError(
                f"an index's groups of {self.group} must divide its budget of {self.budget}, "
                f"and have at most {_LARGEST_GROUP} positions"
            )

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim


class KvSpec(NamedTuple):
    """The KV cache that a part reads."""

    kv_heads: int
    head_dim: int
    window: int  # the positions that a token sees, or 0 for all
    source: int | None  # the earlier layer whose cache it is, or None for its own
    queries: int  # the elements of a token's queries, each of which meets every position seen
    rope: Rope
    indexer: IndexSpec | None = None
    latent: bool = False  # whether its one head is stored once, as both key and value

    @property
    def position_bytes(self) -> int:
        """Of one position's keys and values in float16, without an index's."""
        return (2 if self.latent else 4) * self.kv_heads * self.head_dim

    def seen(self, positions: int, tokens: int = 1) -> int:
        """How many of the `positions` that these tokens have behind them they attend to."""
        index = self.indexer  # with it, a token's unfinished group is on average half full
        most = index.budget + index.group // 2 if index else self.window
        return min(positions, most * tokens or positions)

    def bytes_read(self, positions: int, tokens: int = 1) -> int:
        """By those tokens, in float16. One that cannot see all groups reads each group's key."""
        seen, index = self.seen(positions, tokens), self.indexer
        keys = 2 * index.head_dim * positions // index.group if index and seen < positions else 0
        return self.position_bytes * seen + keys

    def fits(self, other: "KvSpec") -> bool:
        """Whether one cache could serve both."""
        return self._replace(source=None, queries=other.queries) == other._replace(source=None)


@dataclass(frozen=True)
class NeuronSpec:
    """A set of neurons: those of an FFN, or of one expert."""

    width: int
    count: int
    activation: str
    gated: bool = True  # whether an up projection multiplies the activation
    relu_threshold: float = 0  # FATReLU: a gate at or below it gives zero

    def __post_init__(self) -> None:
        check_activation(self.activation)
        if self.activation == "drelu" and not self.gated:
            raise ModelError("activation 'drelu' needs a gated FFN")
        if not self.relu_threshold >= 0:
            raise ModelError(f"a ReLU's threshold cannot be {self.relu_threshold!r}")
        check_fields(self)

    @property
    def rectified(self) -> bool:
        """Whether a neuron that does not fire is exactly zero."""
        return self.activation in RECTIFIERS

    @property
    def sites(self) -> tuple[SiteSpec, SiteSpec]:
        """The first one's outputs are the gates, then any up projections."""
        halves = 2 if self.gated else 1
        return (
            SiteSpec("gate_up", self.width, halves * self.count, normed=True),
            SiteSpec("down", self.count, self.width, normed=False),
        )

    @property
    def weights(self) -> int:
        return sum(site.weights for site in self.sites)

    def with_activation(self, name: str) -> "NeuronSpec":
        return NeuronSpec(self.width, self.count, name, self.gated)

    def halves(self, gate_up: Any) -> tuple[Any, Any | None]:
        """The gates and any up projections, from the first site's output."""
        return gate_up[:, : self.count], gate_up[:, self.count :] if self.gated else None

    def fires(self, gate: Any, up: Any | None) -> Any:
        """(tokens, count) bool. Under a smooth activation, a positive gate counts."""
        fired = gate > self.relu_threshold
        return fired & (up > 0) if up is not None and self.activation == "drelu" else fired


@dataclass(frozen=True)
class Routing:
    """How a router's logits become a token's experts and their weights."""

    experts: int
    picks: int
    scoring: str = "softmax"  # over all experts; or the sigmoid of each
    renormalize: bool = True  # whether the picked scores are then made to add up to 1
    scale: float = 1  # multiplies the weights last
    # Neighbouring experts form groups, each worth the sum of its two best scores with their
    # preferences. A token picks only within the best groups, the earlier of equals.
    groups: int = 1
    kept_groups: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.picks <= self.experts:
            raise ModelError(f"a token cannot pick {self.picks} of {self.experts} experts")
        if self.scoring not in SCORINGS:
            raise ModelError(f"a router that scores by {self.scoring!r} is not supported")
        check_fields(self)
        size, rest = divmod(self.experts, self.groups)
        if rest or (self.grouped and size < 2):
            raise ModelError(f"{self.experts} experts cannot form {self.groups} groups")
        if self.kept_groups > self.groups or self.picks > self.kept_groups * size:
            raise ModelError(
                f"a token cannot pick {self.picks} experts in {self.kept_groups} "
                f"of {self.groups} groups"
            )

    @property
    def grouped(self) -> bool:
        return self.kept_groups < self.groups


@dataclass(frozen=True)
class ExpertsSpec:
    """Sets of neurons of one shape, of which each token runs the few that a router picks."""

    expert: NeuronSpec  # whose width need not be the model's
    routing: Routing

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def picked_sites(self) -> tuple[SiteSpec, ...]:
        """Each of an expert's sites, with as many rows as one token meets in all its picks."""
        return tuple(
            site._replace(name=f"experts.{site.name}", inputs=self.routing.picks * site.inputs)
            for site in self.expert.sites
        )
