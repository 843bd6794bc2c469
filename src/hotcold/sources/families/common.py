"""What the families share: how one is declared, and the settings that most spell alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hotcold.errors import ModelError
from hotcold.sources.flat import ModelConfig
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings

# Far above any real model's. They keep a wrong number from exhausting memory or an int32.
LIMITS = {"layers": 4096, "head_dim": 4096, "context": 2**31 - 1}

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
    "ffn_width": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "context": "max_position_embeddings",
}
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Family:
    describe: Callable[[Settings], Layout]
    # For keys that config.json leaves out. A key that it sets to null does not get its default.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    has_experts: bool = False
    layers_differ: bool = False  # whether it reads `per_layer_config`


def activation(settings: Settings, key: str, default: str) -> str:
    name = settings.text(key, default)
    if name not in _ACTIVATIONS:
        raise settings.unsupported(key, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def read_config(
    settings: Settings, keys: Mapping[str, str] | None = None, **known: Any
) -> ModelConfig:
    """A config without rotary positions. `keys` respells sizes, and `known` gives fields."""
    keys = {**_KEYS, **(keys or {})}
    found = {ours: settings.count(key) for ours, key in keys.items() if ours not in known} | known
    found.setdefault("kv_heads", found["heads"])
    found.setdefault("head_dim", found["width"] // found["heads"])
    for name, limit in LIMITS.items():
        if found[name] > limit:
            key = keys.get(name, name)
            raise ModelError(f"{settings.where}: {key} is {found[name]}; the most is {limit}")
    found["rope_frequencies"] = (0.0,) * (found["head_dim"] // 2)
    found["tied_head"] = settings.flag("tie_word_embeddings")
    found["end_tokens"] = tuple(settings.several("eos_token_id", int))
    return settings.build(ModelConfig, **found)


def with_windows(layout: Layout, settings: Settings, slides: Callable[[int], bool]) -> Layout:
    """`slides` says which layers have the window, in a config that has no `layer_types`."""
    kinds = settings.several("layer_types", str) or [
        SLIDING if slides(layer) else FULL for layer in range(layout.config.layers)
    ]
    return _windowed(layout, settings, kinds)


def with_window_everywhere(layout: Layout, settings: Settings) -> Layout:
    """For the families that pass over `layer_types`."""
    return _windowed(layout, settings, [SLIDING] * layout.config.layers)


def switched_window(settings: Settings) -> Settings:
    """Qwen's `sliding_window` counts only if `use_sliding_window` is true."""
    if settings.flag("use_sliding_window"):
        return settings
    return Settings(settings.values | {"sliding_window": None}, settings.where)


def _windowed(layout: Layout, settings: Settings, kinds: list[str]) -> Layout:
    config = layout.config
    if len(kinds) != config.layers or set(kinds) - {FULL, SLIDING}:
        raise settings.unsupported("layer_types", f"{FULL} or {SLIDING} for each layer")
    window = min(settings.count("sliding_window", config.context), config.context)
    # A window as long as the context matters only as the mark of a layer with its own frequencies.
    if SLIDING not in kinds or (window == config.context and not config.window_frequencies):
        return layout
    windows = tuple(window if kind == SLIDING else 0 for kind in kinds)
    return replace(layout, config=replace(config, windows=windows))
