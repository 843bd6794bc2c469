"""How a model's makers recommend sampling from it."""

from collections.abc import Mapping
from typing import Any

from hotcold.formats.manifest import SAMPLING_RANGES, SamplingDefaults

# Our name: the key in generation_config.json and the key in GGUF.
_KEYS = {
    "temperature": ("temperature", "general.sampling.temp"),
    "top_k": ("top_k", "general.sampling.top_k"),
    "top_p": ("top_p", "general.sampling.top_p"),
    "min_p": ("min_p", "general.sampling.min_p"),
    "repeat_penalty": ("repetition_penalty", "general.sampling.penalty_repeat"),
}


def read_sampling(values: Mapping[str, Any]) -> SamplingDefaults:
    """From generation_config.json or a GGUF file's metadata. It is only advice, so a value that we
    cannot use is passed over, and does not keep the model from running."""
    found: dict[str, Any] = {}
    for ours, (json_key, gguf_key) in _KEYS.items():
        least, most = SAMPLING_RANGES[ours]
        value = values.get(json_key, values.get(gguf_key))
        if type(value) in (int, float) and least <= value <= most:
            found[ours] = int(value) if ours == "top_k" else round(value, 6)  # GGUF's are float32
    return SamplingDefaults(**found)
