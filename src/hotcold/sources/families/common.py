"""What the families share: how one is declared, and the parts and settings that most have alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.mixture import MixtureSpec
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layers, Layout
from hotcold.sources.settings import Settings

# Far above any real model's. They keep a wrong number from exhausting memory or an int32.
LIMITS = {"layers": 4096, "head_dim": 4096, "context": 2**31 - 1}
_MOST_EXPERTS = 1 << 14

_ACTIVATIONS = {  # by transformers' names
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
_KEYS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "neurons": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "context": "max_position_embeddings",
}
FULL, SLIDING = "full_attention", "sliding_attention"
Check = Callable[[Settings], None]


@dataclass(frozen=True)
class Architecture:
    """A value of GGUF's `general.architecture`, and how the keys under it become a layout."""

    name: str
    describe: Callable[[Keys], Layout]
    has_experts: bool = False  # whether it may
    has_groups: bool = False  # whether its router may pick within groups of experts
    checks: tuple[Check, ...] = ()  # they need no tensors, and so can precede a download
    is_powerinfer: bool = False
    pre: str = ""  # how its tokenizer cuts text, for a file that does not tell
    # For other keys of the tokenizer that a file leaves out.
    tokenizer_defaults: Mapping[str, bool] = field(default_factory=dict)
    strips_after_controls: bool = False  # whether those tokens swallow the white space after them


@dataclass(frozen=True)
class Family:
    """How a config.json of one `model_type` becomes a layout, and how its GGUF files do."""

    describe: Callable[[Settings], Layout]
    # For keys that config.json leaves out. A key that it sets to null does not get its default.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    architectures: Sequence[Architecture] = ()  # none, if its files have another family's
    has_experts: bool = False
    layers_differ: bool = False  # whether it reads `per_layer_config`


def only(key: str, *values: object) -> Check:
    def check(keys: Settings) -> None:
        if key in keys and keys.values[key] not in values:
            raise keys.unsupported(key, ", ".join(map(str, values)))

    return check


def activation(settings: Settings, key: str, default: str) -> str:
    name = settings.text(key, default)
    if name not in _ACTIVATIONS:
        raise settings.unsupported(key, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def decoder_layer(
    *,
    width: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    neurons: int,
    activation: str,
    gated: bool = True,
    block: str = "serial",
    **attention: Any,
) -> LayerSpec:
    """Attention, as yet without positions, and an FFN."""
    mixer = AttentionSpec(width, heads, kv_heads, head_dim, (0.0,) * (head_dim // 2), **attention)
    return LayerSpec((mixer, FfnSpec(NeuronSpec(width, neurons, activation, gated))), block)


def read_config(
    settings: Settings, keys: Mapping[str, str] | None = None, **known: Any
) -> ModelConfig:
    """Every layer is a `decoder_layer`. `keys` respells sizes, and `known` gives fields."""
    keys = {**_KEYS, **(keys or {})}
    found: dict[str, Any] = known | {
        ours: settings.count(key) for ours, key in keys.items() if ours not in known
    }
    found.setdefault("kv_heads", found["heads"])
    found.setdefault("head_dim", found["width"] // found["heads"])
    for name, limit in LIMITS.items():
        if found[name] > limit:
            raise ModelError(f"{keys.get(name, name)} is {found[name]}; the most is {limit}")
    whole = {name: found.pop(name) for name in ("vocab_size", "context", "norm_eps")}
    layers = found.pop("layers")
    return ModelConfig(
        width=found["width"],
        layer_specs=(decoder_layer(**found),) * layers,
        tied_head=settings.flag("tie_word_embeddings"),
        end_tokens=tuple(settings.several("eos_token_id", int)),
        **whole,
    )


def typed_layers(
    settings: Settings, layers: range, kind: str, usual: Callable[[int], object]
) -> list[int]:
    """Those of this kind in `layer_types`, or without that key the `usual` ones."""
    if not (kinds := settings.several("layer_types", str)):
        return list(filter(usual, layers))
    if len(kinds) != len(layers) or set(kinds) - {FULL, kind}:
        raise settings.unsupported("layer_types", f"{FULL} or {kind} for each layer")
    return [layer for layer in layers if kinds[layer] == kind]


def with_windows(layout: Layout, settings: Settings, usual: Callable[[int], object]) -> Layout:
    return with_window(layout, settings, typed_layers(settings, layout.layers, SLIDING, usual))


def with_window(layout: Layout, settings: Settings, layers: Layers = None) -> Layout:
    """Whatever `layer_types` says, which some families pass over."""
    return windowed(layout, settings.count("sliding_window", 0), layers)


def switched_window(settings: Settings) -> Settings:
    """Qwen's `sliding_window` counts only if `use_sliding_window` is true."""
    is_on = settings.flag("use_sliding_window")
    return settings if is_on else settings.over({"sliding_window": None})


def windowed(layout: Layout, window: int, layers: Layers = None) -> Layout:
    """A window of 0, or one as long as the context, changes nothing."""
    if window >= layout.config.context:
        return layout
    return layout.with_parts(AttentionSpec, layers, window=window)


def with_neurons(layout: Layout, layers: Layers = None, **fields: Any) -> Layout:
    def changed(ffn: FfnSpec) -> FfnSpec:
        return replace(ffn, neurons=replace(ffn.neurons, **fields))

    return layout.replacing(FfnSpec, changed, layers)


def read_routing(
    settings: Settings, keys: Sequence[str], usual: tuple[int, int], **way: Any
) -> Routing:
    """`keys` spell the number of experts. `usual` is the family's number of experts and of picks,
    and `way` has other fields."""
    counts = {key: settings.count(key, most=_MOST_EXPERTS) for key in keys if key in settings}
    if len(set(counts.values())) > 1:
        raise ModelError(f"{' and '.join(counts)} disagree")
    experts = max(counts.values(), default=usual[0])
    return Routing(experts, settings.count("num_experts_per_tok", usual[1]), **way)


def in_groups(routing: Routing, groups: int, kept: int) -> Routing:
    """To keep all groups is to have none."""
    return replace(routing, groups=groups, kept_groups=kept) if kept < groups else routing


def with_experts(
    layout: Layout,
    routing: Routing,
    neurons: int | None = None,
    shared: int = 0,
    layers: Layers = None,
    **options: bool,
) -> Layout:
    """Mixtures in place of FFNs. `neurons` are each expert's, if not as many as the FFN's."""
    if layers is not None and not layers:
        raise ModelError(f"the layers without experts do not fit {layout.config.layers} layers")

    def mixture(ffn: FfnSpec) -> MixtureSpec:
        expert = replace(ffn.neurons, count=neurons or ffn.neurons.count)
        common = replace(ffn.neurons, count=shared) if shared else None
        return MixtureSpec(ffn.width, ExpertsSpec(expert, routing), common, **options)

    return layout.replacing(FfnSpec, mixture, layers)
