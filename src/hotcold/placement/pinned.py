"""The RAM that a model on a GPU takes beside its weights. Most of it is pinned."""

from dataclasses import replace

from hotcold.config import ModelConfig
from hotcold.placement import memory
from hotcold.placement.placement import Placement, Streaming
from hotcold.weights.budget import PROMPT_TOKENS, step_bytes


def pinned_bytes(config: ModelConfig, placement: Placement) -> int:
    """The buffers through which weights cross, and those of long steps. The others are small."""
    size = 2 * _rounded(memory.slab_bytes(config))
    if streaming := placement.streaming:
        cpu_layers = sum(not layer.on_gpu for layer in placement.layers)
        size += streaming_bytes(config, streaming, cpu_layers)
    return size


def streaming_bytes(config: ModelConfig, streaming: Streaming, cpu_layers: int) -> int:
    """What long steps add, when so many layers are wholly on the CPU."""
    tables = sum(length for spec in config.layer_specs for _, length in spec.tables.values())
    ropes = {spec.kv.rope for spec in config.layer_specs if spec.kv}
    floats = [config.hidden_size, tables, 2 * memory.most_picks(config, 1)]
    floats += [2 * len(rope.frequencies) + 1 for rope in ropes]
    inputs = [4 * streaming.tokens * count for count in floats]
    # The host makes the step's inputs in ordinary memory first, with one temporary copy.
    size = 2 * _rounded(streaming.buffer) + sum(map(_rounded, inputs)) + 2 * sum(inputs)
    more = streaming.tokens - PROMPT_TOKENS  # than every budget has room for
    if cpu_layers and more > 0:
        on_cpu = replace(config, layer_specs=config.layer_specs[:cpu_layers])
        # A sliding layer gives pages back only between steps.
        sliding = (kv for spec in on_cpu.layer_specs if (kv := spec.own_kv) and kv.window)
        size += step_bytes(on_cpu, more) + more * sum(kv.position_bytes for kv in sliding)
    return size


def _rounded(size: int) -> int:
    """As PyTorch's allocator of pinned memory does."""
    return 1 << (size - 1).bit_length() if size else 0
