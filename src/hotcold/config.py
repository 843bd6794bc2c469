"""One description of a model, for every family: its tables, and each layer's parts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from hotcold.errors import ModelError
from hotcold.parts.common.layer import MOST_LAYERS, LayerSpec
from hotcold.parts.common.part import Part
from hotcold.parts.common.specs import NeuronSpec, check_fields
from hotcold.rows.widths import PUBLISHED_BITS, keeps_published, mixture_bits

_LONGEST_CONTEXT = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    width: int
    context: int  # the most tokens that the model was trained for
    norm_eps: float
    layer_specs: tuple[LayerSpec, ...]
    tied_head: bool = False
    end_tokens: tuple[int, ...] = ()
    masked: bool = False  # trained with its predictors in place, so prompts need them too
    logit_cap: float = 0  # unless 0, logits become cap * tanh(logit / cap)
    embedding_scale: float = 1

    def __post_init__(self) -> None:
        check_fields(self)
        if not self.layer_specs:
            raise ModelError("a model must have a layer")
        if self.layers > MOST_LAYERS or self.context > _LONGEST_CONTEXT:
            raise ModelError(f"{self.layers} layers with a context of {self.context} are too many")
        for index, layer in enumerate(self.layer_specs):
            if any(part.width != self.width for part in layer.parts):
                raise ModelError(f"layer {index} does not have the model's width, {self.width}")
            if layer.streams != self.streams:
                raise ModelError(f"layer {index} does not have the model's {self.streams} streams")
            if any(count < self.vocab_size for count, _ in layer.tables.values()):
                raise ModelError(f"layer {index} does not have an embedding for each token")
            if (kv := layer.kv) and kv.source is not None:
                shared = self.layer_specs[kv.source].own_kv if 0 <= kv.source < index else None
                if not shared or not shared.fits(kv):
                    raise ModelError(f"layer {index} has no earlier keys and values to share")

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def streams(self) -> int:
        """Of the residual. Each starts as the token's embedding, and the head reads the first."""
        return self.layer_specs[0].streams

    @property
    def hidden_size(self) -> int:
        """The floats of a token that go from layer to layer: its streams, side by side."""
        return self.streams * self.width

    @cached_property
    def routed(self) -> bool:
        """Whether any layer has experts."""
        return any(layer.experts for layer in self.layer_specs)

    @cached_property
    def first_neurons(self) -> NeuronSpec | None:
        """Those of the first FFN or expert. All others have the same activation."""
        each = (spec.experts.expert if spec.experts else spec.neurons for spec in self.layer_specs)
        return next(filter(None, each), None)

    @property
    def activation(self) -> str | None:
        return self.first_neurons.activation if self.first_neurons else None

    @property
    def rectified(self) -> bool:
        """Whether a neuron that does not fire is exactly zero."""
        return self.first_neurons is not None and self.first_neurons.rectified

    @cached_property
    def ffn_units(self) -> int:
        """How many counts the profile has for a layer: one a neuron, or in a mixture one an
        expert. A mixture's other layers count nothing, and a narrower FFN leaves zeros."""
        return max(layer.units for layer in self.layer_specs if layer.experts or not self.routed)

    @cached_property
    def kv_sources(self) -> set[int]:
        """The layers whose keys and values later ones read."""
        caches = (layer.kv for layer in self.layer_specs)
        return {kv.source for kv in caches if kv and kv.source is not None}

    @cached_property
    def slides(self) -> bool:
        """Whether any layer sees only a window of the latest positions."""
        return any(layer.kv and layer.kv.window for layer in self.layer_specs)

    @cached_property
    def snapshot_bytes(self) -> int:
        """What all recurrent layers together keep of one position of a sequence."""
        return sum(layer.snapshot_bytes for layer in self.layer_specs)

    @property
    def short_context(self) -> int | None:
        """If a longer context changes the model's arithmetic, the longest that does not."""
        parts = (part for layer in self.layer_specs for part in layer.parts)
        return min((part.short_context for part in parts if part.short_context), default=None)

    @cached_property
    def block_weights(self) -> int:
        """The number of weights that a token meets in all layers. Sparsity is a share of it."""
        return sum(layer.weights for layer in self.layer_specs)

    def split_bits(self, bits: float, published: bool = False) -> tuple[float, float]:
        """The bits of what every token reads and those of routed experts, for this mean.

        `published` says that the source has quantized its experts, which may then be kept.
        """
        layers = [layer.experts for layer in self.layer_specs if layer.experts]
        if not layers or bits == 16:
            return bits, bits
        routed = sum(spec.routing.experts * spec.expert.weights for spec in layers)
        picked = sum(spec.routing.picks * spec.expert.weights for spec in layers)
        others, experts = mixture_bits(bits, self.block_weights - picked, routed, picked / routed)
        return others, PUBLISHED_BITS if published and keeps_published(bits) else experts

    @property
    def parameters(self) -> int:
        """The number of weights in all matrices that are quantized, but for n-grams."""
        tables = 1 if self.tied_head else 2
        blocks = sum(layer.stored_weights for layer in self.layer_specs)
        return blocks + tables * self.vocab_size * self.width

    @property
    def ngram_weights(self) -> int:
        return sum(layer.ngrams.weights for layer in self.layer_specs if layer.ngrams)

    def for_context(self, context: int) -> "ModelConfig":
        return self.changed(lambda part: part.for_context(context))

    def with_activation(self, name: str) -> "ModelConfig":
        return self.changed(lambda part: part.with_activation(name))

    def changed(self, change: Callable[[Part], Part]) -> "ModelConfig":
        return replace(self, layer_specs=tuple(spec.changed(change) for spec in self.layer_specs))
