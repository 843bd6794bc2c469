"""Published models' shapes, for synthetic weights. Each function takes the number of layers."""

from dataclasses import replace

from benchmarks.common.synthetic_mixtures import mixture_config, qwen3_30b
from hotcold.config import Mixture, ModelConfig, Recurrence
from hotcold.parts.common.specs import Routing
from hotcold.parts.delta import DeltaSpec


def dense(layers: int, width: int, neurons: int, **sizes: int) -> ModelConfig:
    config = mixture_config(
        width=width, layers=layers, experts=1, picks=1, neurons=neurons, **sizes
    )
    return replace(config, mixture=None)


def mistral_7b(layers: int = 32) -> ModelConfig:
    sizes = {"heads": 32, "kv_heads": 8, "head_dim": 128, "vocab_size": 32000, "context": 8192}
    return dense(layers, 4096, 14336, **sizes)


def _qwen3_5(config: ModelConfig, value_heads: int) -> ModelConfig:
    recurrent = tuple(index for index in range(config.layers) if (index + 1) % 4)
    mixer = DeltaSpec(config.width, 16, value_heads, key_dim=128, value_dim=128, taps=4)
    return replace(config, gated_attention=True, recurrence=Recurrence(mixer, recurrent))


def qwen3_5_27b(layers: int = 64) -> ModelConfig:
    sizes = {"heads": 24, "kv_heads": 4, "head_dim": 256, "vocab_size": 248320}
    return _qwen3_5(dense(layers, 5120, 17408, **sizes), value_heads=48)


def qwen3_5_35b(layers: int = 40) -> ModelConfig:
    config = dense(layers, 2048, 4096, heads=16, kv_heads=2, head_dim=256, vocab_size=248320)
    mixture = Mixture(Routing(256, 8), neurons=512, shared_neurons=512, shared_gate=True)
    return _qwen3_5(replace(config, mixture=mixture), value_heads=32)


SHAPES = {"qwen3-30b-a3b": qwen3_30b, "qwen3.5-27b": qwen3_5_27b, "qwen3.5-35b-a3b": qwen3_5_35b}
