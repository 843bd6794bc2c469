"""The architectures, chosen by config.json's `model_type`, and what all of them refuse."""

from hotcold.checkpoint import files
from hotcold.checkpoint.families import (
    falcon,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    llama,
    mixtures,
    opt,
    qwen3_5,
    wrappers,
)
from hotcold.checkpoint.families.common import Family, require_full_attention
from hotcold.checkpoint.layout import Layout
from hotcold.checkpoint.settings import Settings
from hotcold.errors import ModelError

FAMILIES: dict[str, Family] = {
    kind: family
    for module in (llama, gemma, gemma4, falcon, opt, gpt2, mixtures, gpt_oss, qwen3_5)
    for kind, family in module.FAMILIES.items()
}

# Settings that relatives of these families add, each with the value that changes nothing.
_NEUTRAL: dict[str, object] = {
    "partial_rotary_factor": 1,
    "rotary_pct": 1,
    "rope_interleaved": False,
    "alibi": False,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "apply_residual_connection_post_layernorm": False,
    "use_qk_norm": False,
    "clip_qkv": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_multiplier": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "per_layer_config": {},
}


def describe(settings: Settings) -> Layout:
    """The layout that a config.json implies, or a refusal that names the unsupported setting."""
    kind, text = settings.text("model_type"), settings.section("text_config")
    _refuse_quantized(settings, kind)
    if kind in wrappers.WRAPPERS:
        return wrappers.text_part(describe(wrappers.text_settings(settings)))
    _refuse_experts(settings, kind)
    _refuse_experts(text, kind)
    if kind not in FAMILIES:
        raise settings.unsupported("model_type", ", ".join(sorted([*FAMILIES, *wrappers.WRAPPERS])))
    family = FAMILIES[kind]
    settings = settings.under(family.defaults)
    _refuse_variants(settings, family)
    layout = family.describe(settings)
    if "sliding_window" not in family.follows and settings.flag("use_sliding_window", True):
        context = layout.config.context
        if settings.count("sliding_window", context) < context:
            raise settings.unsupported("sliding_window", "attention to the whole context")
    return layout


def _refuse_experts(settings: Settings, kind: str) -> None:
    known = [name for name, family in FAMILIES.items() if mixtures.COUNTS[0] in family.follows]
    for key in mixtures.COUNTS:
        if settings.values.get(key) and kind not in known:
            raise ModelError(
                f"{settings.where}: {kind[:40]!r} with {key} is a mixture of experts "
                f"of a kind that is not supported (only {', '.join(known)})"
            )


def _refuse_quantized(settings: Settings, kind: str) -> None:
    for key in ("quantization_config", "quantization"):  # the second is MLX's spelling
        if found := settings.values.get(key):
            method = found.get("quant_method") if isinstance(found, dict) else None
            if (kind, method) == ("gpt_oss", "mxfp4"):  # which it was trained in
                continue
            named = f" {method[:40]!r}" if isinstance(method, str) else ""
            raise ModelError(
                f"{settings.where}: {key}{named} says that the weights are already quantized: "
                f"{files.UNQUANTIZED}"
            )


def _refuse_variants(settings: Settings, family: Family) -> None:
    names = {name.lower() for name in settings.several("architectures", str)}  # also "LLaMA..."
    if names - {name.lower() for name in family.classes}:
        raise settings.unsupported("architectures", ", ".join(family.classes))
    if not family.own_code and "AutoModelForCausalLM" in settings.section("auto_map").values:
        raise settings.unsupported("auto_map", "models that need no code of their own")
    for key, neutral in _NEUTRAL.items():
        if key not in family.follows and settings.values.get(key) not in (None, neutral):
            raise settings.unsupported(key)
    if "layer_types" not in family.follows:
        require_full_attention(settings)
