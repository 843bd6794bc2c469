"""Published models' shapes, for synthetic weights. Each function takes the number of layers."""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from benchmarks.common.synthetic_mixtures import mixture_config, qwen3_30b, with_layers
from hotcold.config import ModelConfig
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.part import Part
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.mamba import MambaSpec
from hotcold.parts.mixture import MixtureSpec


def dense(layers: int, width: int, neurons: int, **sizes: Any) -> ModelConfig:
    return mixture_config(width=width, layers=layers, experts=0, picks=0, neurons=neurons, **sizes)


def mistral_7b(layers: int = 32) -> ModelConfig:
    sizes = {"heads": 32, "kv_heads": 8, "head_dim": 128, "vocab_size": 32000, "context": 8192}
    return dense(layers, 4096, 14336, **sizes)


def _qwen3_5(config: ModelConfig, value_heads: int, mixture: Part | None = None) -> ModelConfig:
    attention, ffn = config.layer_specs[0].parts
    assert isinstance(attention, AttentionSpec)
    attention = replace(attention, gated=True, qk_norms="head")
    delta = DeltaSpec(config.width, 16, value_heads, key_dim=128, value_dim=128, taps=4)
    mixers = (delta if (index + 1) % 4 else attention for index in range(config.layers))
    return with_layers(config, ((mixer, mixture or ffn) for mixer in mixers))


def qwen3_5_27b(layers: int = 64) -> ModelConfig:
    sizes = {"heads": 24, "kv_heads": 4, "head_dim": 256, "vocab_size": 248320}
    return _qwen3_5(dense(layers, 5120, 17408, **sizes), value_heads=48)


def qwen3_5_35b(layers: int = 40) -> ModelConfig:
    config = dense(layers, 2048, 4096, heads=16, kv_heads=2, head_dim=256, vocab_size=248320)
    expert = NeuronSpec(2048, 512, "silu")
    mixture = MixtureSpec(2048, ExpertsSpec(expert, Routing(256, 8)), expert, shared_gate=True)
    return _qwen3_5(config, value_heads=32, mixture=mixture)


def nemotron_3_nano(layers: int = 52) -> ModelConfig:
    """Each layer has one part: Mamba-2, experts or attention. Seven have the model's mix."""
    config = dense(layers, 2688, 1856, heads=32, kv_heads=2, head_dim=128, vocab_size=131072)
    expert = NeuronSpec(2688, 1856, "relu2", gated=False)
    experts = ExpertsSpec(expert, Routing(128, 6, scoring="sigmoid"))
    parts = {
        "M": MambaSpec(2688, 64, 64, groups=8, state_size=128, taps=4, norm_eps=config.norm_eps),
        "E": MixtureSpec(2688, experts, replace(expert, count=3712), preference=True),
        "*": replace(config.layer_specs[0].parts[0], frequencies=(0.0,) * 64),
    }
    return with_layers(config, ([parts[kind]] for kind in islice(cycle("MEMEM*E"), layers)))


SHAPES = {
    "qwen3-30b-a3b": qwen3_30b,
    "qwen3.5-27b": qwen3_5_27b,
    "qwen3.5-35b-a3b": qwen3_5_35b,
    "nemotron-3-nano-30b-a3b": nemotron_3_nano,
}
