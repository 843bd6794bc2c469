"""Random weights for each newer kind of layer. They need no transformers, as `make gpu-check`."""

from dataclasses import replace

import numpy as np
from gpu_parts import CONFIG, floats, random_rows, random_site

from hotcold.config import Mixture, Recurrence
from hotcold.parts.common.specs import CLAMPED_GLU, ExpertsSpec, Routing
from hotcold.parts.common.weights import (
    EXPERT_NORMS,
    HEAD_NORMS,
    OUTPUT_NORMS,
    DeltaWeights,
    Expert,
    Experts,
    LayerInputWeights,
    LayerWeights,
    Norm,
    OuterWeights,
    Router,
)
from hotcold.parts.delta import DeltaSpec

_BASE = replace(CONFIG, activation="silu")
KINDS = {
    "experts": replace(
        _BASE, mixture=Mixture(Routing(6, 2, "sigmoid", False, 1.5), 64, 32, True, (0,))
    ),
    "gpt-oss": replace(
        _BASE, layers=1, activation=CLAMPED_GLU, windows=(9,), mixture=Mixture(Routing(6, 3), 64)
    ),
    "recurrent": replace(
        _BASE,
        gated_attention=True,
        query_growth=0.3,
        growth_span=8,
        recurrence=Recurrence(DeltaSpec(64, 2, 4, 16, 24, 4), (0,)),
    ),
    "gemma4": replace(
        _BASE,
        activation="gelu_tanh",
        value_norms=True,
        keys_as_values=True,
        borrowers=1,
        borrower_ffn_width=192,
        layer_input_size=32,
    ),
    "gemma4-experts": replace(
        _BASE,
        layers=1,
        windows=(9,),
        window_kv_heads=1,
        window_frequencies=(0.4,) * 16,
        value_norms=True,
        mixture=Mixture(Routing(6, 2), 64, 32),
    ),
}


def synthetic(kind):
    """The config, the outer weights and the layers."""
    config, random = KINDS[kind], np.random.default_rng(0)
    width = config.width

    def norm(size=width):
        return Norm(floats(random, size, scale=0.2, mean=1))

    def small(count, length, scale=None):
        return random_rows(random, "f16", count, length, scale or length**-0.5)

    def site(spec, form="rotated"):
        return random_site(random, form, spec.inputs, spec.outputs)

    def layer(index, spec):
        mixer, more, names = spec.mixer, {}, ()
        if isinstance(mixer, DeltaSpec):
            heads, taps = mixer.value_heads, floats(random, mixer.taps, mixer.channels, scale=0.5)
            decays = floats(random, heads), -np.geomspace(0.01, 1, heads, dtype=np.float32)
            weight = norm(mixer.value_dim).weight
            more["delta"] = DeltaWeights(small(2 * heads, width), taps, *decays, weight)
        if isinstance(spec.ffn, ExpertsSpec):
            form, count = "mxfp4_t" if kind == "gpt-oss" else "rotated", spec.ffn.routing.experts
            each = [Expert(*(site(s, form) for s in spec.ffn.expert.sites)) for _ in range(count)]
            router = Router(small(count, width, 0.3), bias=floats(random, count))
            gate = Router(small(1, width)) if spec.ffn.shared_gate else None
            more["experts"] = Experts(router, each, gate)
        if kind == "gpt-oss":
            more["sinks"] = floats(random, config.heads, mean=1)
        if config.value_norms:
            names = HEAD_NORMS[: 2 if mixer.lender is None else 1] + OUTPUT_NORMS
            names += EXPERT_NORMS * bool(config.mixture)
            more["output_scale"] = np.array([0.8], np.float32)
        if size := config.layer_input_size:
            matrices = small(config.vocab_size, size, 1), small(size, width), small(width, size)
            more["layer_input"] = LayerInputWeights(*matrices, norm())
        norms = {name: norm(config.norm_size(name, index)) for name in names}
        sites = {part.name: site(part) for part in spec.sites}
        return LayerWeights(norm(), norm(), sites, more_norms=norms, **more)

    tables = (random_rows(random, "rotated", config.vocab_size, width, s) for s in (1, 0.25))
    outer = OuterWeights(next(tables), norm(), next(tables))
    return config, outer, [layer(*pair) for pair in enumerate(config.layer_specs)]
