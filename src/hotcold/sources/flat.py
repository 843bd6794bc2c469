"""The flat description that the readers still make, and its conversion to parts."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hotcold import config as new_config
from hotcold.errors import ModelError
from hotcold.parts.common import weights as new
from hotcold.parts.common.specs import ACTIVATIONS, CLAMPED_GLU, RECTIFIERS, Routing, SiteSpec
from hotcold.parts.common.weights import Expert, Neurons, Norm, Router, Site
from hotcold.parts.version_2 import layers_of_version_2
from hotcold.rows.base import Rows

_MOST_TAPS = 16
HEAD_NORMS = ("query_norm", "key_norm")
OUTPUT_NORMS = ("attention_output_norm", "ffn_output_norm")
EXPERT_NORMS = ("shared_output_norm", "experts_output_norm")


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


# serial: norm, attention, norm, FFN. parallel: both read the layer's input, each through its norm.
# post_norm: both read the residual as it is, and each norm replaces it afterwards.
BLOCKS = ("serial", "parallel", "post_norm")


@dataclass(frozen=True)
class Mixture:
    """The experts of a model. All its routed layers are alike."""

    routing: Routing
    neurons: int  # of each expert
    shared_neurons: int = 0  # of the expert that every token runs, if there is one
    shared_gate: bool = False  # as in `ExpertsSpec`
    dense_layers: tuple[int, ...] = ()  # those with an ordinary FFN, of `ModelConfig.ffn_width`


@dataclass(frozen=True)
class Recurrence:
    """The layers that have a Gated DeltaNet in place of attention. All are alike."""

    mixer: DeltaSpec
    layers: tuple[int, ...]


@dataclass(frozen=True)
class ModelConfig:
    """The sizes and arithmetic of a decoder."""

    vocab_size: int
    width: int
    ffn_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int  # the most tokens that the model was trained for
    norm_eps: float
    activation: str
    # Radians per position. Frequency j turns elements j and j + head_dim / 2 of a head.
    # It is zero where they do not turn.
    rope_frequencies: tuple[float, ...]
    tied_head: bool
    end_tokens: tuple[int, ...]
    gated: bool = True  # whether an up projection multiplies the activation
    relu_threshold: float = 0  # FATReLU: a gate at or below it gives zero
    block: str = "serial"
    masked: bool = False  # trained with its predictors in place, so prompts need them too
    windows: tuple[int, ...] = ()  # if any layer slides: the positions that each sees, 0 for all
    window_frequencies: tuple[float, ...] = ()  # if sliding layers have rotary ones of their own
    long_frequencies: tuple[float, ...] = ()  # LongRoPE: for contexts above `short_context`
    short_context: int | None = None
    attention_cap: float = 0  # unless 0, scores become cap * tanh(score / cap)
    logit_cap: float = 0
    embedding_scale: float = 1
    without_positions: tuple[int, ...] = ()  # the layers that have no rotary positions (NoPE)
    mixture: Mixture | None = None
    whole_qk_norms: bool = False  # the norms of queries and keys span all heads, and not each
    gated_attention: bool = False  # as `AttentionSpec.gated`
    recurrence: Recurrence | None = None
    query_growth: float = 0  # these two: as in `AttentionSpec`
    growth_span: int = 1
    # If sliding layers have heads of their own shape. `window_frequencies` then gives their size.
    window_kv_heads: int | None = None
    value_norms: bool = False  # as `AttentionSpec.value_norm`
    keys_as_values: bool = False  # in the layers that have no window
    # So many last layers read the keys and values of the latest layer before them of their kind.
    borrowers: int | None = None
    borrower_ffn_width: int | None = None  # if theirs differs
    layer_input_size: int | None = None  # of the embedding that each layer has of its own

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and (type(value) is not int or value < 1):
                raise ModelError(f"{field.name} must be a positive whole number, not {value!r}")
        shapes = [(self.kv_heads, self.head_dim)]
        if self.window_kv_heads is not None:
            shapes.append((self.window_kv_heads, 2 * len(self.window_frequencies)))
        for kv_heads, head_dim in shapes:
            if kv_heads < 1 or self.heads % kv_heads:
                raise ModelError(f"{self.heads} heads cannot share {kv_heads} key-value heads")
            if head_dim % 8 or not head_dim:
                raise ModelError(f"head size {head_dim} is not supported: use a multiple of 8")
        if len(self.windows) not in (0, self.layers) or min(self.windows, default=0) < 0:
            raise ModelError(f"the sliding windows do not fit {self.layers} layers")
        if not set(self.without_positions) <= set(range(self.layers)):
            raise ModelError(f"the layers without positions do not fit {self.layers} layers")
        alike = () if self.window_kv_heads else self.window_frequencies
        others = filter(None, (alike, self.long_frequencies))
        if any(2 * len(found) != self.head_dim for found in (self.rope_frequencies, *others)):
            raise ModelError(f"the rotary frequencies do not fit a head of size {self.head_dim}")
        if self.activation not in (*ACTIVATIONS, CLAMPED_GLU):
            known = ", ".join(ACTIVATIONS)
            raise ModelError(f"activation {self.activation!r} is not supported (only {known})")
        if self.activation == "drelu" and not self.gated:
            raise ModelError("activation 'drelu' needs a gated FFN")
        if not self.relu_threshold >= 0:
            raise ModelError(f"a ReLU's threshold cannot be {self.relu_threshold!r}")
        if self.block not in BLOCKS:
            raise ModelError(f"layers of the kind {self.block!r} are not supported")
        if self.mixture and not set(self.mixture.dense_layers) < set(range(self.layers)):
            raise ModelError(f"the layers without experts do not fit {self.layers} layers")
        if self.recurrence and not set(self.recurrence.layers) <= set(range(self.layers)):
            raise ModelError(f"the recurrent layers do not fit {self.layers} layers")
        if self.borrowers is not None:
            kinds = set(self.windows) or {0}
            lent = set((self.windows or (0,) * self.layers)[: self.layers - self.borrowers])
            if not 0 < self.borrowers < self.layers or lent != kinds:
                raise ModelError(f"{self.borrowers} layers have no keys and values to borrow")

    @property
    def rectified(self) -> bool:
        """Whether a neuron that does not fire is exactly zero."""
        return self.activation in RECTIFIERS

    def for_context(self, context: int) -> "ModelConfig":
        """LongRoPE is chosen once, by the context: changing it midway would spoil the KV cache."""
        if self.short_context and context > self.short_context:
            return replace(self, rope_frequencies=self.long_frequencies)
        return self

    def attention(self, index: int) -> AttentionSpec:
        """What the layer has, unless it is recurrent."""
        window = self.windows[index] if self.windows else 0
        frequencies = self.rope_frequencies
        if index in self.without_positions:
            frequencies = (0.0,) * len(frequencies)
        elif window and self.window_frequencies:
            frequencies = self.window_frequencies
        return AttentionSpec(
            self.width,
            self.heads,
            self.window_kv_heads if window and self.window_kv_heads else self.kv_heads,
            2 * len(frequencies),
            frequencies,
            window=window,
            cap=self.attention_cap,
            norm_eps=self.norm_eps,
            gated=self.gated_attention,
            growth=self.query_growth,
            growth_span=self.growth_span,
            value_norm=self.value_norms,
            keys_as_values=self.keys_as_values and not window,
            lender=self._lender(index),
        )

    def _lender(self, index: int) -> int | None:
        if not self.borrowers or index < (first := self.layers - self.borrowers):
            return None
        windows = self.windows or (0,) * self.layers
        return max(layer for layer in range(first) if windows[layer] == windows[index])

    @cached_property
    def lenders(self) -> set[int]:
        """The layers whose keys and values later ones read."""
        return {found for found in map(self._lender, range(self.layers)) if found is not None}

    def ffn_neurons(self, index: int) -> int:
        """Of the layer's ordinary FFN, if it has one."""
        if self.borrower_ffn_width and self._lender(index) is not None:
            return self.borrower_ffn_width
        return self.ffn_width

    def layer(self, index: int) -> LayerSpec:
        mixer: AttentionSpec | DeltaSpec = self.attention(index)
        if self.recurrence and index in self.recurrence.layers:
            mixer = self.recurrence.mixer
        mixture = self.mixture
        if mixture is None or index in mixture.dense_layers:
            return LayerSpec(mixer, self._ffn(self.ffn_neurons(index)))
        experts = ExpertsSpec(
            expert=self._ffn(mixture.neurons),
            routing=mixture.routing,
            shared=self._ffn(mixture.shared_neurons) if mixture.shared_neurons else None,
            shared_gate=mixture.shared_gate,
        )
        return LayerSpec(mixer, experts)

    @property
    def snapshot_bytes(self) -> int:
        """What all recurrent layers together keep of one position of a sequence."""
        recurrence = self.recurrence
        return recurrence.mixer.snapshot_bytes * len(recurrence.layers) if recurrence else 0

    @property
    def dense_ffn(self) -> FfnSpec:
        """That of the layers without experts."""
        return self._ffn(self.ffn_width)

    def _ffn(self, neurons: int) -> FfnSpec:
        return FfnSpec(self.width, neurons, self.activation, self.gated, self.relu_threshold)

    def norm_size(self, name: str, index: int = 0) -> int:
        """How many values the layer's norm of this name spans."""
        spec = self.attention(index)
        heads = {"query_norm": spec.heads, "key_norm": spec.kv_heads}
        if name not in heads:
            return self.width
        return heads[name] * spec.head_dim if self.whole_qk_norms else spec.head_dim

    @property
    def ffn_units(self) -> int:
        """How many counts the profile has for a layer: one a neuron, or in a mixture one an
        expert. A mixture's dense layers count nothing, and a narrower FFN leaves zeros."""
        if self.mixture:
            return self.mixture.routing.experts
        return max(self.ffn_width, self.borrower_ffn_width or 0)

    @cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        return tuple(map(self.layer, range(self.layers)))

    @cached_property
    def block_weights(self) -> int:
        """The number of weights that a token meets in all layers. Sparsity is a share of it."""
        return sum(layer.weights for layer in self.layer_specs)

    @property
    def parameters(self) -> int:
        """The number of weights in all matrices."""
        tables = 1 if self.tied_head else 2
        blocks = sum(layer.stored_weights for layer in self.layer_specs)
        blocks += self.layers * (self.layer_input_size or 0) * (self.vocab_size + 2 * self.width)
        return blocks + tables * self.vocab_size * self.width


