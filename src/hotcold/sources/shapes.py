"""Models known only by their shape and skew, for planning before anything is downloaded."""

from dataclasses import dataclass, fields, replace
from functools import partial

from hotcold.config import ModelConfig
from hotcold.errors import InputError, check_number
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.part import Part
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.mixture import MixtureSpec

HOT_FIRINGS = 0.8  # the share of firings that `skew` refers to
_MOST = {"layers": 512, "width": 1 << 16, "ffn_width": 1 << 18, "experts": 1 << 12}


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    width: int
    ffn_width: int  # in a mixture, that of each expert
    heads: int
    kv_heads: int
    vocab_size: int
    context: int = 2048
    gated: bool = False
    activation: str = "relu"  # without a rectifier there are no predictors, and FFNs move whole
    fired: float = 0.1  # the share of neurons, for a token
    skew: float = 0.26  # the share of neurons, or of experts, that gives HOT_FIRINGS
    predictors: float = 0.08  # their size, as a share of the model's parameters
    head_dim: int | None = None  # by default, width / heads
    window: int | None = None  # the positions that every other layer sees
    experts: int | None = None  # in each layer. `picks` then takes the place of `fired`
    picks: int | None = None
    four_bit_experts: bool = False  # whether they are published, and kept, at 4.25 bits

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int or (field.type == int | None and value is not None):
                check_number(field.name, value, 1, _MOST.get(field.name, 1 << 24), whole=True)
            if field.type is float and not (type(value) in (int, float) and 0 < value < 1):
                raise InputError(f"{field.name} must lie between 0 and 1, not {value!r}")
            if field.type is bool and type(value) is not bool:
                raise InputError(f"{field.name} must be true or false, not {value!r}")
        if (self.experts is None) != (self.picks is None):
            raise InputError("a mixture needs both experts and picks")
        _ = self.config  # its parts check the rest
        if not HOT_FIRINGS * self.active < self.skew <= HOT_FIRINGS:
            least = f"{HOT_FIRINGS} * {'picks / experts' if self.experts else 'fired'}"
            raise InputError(f"skew must be above {least} and at most {HOT_FIRINGS}")

    @property
    def active(self) -> float:
        """The share of neurons or experts that a token needs."""
        return self.picks / self.experts if self.experts and self.picks else self.fired

    @property
    def mixer(self) -> AttentionSpec:
        size = self.head_dim or self.width // self.heads
        return AttentionSpec(self.width, self.heads, self.kv_heads, size, (0.0,) * (size // 2))

    @property
    def config(self) -> ModelConfig:
        neurons = NeuronSpec(self.width, self.ffn_width, self.activation, self.gated)
        ffn: Part = FfnSpec(neurons)
        if self.experts and self.picks:
            ffn = MixtureSpec(self.width, ExpertsSpec(neurons, Routing(self.experts, self.picks)))
        pair = [LayerSpec((replace(self.mixer, window=w), ffn)) for w in (self.window or 0, 0)]
        return ModelConfig(
            vocab_size=self.vocab_size,
            width=self.width,
            context=self.context,
            norm_eps=1e-5,
            layer_specs=tuple(pair[index % 2] for index in range(self.layers)),
        )


# Sizes are the published ones. Sparsity and skew are the paper's for OPT-30B and for ReLU Llama;
# the other two borrow OPT-30B's. The mixtures borrow the skew measured on Granite 3.1 1B-A400M.
_OPT = partial(Shape, vocab_size=50272, fired=0.03)
_LLAMA = partial(Shape, vocab_size=32000, context=4096, gated=True, fired=0.2, skew=0.43)
_FALCON = partial(Shape, vocab_size=65024, fired=0.03)
_MIXTURE = partial(Shape, gated=True, activation="silu", skew=0.5, experts=128)
_QWEN = partial(_MIXTURE, vocab_size=151936, context=40960, head_dim=128, picks=8)
_GPT_OSS = partial(_MIXTURE, vocab_size=201088, context=131072, head_dim=64, window=128, picks=4)
NAMED = {
    "opt-30b": _OPT(layers=48, width=7168, ffn_width=28672, heads=56, kv_heads=56),
    "falcon-40b": _FALCON(layers=60, width=8192, ffn_width=32768, heads=128, kv_heads=8),
    "llama-70b": _LLAMA(layers=80, width=8192, ffn_width=28672, heads=64, kv_heads=8),
    "opt-175b": _OPT(layers=96, width=12288, ffn_width=49152, heads=96, kv_heads=96),
    "qwen3-30b-a3b": _QWEN(layers=48, width=2048, ffn_width=768, heads=32, kv_heads=4),
    "gpt-oss-120b": _GPT_OSS(
        layers=36, width=2880, ffn_width=2880, heads=64, kv_heads=8, four_bit_experts=True
    ),
}
