"""What each layer of a GGUF model knows of positions: its rotary frequencies and its window."""

from dataclasses import replace

import numpy as np

from hotcold.errors import ModelError
from hotcold.sources.families import rotary
from hotcold.sources.flat import ModelConfig
from hotcold.sources.gguf.architectures import GROWTH, WINDOW, YARN_DIVISOR, Architecture
from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.keys import ROPE_GAIN, ROPE_PATTERN, WINDOW_PATTERN, YARN, YARN_GAIN
from hotcold.sources.settings import Settings

_LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"


def with_windows(keys: Settings, kind: Architecture, config: ModelConfig) -> ModelConfig:
    window = min(keys.count(WINDOW, 0, zero=True), config.context)
    # A window as long as the context matters only as the mark of a layer with its own frequencies.
    if not window or (window == config.context and not _local_base(keys, kind)):
        return config
    slides = [True] * config.layers
    if kind.window_period:
        slides = _pattern(keys, WINDOW_PATTERN, kind.window_period, config.layers)
    return replace(config, windows=tuple(window * flag for flag in slides) if any(slides) else ())


def with_rope(
    file: GgufFile, keys: Settings, kind: Architecture, config: ModelConfig
) -> tuple[ModelConfig, rotary.Rope]:
    """The config must have its windows. The rope is that of the layers which see everything."""
    if kind.sinks:  # older files of gpt-oss leave it unsaid
        keys = keys.under({"rope.scaling.yarn_truncate": False})
    if growth := keys.number(GROWTH, 0, zero=True):
        span = keys.count("rope.scaling.original_context_length", config.context)
        config = replace(config, query_growth=growth, growth_span=span)
    rope = _rope(file, keys, config)
    pairs = len(rope.frequencies)

    def padded(frequencies: np.ndarray) -> tuple[float, ...]:
        return (*frequencies.tolist(), *[0.0] * (config.head_dim // 2 - pairs))

    config = replace(
        config, rope_frequencies=padded(rope.frequencies), context=max(config.context, rope.context)
    )
    if rope.long_frequencies is not None:
        long = padded(rope.long_frequencies)
        config = replace(config, long_frequencies=long, short_context=rope.short_context)
    if config.windows and (base := _local_base(keys, kind)):
        if kind.local_base:  # Gemma 3 and 4 scale the positions of full layers only
            plain = Settings({"rope_theta": base}, keys.where)
            local = rotary.read(plain, plain, config, turned=2 * pairs)
        else:
            rebased = Settings(keys.values | {"rope.freq_base": base}, keys.where)
            local = _rope(file, rebased, config)
        config = replace(config, window_frequencies=padded(local.frequencies))
    if kind.still_period:
        turns = _pattern(keys, ROPE_PATTERN, kind.still_period, config.layers)
        still = tuple(layer for layer, flag in enumerate(turns) if not flag)
        config = replace(config, without_positions=still)
    return config, rope


def _local_base(keys: Settings, kind: Architecture) -> float:
    """0 if sliding layers turn as the others do."""
    return keys.number("rope.freq_base_swa", kind.local_base)


def _pattern(keys: Settings, key: str, period: int, layers: int) -> list[bool]:
    """A flag for each layer. The file lists them, or says that every so many is false."""
    if not isinstance(flags := keys.values.get(key), list):
        period = keys.count(key, period)
        return [(layer + 1) % period > 0 for layer in range(layers)]
    if len(flags) != layers or any(flag not in (False, True) for flag in flags):
        raise keys.unsupported(key, f"a flag for each of the {layers} layers")
    return list(map(bool, flags))


def _rope(file: GgufFile, keys: Settings, config: ModelConfig) -> rotary.Rope:
    kind = keys.text("rope.scaling.type", "linear")
    gain = keys.number(ROPE_GAIN, 1)
    if file.is_powerinfer:  # a gain scales the queries, which are kept as they are
        if kind == "yarn":
            raise keys.unsupported("rope.scaling.type", "none, linear")
        if gain != 1:
            raise keys.unsupported(ROPE_GAIN, "1")
    older = keys.number("rope.scale_linear", 0, zero=True)
    values = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": keys.number("rope.freq_base", 10_000),
        "factor": keys.number("rope.scaling.factor", 0, zero=True) or older or 1,
    }
    if kind == "yarn":
        values |= {theirs: keys.values.get(f"rope.scaling.{k}") for k, theirs in YARN.items()}
        values |= {"mscale": 1, "mscale_all_dim": keys.number(YARN_DIVISOR, 0, zero=True)}
        # The converter copies `attention_factor` or `attn_factor` to one key. Only the first counts
        # in transformers, and it is above 1. The second is there to lower the gain, or is 1.
        if (factor := keys.number(YARN_GAIN, 1, zero=True)) > 1:
            values["attention_factor"] = factor
    scaling = Settings(values, keys.where)
    rope = rotary.read(scaling, scaling, config, turned=keys.count("rope.dimension_count", 0))

    def divided(name: str) -> np.ndarray:
        table = file.tensor(name, len(rope.frequencies))
        if (divisors := table.vector()).min() < 1e-3:
            raise ModelError(f"{table.where} holds a factor of {divisors.min():g}")
        return np.asarray(rope.frequencies / divisors)

    gain *= rope.gain
    if _LONG in file:  # LongRoPE
        short_context = keys.count("rope.scaling.original_context_length")
        return rotary.Rope(divided(_SHORT), gain, divided(_LONG), short_context)
    if "rope_freqs.weight" in file:  # Llama 3's scaling
        rope = rope._replace(frequencies=divided("rope_freqs.weight"))
    return rope._replace(gain=gain)
