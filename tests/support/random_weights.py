"""Random weights in every format. They need no transformers, as `make gpu-check`."""

from dataclasses import replace

import numpy as np
from even_rows import even_rows

from hotcold.config import ModelConfig
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import (
    SETTINGS,
    Directions,
    HotRows,
    LayerWeights,
    Neurons,
    Norm,
    OuterWeights,
    Predictor,
    Projection,
    Site,
)
from hotcold.parts.ffn import FfnSpec
from hotcold.rows.encode import quantized_rows
from hotcold.rows.float16 import Float16
from hotcold.rows.mxfp4 import Mxfp4
from hotcold.rows.q4_0 import Q4_0
from hotcold.rows.widths import Widths

FORMATS = ("f16", "q4_0", "q4_0_t", "rotated")
ATTENTION = AttentionSpec(64, heads=4, kv_heads=2, head_dim=16, frequencies=(1, 0.3) * 4)


def config_of(*layers, **fields):
    fields = {"vocab_size": 100, "context": 512, "norm_eps": 1e-5} | fields
    return ModelConfig(width=layers[0].parts[0].width, layer_specs=layers, **fields)


def dense_layer(activation="relu", gated=True, block="serial", neurons=160, **attention):
    mixer = replace(ATTENTION, **attention)
    ffn = FfnSpec(NeuronSpec(mixer.width, neurons, activation, gated), mixer.normed_output)
    return LayerSpec((mixer, ffn), block)


CONFIG = config_of(dense_layer(), dense_layer())


def floats(random, *shape, scale=1.0, mean=0.0):
    return random.normal(mean, scale, shape).astype(np.float32)


def random_rows(random, kind, count, length, scale):
    if kind == "f16":
        return Float16.encode(floats(random, count, length, scale=scale))
    if kind == "rotated":  # as the default has them, with a group of 8 bits where there is room
        eight = 32 * (count >= 128)
        five = min(count, 32)
        widths = Widths(eight, five=five, four=count - eight - five)
        return quantized_rows(floats(random, count, length, scale=scale), widths)
    if kind == "every width":
        widths = Widths(32, 32, 32, 32, 32, count - 160)
        return quantized_rows(floats(random, count, length, scale=scale), widths)
    if kind == "even":
        six, five = (32 * (count >= least) for least in (96, 64))
        return even_rows(floats(random, count, length, scale=scale), 32, six, five)
    if kind == "mxfp4_t":
        shape = length, count // 32
        nibbles = random.integers(0, 16, (*shape, 32), np.uint8)
        return Mxfp4.of(nibbles, random.integers(118, 123, shape, np.uint8)).transposed()
    if kind == "q4_0_t":
        return random_rows(random, "q4_0", length, count, scale).transposed()
    blocks = random.integers(0, 256, (count, length // 32, 18), np.uint8)
    blocks.view(np.float16)[..., 0] = floats(random, count, length // 32, scale=scale / 4.6)
    return Q4_0(length, blocks.reshape(count, -1))


def random_site(random, kind, inputs, outputs, centred=True, shuffled=True):
    return Site(
        random_rows(random, kind, inputs, outputs, inputs**-0.5),
        (random.permutation(inputs) if shuffled else np.arange(inputs)).astype(np.int32),
        floats(random, inputs, scale=0.1 * centred),
        random.uniform(0.5, 1.5, inputs).astype(np.float32),
        floats(random, outputs, scale=0.1),
        SETTINGS.astype(np.float32),
    )


def random_directions(config):
    """They fit no head, so that each of their three products changes the logits."""
    random, width = np.random.default_rng(1), config.width
    shapes = (width, width**-0.5), (width, 0.25), (config.vocab_size, 0.25)
    return Directions(*(random_rows(random, "f16", 16, *shape) for shape in shapes))


def random_model(
    config, kind, by_neuron, layer_norm=False, learned=False, copies=False, directions=False
):
    """The outer weights and the layers."""
    random, width = np.random.default_rng(0), config.width
    by_input = "q4_0_t" if kind == "q4_0" else kind

    def norm(size=width):
        bias = floats(random, size, scale=0.1) if layer_norm else None
        return Norm(floats(random, size, scale=0.2, mean=1), bias)

    def projection(count):
        rows = random_rows(random, kind, count, width, width**-0.5)
        return Projection(rows, floats(random, count, scale=0.2))

    def layer(spec):
        sites = {
            site.name: random_site(random, by_input, site.inputs, site.outputs)
            for site in spec.sites
        }
        neurons, count = None, spec.units
        if by_neuron:
            del sites["gate_up"]
            sites["down"] = random_site(random, kind, count, width, not config.rectified, False)
            stages = (random_site(random, by_input, *shape) for shape in ((width, 32), (32, count)))
            predictor = Predictor(*stages, True, not layer_norm, np.zeros(len(SETTINGS), "f"))
            gate = projection(count)
            neurons = Neurons(gate, projection(count) if spec.neurons.gated else None, predictor)
        if copies:
            which = np.arange(0, count, 2, dtype=np.int32)
            parts = neurons.gate, neurons.up, sites["down"]
            rows = (part and Float16.encode(part.rows.decode(which)) for part in parts)
            neurons = replace(neurons, hot=HotRows(which, *rows))
        norms = {name: norm(size) for name, size in spec.norms.items()}
        return LayerWeights(sites=sites, norms=norms, neurons=neurons)

    outer = OuterWeights(
        random_rows(random, kind, config.vocab_size, width, 1),
        None if config.layer_specs[0].block == "post_norm" else norm(),
        random_rows(random, kind, config.vocab_size, width, 2 * width**-0.5),
        random_rows(random, "f16", config.context, width, 0.5) if learned else None,
        random_directions(config) if directions else None,
    )
    return outer, [layer(spec) for spec in config.layer_specs]
