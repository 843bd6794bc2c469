"""Models known only by their shape and skew, for planning before anything is downloaded."""

from dataclasses import MISSING, dataclass, fields, replace
from functools import partial
from pathlib import Path

import numpy as np

from hotcold.config import Mixture, ModelConfig
from hotcold.errors import Error, InputError
from hotcold.formats.manifest import Manifest, Recipe
from hotcold.parts.common.specs import ExpertsSpec, Routing
from hotcold.parts.common.weights import (
    SETTINGS,
    Expert,
    Experts,
    LayerWeights,
    Norm,
    OuterWeights,
    Router,
)
from hotcold.placement.blank import MIXED_BITS, blank_matrix, blank_neurons, blank_site
from hotcold.placement.demand import Demand, demand_of, with_mean
from hotcold.placement.hardware import read_fields

BITS = {"auto": MIXED_BITS, "q4": 4.25, "q8": 8, "f16": 16}
HOT_FIRINGS = 0.8  # the share of firings that `skew` refers to
_TOKENS = 10**9  # that the made-up counts stand for
_MOST = {"layers": 512, "width": 1 << 16, "ffn_width": 1 << 18, "experts": 1 << 12}


@dataclass(frozen=True)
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
            value, most = getattr(self, field.name), _MOST.get(field.name, 1 << 24)
            whole = field.type is int or (field.type == int | None and value is not None)
            if whole and not (type(value) is int and 1 <= value <= most):
                raise InputError(f"{field.name} must be a whole number from 1 to {most}")
            if field.type is float and not (type(value) in (int, float) and 0 < value < 1):
                raise InputError(f"{field.name} must lie between 0 and 1, not {value!r}")
            if field.type is bool and type(value) is not bool:
                raise InputError(f"{field.name} must be true or false, not {value!r}")
        if (self.experts is None) != (self.picks is None):
            raise InputError("a mixture needs both experts and picks")
        if not HOT_FIRINGS * self._active < self.skew <= HOT_FIRINGS:
            active = "picks / experts" if self.mixture else "fired"
            raise InputError(
                f"skew must be above {HOT_FIRINGS} * {active} and at most {HOT_FIRINGS}"
            )

    @property
    def mixture(self) -> Mixture | None:
        if self.experts and self.picks:
            return Mixture(Routing(self.experts, self.picks), self.ffn_width)
        return None

    @property
    def _active(self) -> float:
        """The share of neurons or experts that a token needs."""
        mixture = self.mixture
        return mixture.routing.picks / mixture.routing.experts if mixture else self.fired

    @property
    def config(self) -> ModelConfig:
        head = self.head_dim or self.width // self.heads
        windows = ((self.window, 0) * self.layers)[: self.layers] if self.window else ()
        return ModelConfig(
            vocab_size=self.vocab_size,
            width=self.width,
            ffn_width=self.ffn_width,
            layers=self.layers,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=head,
            context=self.context,
            norm_eps=1e-5,
            activation=self.activation,
            rope_frequencies=(0.0,) * (head // 2),
            tied_head=False,
            end_tokens=(),
            gated=self.gated,
            windows=windows,
            mixture=self.mixture,
        )

    def rates(self) -> np.ndarray:
        """(units,): a power law of the rank, capped at 1, with the shape's mean and skew."""
        ranks = np.arange(self.experts or self.ffn_width) + 0.5
        low, high = 0.0, 20.0
        for _ in range(30):
            exponent = (low + high) / 2
            rates = with_mean(ranks**-exponent, self._active)
            steep = rates[ranks < self.skew * len(ranks)].sum() > HOT_FIRINGS * rates.sum()
            low, high = (low, exponent) if steep else (exponent, high)
        return rates

    def demand(self, weights: str = "auto", sparsity: float | str = "auto") -> Demand:
        """As if packed by `prepare`. The sparsity "auto" is the paper's way: predictors alone."""
        if weights not in BITS:
            raise InputError(f"weights must be auto, q4, q8 or f16, not {weights!r}")
        config = self.config
        by_neuron = config.rectified and not config.mixture
        bits = BITS["q4" if by_neuron and weights == "auto" else weights]
        manifest = Manifest("", "", Recipe(weights, bits, "", None), config)
        manifest = replace(manifest, shares=tuple(SETTINGS), profiled_tokens=_TOKENS)
        table = blank_matrix(config.vocab_size, config.width, max(8, bits))
        norm = Norm(np.zeros(config.width, np.float32))
        sites = {s.name: blank_site(s.inputs, s.outputs, bits) for s in config.layer(0).sites}
        layer = LayerWeights(norm, norm, sites, counts=self.rates() * _TOKENS)
        if isinstance(spec := config.layer(0).ffn, ExpertsSpec):
            size = BITS["q4"] if self.four_bit_experts and weights == "auto" else bits
            expert = Expert(*(blank_site(s.inputs, s.outputs, size) for s in spec.expert.sites))
            router = Router(blank_matrix(spec.routing.experts, self.width, 16))
            layer = replace(layer, experts=Experts(router, [expert] * spec.routing.experts))
        elif by_neuron:
            del sites["gate_up"]
            units = self.predictors * config.parameters / (self.width + self.ffn_width)
            hidden = max(1, round(units / self.layers))
            layer = replace(layer, neurons=blank_neurons(config, hidden, bits))
        outer = OuterWeights(table, norm, table)
        return demand_of(manifest, outer, [layer] * self.layers, sparsity)


# Sizes are the published ones. Sparsity and skew are the paper's for OPT-30B and for ReLU Llama;
# the other two borrow OPT-30B's. The mixtures borrow the skew measured on Granite 3.1 1B-A400M.
_MIXTURE = partial(Shape, gated=True, activation="silu", skew=0.5, experts=128)
NAMED = {
    "opt-30b": Shape(48, 7168, 28672, 56, 56, 50272, fired=0.03),
    "falcon-40b": Shape(60, 8192, 32768, 128, 8, 65024, fired=0.03),
    "llama-70b": Shape(80, 8192, 28672, 64, 8, 32000, 4096, gated=True, fired=0.2, skew=0.43),
    "opt-175b": Shape(96, 12288, 49152, 96, 96, 50272, fired=0.03),
    "qwen3-30b-a3b": _MIXTURE(
        layers=48,
        width=2048,
        ffn_width=768,
        heads=32,
        kv_heads=4,
        head_dim=128,
        vocab_size=151936,
        context=40960,
        picks=8,
    ),
    "gpt-oss-120b": _MIXTURE(
        layers=36,
        width=2880,
        ffn_width=2880,
        heads=64,
        kv_heads=8,
        head_dim=64,
        vocab_size=201088,
        context=131072,
        window=128,
        picks=4,
        four_bit_experts=True,
    ),
}


def read_shape(path: Path) -> Shape:
    """A JSON file with the fields of Shape."""
    required = [field.name for field in fields(Shape) if field.default is MISSING]
    given = read_fields(path, [field.name for field in fields(Shape)], required)
    try:
        shape = Shape(**given)
        _ = shape.config  # checks the rest
    except Error as error:
        raise InputError(f"{path}: {error}") from error
    return shape
