"""The RAM that a model on a GPU takes beside its weights. Most of it is pinned."""

from hotcold.config import ModelConfig
from hotcold.placement import memory
from hotcold.placement.placement import Placement, Streaming


def pinned_bytes(config: ModelConfig, placement: Placement | None = None) -> int:
    """The buffers through which weights cross, and those of long steps. The others are small.
    Without a placement, it is the most that any would take."""
    size = 2 * _rounded(memory.slab_bytes(config))
    if streaming := placement.streaming if placement else _largest(config):
        tables = sum(length for spec in config.layer_specs for _, length in spec.tables.values())
        ropes = {spec.kv.rope for spec in config.layer_specs if spec.kv}
        floats = [config.width, tables, 2 * memory.most_picks(config, 1)]
        floats += [2 * len(rope.frequencies) + 1 for rope in ropes]
        inputs = [4 * streaming.tokens * count for count in floats]
        # The host makes the step's inputs in ordinary memory first, with one temporary copy.
        size += 2 * _rounded(streaming.buffer) + sum(map(_rounded, inputs)) + 2 * sum(inputs)
    return size


def _largest(config: ModelConfig) -> Streaming | None:
    """For experts of 16 bits a weight, with room for their vectors and padding."""
    mixtures = [spec.experts for spec in config.layer_specs if spec.experts]
    if not mixtures:
        return None
    unit = max(
        sum(2 * (site.inputs + 64) * (site.outputs + 64) for site in mixture.expert.sites)
        for mixture in mixtures
    )
    tokens, layer = min(memory.LONGEST_STEP, config.context), unit * config.ffn_units
    tokens = max(tokens, memory.step_tokens(config))
    return Streaming(tokens, memory.buffer_bytes(config, tokens, unit, layer // 2))


def _rounded(size: int) -> int:
    """As PyTorch's allocator of pinned memory does."""
    return 1 << (size - 1).bit_length() if size else 0
