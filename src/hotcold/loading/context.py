"""The context that a model gets unless the user names one.

A GPU has no say in it, since any layer may end up on the CPU.
"""

from hotcold.config import ModelConfig
from hotcold.loading.options import LoadOptions
from hotcold.loading.ram import Ram
from hotcold.weights.contents import OnGpu

# Each is cut to the model's own. The longer ones need room in RAM.
_DEFAULT_CONTEXT, _LONG_CONTEXTS = 8192, (32768, 16384)
_SHORTEST_CONTEXT = 2048


def default_context(config: ModelConfig) -> int:
    """Where memory is neither ample nor short."""
    return min(config.short_context or config.context, _DEFAULT_CONTEXT)


def longest_context(config: ModelConfig) -> int:
    """Where memory is ample."""
    return min(config.short_context or config.context, _LONG_CONTEXTS[0])


def fitting_context(config: ModelConfig, ram: Ram, options: LoadOptions) -> int:
    """Longer than the default where RAM allows, and shorter under a tight budget."""

    def refused(tokens: int) -> bool:
        """The default budget cuts a context that it cannot hold, but one that was set does not."""
        return options.ram_budget is not None and bool(ram.decide(tokens, OnGpu()).refusal)

    for longer in (min(longest_context(config), tokens) for tokens in _LONG_CONTEXTS):
        pool = options.kv_tokens or longer
        if longer <= pool and ram.allows_context(pool) and not refused(pool):
            return longer
    context = default_context(config)
    while context > _SHORTEST_CONTEXT and (ram.crowds_weights(context) or refused(context)):
        context = max(context // 2, _SHORTEST_CONTEXT)
    return min(context, options.kv_tokens or context)
