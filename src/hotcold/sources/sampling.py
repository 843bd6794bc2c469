"""How a model's makers recommend sampling from it."""

from collections.abc import Mapping
from typing import Any

from hotcold.formats.manifest import SamplingDefaults

# Our name: the key in generation_config.json, the key in GGUF, and the least and greatest value.
_KEYS = {
    "temperature": ("temperature", "general.sampling.temp", 0, 100),
    "top_k": ("top_k", "general.sampling.top_k", 0, 2**31),
    "top_p": ("top_p", "general.sampling.top_p", 0, 1),
    "min_p": ("min_p", "general.sampling.min_p", 0, 1),
    "repeat_penalty": ("repetition_penalty", "general.sampling.penalty_repeat", 0.01, 100),
}


def read_sampling(values: Mapping[str, Any]) -> SamplingDefaults:
    """From generation_config.json or a GGUF file's metadata. It is only advice, so a value that we
    cannot use is passed over, and does not keep the model from running."""
    found: dict[str, Any] = {}
    for ours, (json_key, gguf_key, least, most) in _KEYS.items():
        value = values.get(json_key, values.get(gguf_key))
        if type(value) in (int, float) and least <= value <= most:
            found[ours] = int(value) if ours == "top_k" else round(value, 6)  # GGUF's are float32
    return SamplingDefaults(**found)