@dataclass(frozen=True, eq=False)
class Experts:
    """A layer's routed experts. They have one mix of row formats, and share their thresholds: a
    row is read if its score times the router's weight for the expert reaches them."""

    router: Router
    each: Sequence[Expert]  # a checkpoint's are read one at a time, whenever they are indexed
    shared_gate: Router | None = None  # one row, whose sigmoid weighs the shared expert
    stored: Sequence[Expert] | None = None  # a checkpoint's, in its own rows, if we can run those


class DeltaWeights(NamedTuple):
    """What a Gated DeltaNet has beside its two sites."""

    # (2 * value_heads, width): how strongly a token writes to each head, then how far each decays.
    # They are never quantized or skipped: they are few, and an error would outlast its token.
    rates: Rows
    convolution: np.ndarray  # (taps, channels), the oldest token's first
    # Both (value_heads,): a matrix decays by exp(scale * softplus(rate + bias)).
    decay_bias: np.ndarray
    decay_scale: np.ndarray
    norm: np.ndarray  # (value_dim,): the weight of the RMSNorm of each head's output


class LayerInputWeights(NamedTuple):
    """A layer's own embedding: `norm(projection(activation(gate(hidden)) * table[token]))`."""

    table: Rows  # (vocabulary, size)
    gate: Rows  # (size, width); these two are small, and never quantized or skipped
    projection: Rows  # (width, size)
    norm: Norm


