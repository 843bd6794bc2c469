"""One layer on the GPU, compared with the same layer on the CPU."""

from dataclasses import replace

import numpy as np

from hotcold.backends.gpu import DeviceError
from hotcold.backends.gpu.device import Device
from hotcold.backends.gpu.subsets import take
from hotcold.backends.protocol import Backend
from hotcold.config import ModelConfig
from hotcold.formats.rows import encode_f16
from hotcold.formats.weights import LayerWeights, OuterWeights
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.transformer import Chunk, Transformer
from hotcold.placement.placement import LayerPlacement, Placement

# Of the logits' RMS. The CPU's int8 multipliers alone account for 1 to 2.5% in a real model.
TOLERANCE = 0.1
_STEPS = (32, 1, 1, 1)  # a streamed prompt, then tokens that run eagerly, are recorded and replay
_HEAD_ROWS = 256


def check_layer(
    cpu: Backend,
    device: Device,
    config: ModelConfig,
    outer: OuterWeights,
    layer: LayerWeights,
    placed: LayerPlacement,
) -> float:
    """The largest error of a step, if it is within the tolerance.

    Selectors are off, since a score near a threshold may fall on either side of it.
    """
    tokens, rows = sum(_STEPS), min(_HEAD_ROWS, outer.head.count)
    config = replace(
        config,
        layers=1,
        windows=config.windows[-1:],
        without_positions=(),
        vocab_size=rows,
        embedding_scale=1,
    )
    # Small inputs, so that the residual does not hide what the layer adds to it.
    inputs = np.random.default_rng(0).normal(0, 0.02, (tokens, config.width))
    outer = OuterWeights(encode_f16(inputs), outer.final_norm, take(outer.head, np.arange(rows)))
    if layer.neurons:  # the CPU has no use for the 16-bit copies
        layer = replace(layer, neurons=replace(layer.neurons, hot=None))
    placement = Placement((placed,), head=True, vram=0)
    models = (
        Transformer(cpu, config, outer, [layer]),
        PlacedTransformer(cpu, device, config, outer, [layer], 0, placement, tokens),
    )
    caches, errors = [model.new_state(tokens) for model in models], []
    for part in np.split(np.arange(tokens), np.cumsum(_STEPS)[:-1]):
        expected, found = (
            model.step([Chunk(cache, part.tolist(), outputs=len(part))])
            for model, cache in zip(models, caches, strict=True)
        )
        errors.append(float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-30)))
    if max(errors) > TOLERANCE:
        raise DeviceError(f"a layer on {device.name} differs from the CPU's by {max(errors):.0%}")
    return max(errors)
