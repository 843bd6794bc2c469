"""Random weights for each newer kind of layer. They need no transformers, as `make gpu-check`."""

from dataclasses import replace

import numpy as np
from random_weights import ATTENTION, config_of, floats, random_directions, random_rows, random_site

from hotcold.parts.attention import IndexSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import CLAMPED_GLU, ExpertsSpec, NeuronSpec, Routing
from hotcold.parts.common.weights import Expert, Experts, LayerWeights, Norm, OuterWeights
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.hyper import HyperSpec
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.parts.layer_embedding import LayerEmbeddingSpec
from hotcold.parts.mamba import MambaSpec
from hotcold.parts.mixture import MixtureSpec


def _neurons(count, activation="silu"):
    return NeuronSpec(64, count, activation)


def _mixture(routing, activation="silu", **options):
    return MixtureSpec(64, ExpertsSpec(_neurons(64, activation), routing), **options)


def _gemma4(neurons, **attention):
    ffn = FfnSpec(_neurons(neurons, "gelu_tanh"), normed_output=True)
    mixer = replace(_GEMMA4, keys_as_values=True, **attention)
    return LayerSpec((mixer, ffn, LayerEmbeddingSpec(64, 100, 32, "gelu_tanh")), scaled=True)


_FFN, _DELTA = FfnSpec(_neurons(160)), DeltaSpec(64, 2, 4, 16, 24, 4)
_SIGMOID = Routing(6, 2, "sigmoid", renormalize=False, scale=1.5)
_GATED = _mixture(_SIGMOID, shared=_neurons(32), shared_gate=True, router_bias=True)
_OSS = _mixture(Routing(6, 3), CLAMPED_GLU, router_bias=True)
_GEMMA4 = replace(ATTENTION, qk_norms="head", value_norm=True, normed_output=True)
_SLIDING = replace(_GEMMA4, window=9, kv_heads=1, head_dim=32, frequencies=(0.4,) * 16)
_NORMED = _mixture(Routing(6, 2), shared=_neurons(32), normed_experts=True, normed_output=True)
_MAMBA = MambaSpec(64, heads=4, head_dim=24, groups=2, state_size=16, taps=4, norm_eps=1e-5)
_SQUARED = NeuronSpec(64, 64, "relu2", gated=False)
_LATENT = MixtureSpec(64, ExpertsSpec(replace(_SQUARED, width=32), _SIGMOID), shared=_SQUARED)
_INDEXED = replace(ATTENTION, gated=True, qk_norms="head", index=IndexSpec(2, 16, 12, 4))
_HYPER = HyperSpec(64, streams=3, rank=32, connects=("attention_norm", "ffn_norm"))
_SHARED_LATENT = LatentAttentionSpec(64, 5, 32, 24, 16, (1, 0.3) * 2, norm_eps=1e-6)
_GROUPED = _mixture(Routing(8, 3, "sigmoid", groups=4, kept_groups=2), preference=True)
KINDS = {
    "experts": config_of(LayerSpec((ATTENTION, _FFN)), LayerSpec((ATTENTION, _GATED))),
    "gpt-oss": config_of(LayerSpec((replace(ATTENTION, window=9, sinks=True), _OSS))),
    "recurrent": config_of(
        LayerSpec((_DELTA, _FFN)),
        LayerSpec((replace(ATTENTION, gated=True, growth=0.3, growth_span=8), _FFN)),
    ),
    "gemma4": config_of(_gemma4(160), _gemma4(192, kv_source=0)),
    "gemma4-experts": config_of(LayerSpec((_SLIDING, _NORMED), scaled=True)),
    "single parts": config_of(*(LayerSpec((part,)) for part in (_FFN, _MAMBA, _LATENT, ATTENTION))),
    "qwen4": config_of(
        LayerSpec(
            (replace(_DELTA, sigmoid_gates=True), replace(_HYPER, connects=("attention_norm",)))
        ),
        LayerSpec((_INDEXED, _FFN, replace(_HYPER, merges=True))),
    ),
    "latent": config_of(
        LayerSpec((_SHARED_LATENT,)),
        LayerSpec((replace(_SHARED_LATENT, query_rank=32), _GROUPED)),
    ),
}


def synthetic(kind):
    """The config, the outer weights and the layers."""
    config, random = KINDS[kind], np.random.default_rng(5 if kind == "experts" else 0)
    # The CPU rounds the multipliers of trellis rows more coarsely, which flips routers' near ties.
    # So only one kind has them, with a seed that gives its tokens no such tie.
    width, rotated = config.width, "rotated" if kind == "experts" else "even"

    def norm(size=width):
        return Norm(floats(random, size, scale=0.2, mean=1))

    def vector(name, shape):
        if name.endswith("decay_scale"):
            return -np.geomspace(0.01, 1, *shape, dtype=np.float32)
        if name.endswith(("norm", "output_scale", "skip")):
            return floats(random, *shape, scale=0.2, mean=1)
        return floats(random, *shape, scale=0.5 if name.endswith("convolution") else 1)

    def matrix(name, shape):
        return random_rows(random, "f16", *shape, 0.3 if name == "router" else shape[1] ** -0.5)

    def site(spec, form=rotated):
        return random_site(random, form, spec.inputs, spec.outputs)

    def experts(spec):
        form = "mxfp4_t" if kind == "gpt-oss" else rotated
        numbers = range(spec.routing.experts)
        return Experts([Expert(*(site(s, form) for s in spec.expert.sites)) for _ in numbers])

    def layer(spec):
        return LayerWeights(
            sites={part.name: site(part) for part in spec.sites},
            norms={name: norm(size) for name, size in spec.norms.items()},
            vectors={name: vector(name, shape) for name, shape in spec.vectors.items()},
            matrices={name: matrix(name, shape) for name, shape in spec.matrices.items()},
            tables={n: random_rows(random, "f16", *shape, 1) for n, shape in spec.tables.items()},
            experts=spec.experts and experts(spec.experts),
        )

    tables = (random_rows(random, rotated, config.vocab_size, width, s) for s in (1, 0.25))
    directions = random_directions(config) if kind == "gpt-oss" else None
    outer = OuterWeights(next(tables), norm(), next(tables), directions=directions)
    return config, outer, [layer(spec) for spec in config.layer_specs]
