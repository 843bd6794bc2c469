"""The table of families, by config.json's `model_type`, and what all of them refuse.

A family reads the keys that transformers reads for it, and follows or refuses each. Like
transformers it passes over any other, even one that means something to a related family.
"""

import re
from dataclasses import replace

from hotcold.errors import ModelError
from hotcold.sources import fp8
from hotcold.sources.families import (
    deepseek,
    falcon,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    llama,
    mixtures,
    nemotron_h,
    opt,
    qwen3_5,
    qwen4,
    wrappers,
)
from hotcold.sources.families.common import Family
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings

FAMILIES: dict[str, Family] = {
    kind: family
    for module in (
        llama,
        gemma,
        gemma4,
        falcon,
        opt,
        gpt2,
        mixtures,
        gpt_oss,
        qwen3_5,
        qwen4,
        nemotron_h,
        deepseek,
    )
    for kind, family in module.FAMILIES.items()
}

# How other mixtures spell their number of experts.
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
# Other models, such as MiniCPM, borrow these types, and only their own code has their arithmetic.
_BORROWED = ("llama", "mistral", "qwen2")
_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration", re.IGNORECASE)


def describe(settings: Settings) -> Layout:
    """The layout that a config.json implies, or a refusal that names the unsupported setting."""
    block = fp8.read_block(settings)
    if settings.text("model_type") in wrappers.WRAPPERS:
        text = wrappers.text_settings(settings)
        block = block or fp8.read_block(text)
        layout = wrappers.text_part(_describe_text(text))
    else:
        layout = _describe_text(settings)
    return replace(layout, scale_block=block)


def _describe_text(settings: Settings) -> Layout:
    kind = settings.text("model_type")
    if kind not in FAMILIES:
        raise _unknown_family(settings, kind)
    classes = settings.several("architectures", str)
    if classes and not any(map(_GENERATES.search, classes)):
        raise settings.unsupported("architectures", "a class that generates text")
    is_foreign = kind in _BORROWED and classes and kind not in classes[0].lower()
    if is_foreign and "AutoModelForCausalLM" in settings.section("auto_map"):
        raise ModelError(
            f"{settings.where}: {classes[0][:60]!r} is not a {kind} model, and needs its own code "
            "(auto_map), which hotcold never runs"
        )
    # transformers' masks and configs heed these two in every family.
    settings.require("is_causal", True)
    family = FAMILIES[kind]
    if not family.layers_differ:
        settings.require("per_layer_config", {})
    with settings.named():
        return family.describe(settings.under(family.defaults))


def _unknown_family(settings: Settings, kind: str) -> ModelError:
    for part in (settings, settings.section("text_config")):
        if key := next(filter(part.values.get, _EXPERT_COUNTS), None):
            known = [name for name, family in FAMILIES.items() if family.has_experts]
            return ModelError(
                f"{part.where}: {kind[:40]!r} with {key} is a mixture of experts "
                f"of a kind that is not supported (only {', '.join(known)})"
            )
    return settings.unsupported("model_type", ", ".join(sorted([*FAMILIES, *wrappers.WRAPPERS])))
