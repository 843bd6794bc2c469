"""One description of a model, and one set of weight names, for every family."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

from hotcold.errors import ModelError
from hotcold.layer_spec import (
    ACTIVATIONS,
    CLAMPED_GLU,
    RECTIFIERS,
    AttentionSpec,
    DeltaSpec,
    ExpertsSpec,
    FfnSpec,
    LayerSpec,
    Routing,
)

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
