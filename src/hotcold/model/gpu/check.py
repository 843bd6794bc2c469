"""One layer of each kind on the GPU, compared with the same layer on the CPU."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hotcold.backends.gpu import DeviceError
from hotcold.backends.gpu.device import Device
from hotcold.config import ModelConfig
from hotcold.model.gpu.placed import PlacedTransformer
from hotcold.model.transformer import Chunk, Transformer
from hotcold.parts.common.operators import Backend
from hotcold.parts.common.weights import LayerWeights, OuterWeights
from hotcold.placement.memory import step_tokens
from hotcold.placement.placement import LayerPlacement, Placement, Streaming
from hotcold.rows.encode import exact_rows

# Of the logits' RMS. The CPU's int8 multipliers alone account for 1 to 3% in a real model.
TOLERANCE = 0.1
_STEPS = (32, 1, 1, 1)  # a streamed prompt, then tokens that run eagerly, are recorded and replay
_HEAD_ROWS = 256


def check_kinds(
    cpu: Backend,
    device: Device,
    config: ModelConfig,
    outer: OuterWeights,
    layers: Sequence[LayerWeights],
    placed: Sequence[LayerPlacement],
    streaming: Streaming | None = None,
) -> float:
    """The largest error, if all are within the tolerance. Of the GPU's layers that have one spec,
    it takes the one with most units there."""
    on_gpu = [index for index, layer in enumerate(placed) if layer.on_gpu]
    kinds = {config.layer_specs[i]: i for i in sorted(on_gpu, key=lambda i: len(placed[i].hot))}
    errors = []
    for spec, index in kinds.items():
        # One that shares a KV cache runs after the layer that fills it.
        which = [index] if not spec.kv or spec.kv.source is None else [spec.kv.source, index]
        specs = (config.layer_specs[i].changed(lambda part: part.reading(0)) for i in which)
        cut = replace(config, layer_specs=tuple(specs), embedding_scale=1)
        weights, places = [layers[i] for i in which], [placed[i] for i in which]
        short = streaming._replace(tokens=step_tokens(cut)) if streaming and cut.routed else None
        placement = Placement(tuple(places), head=True, vram=0, streaming=short)
        errors.append(_check(cpu, device, cut, outer, weights, placement))
    return max(errors)


def _check(
    cpu: Backend,
    device: Device,
    config: ModelConfig,
    outer: OuterWeights,
    layers: Sequence[LayerWeights],
    placement: Placement,
) -> float:
    """Selectors are off, since a score near a threshold may fall on either side of it. A router's
    near ties cannot be turned off, so in a mixture the median token counts."""
    steps = (*_STEPS, 1, 1) if config.routed else _STEPS
    tokens, rows = sum(steps), min(_HEAD_ROWS, outer.head.count)
    config = replace(config, vocab_size=rows)
    # Small inputs, so that the residual does not hide what the layer adds to it.
    inputs = np.random.default_rng(0).normal(0, 0.02, (tokens, config.width))
    if directions := outer.directions:
        directions = directions._replace(logits=exact_rows(directions.logits.decode()[:, :rows]))
    head = outer.head.take(np.arange(rows))
    outer = OuterWeights(exact_rows(inputs), outer.final_norm, head, directions=directions)
    # The CPU has no use for the 16-bit copies.
    layers = [replace(w, neurons=w.neurons and replace(w.neurons, hot=None)) for w in layers]
    models = (
        Transformer(cpu, config, outer, layers),
        PlacedTransformer(cpu, device, config, outer, layers, 0, placement, tokens),
    )
    caches, errors = [model.new_state(tokens) for model in models], []
    for part in np.split(np.arange(tokens), np.cumsum(steps)[:-1]):
        expected, found = (
            model.step([Chunk(cache, part.tolist(), outputs=len(part))])
            for model, cache in zip(models, caches, strict=True)
        )
        each = np.linalg.norm(found - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 1e-30)
        errors.append(float(np.median(each) if config.routed else np.mean(each)))
    error = max(errors[0], float(np.median(errors[1:]))) if config.routed else max(errors)
    if error > TOLERANCE:
        raise DeviceError(f"a layer on {device.name} differs from the CPU's by {error:.0%}")
    return error