@dataclass(frozen=True, eq=False)
class LayerWeights:
    attention_norm: Norm
    ffn_norm: Norm
    sites: Mapping[str, Site]  # by the names in its LayerSpec; `neurons` replaces gate_up
    neurons: Neurons | None = None
    # The profile, (ffn_units,) float32: how often each neuron fired, or each expert was picked.
    counts: np.ndarray | None = None
    more_norms: Mapping[str, Norm] = field(default_factory=dict)  # by the names above
    experts: Experts | None = None  # with them, gate_up and down in `sites` are the shared expert's
    delta: DeltaWeights | None = None  # in a recurrent layer
    sinks: np.ndarray | None = None  # (heads,): see `AttentionSpec.sinks`
    layer_input: LayerInputWeights | None = None
    output_scale: np.ndarray | None = None  # (1,): multiplies the residual after the layer


def as_parts(old: LayerWeights) -> new.LayerWeights:
    norms = {"attention_norm": old.attention_norm, "ffn_norm": old.ffn_norm, **old.more_norms}
    vectors: dict[str, Any] = {"sinks": old.sinks, "output_scale": old.output_scale}
    matrices, tables, experts = {}, {}, None
    if old.delta:
        vectors |= {f"delta.{n}": v for n, v in old.delta._asdict().items() if n != "rates"}
        matrices["delta.rates"] = old.delta.rates
    if own := old.layer_input:
        tables["input.table"], norms["input.norm"] = own.table, own.norm
        matrices |= {"input.gate": own.gate, "input.projection": own.projection}
    if old.experts:
        router = old.experts.router
        experts, matrices["router"] = new.Experts(old.experts.each, old.experts.stored), router.rows
        vectors |= {"router.preference": router.preference, "router.bias": router.bias}
        if old.experts.shared_gate:
            matrices["shared_gate"] = old.experts.shared_gate.rows
    vectors = {name: value for name, value in vectors.items() if value is not None}
    return new.LayerWeights(
        sites=old.sites,
        norms=norms,
        vectors=vectors,
        matrices=matrices,
        tables=tables,
        neurons=old.neurons,
        experts=experts,
        counts=old.counts,
    )


def config_of_parts(old: ModelConfig, layer: Any) -> new_config.ModelConfig:
    names = set()
    for index in range(old.layers):
        weights = layer(index)
        names |= {f"layers.{index}.{name}" for name in (*weights.norms, *weights.vectors)}
    kept = {f.name: getattr(old, f.name) for f in fields(new_config.ModelConfig)}
    kept["layer_specs"] = layers_of_version_2(asdict(old), names)
    return new_config.ModelConfig(**kept)
