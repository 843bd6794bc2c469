"""Checkpoints that also read images or sound. Only their language model is used."""

from dataclasses import replace

from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings

# The types that each one's `text_config` may have, the usual one first.
WRAPPERS = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "mistral3": ("mistral", "ministral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
    "qwen4": ("qwen4_text",),
    "qwen4_exp": ("qwen4_exp_text",),
    "qwen4_moe": ("qwen4_moe_text",),
}
OWN_END_TOKENS = "text_config.eos_token_id"  # which the outer config's do not replace
_OTHER_PARTS = (
    "vision_tower|vision_embedder|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio"
)


def text_settings(settings: Settings) -> Settings:
    text, wrapper = settings.section("text_config"), settings.text("model_type")
    inherited = ("architectures", "eos_token_id")
    outer = {key: settings.values[key] for key in inherited if key in settings}
    outer[OWN_END_TOKENS] = text.values.get("eos_token_id")
    outer["model_type"] = text.text("model_type", WRAPPERS[wrapper][0])
    if outer["model_type"] not in WRAPPERS[wrapper]:
        raise text.unsupported("model_type", ", ".join(WRAPPERS[wrapper]))
    # Either may say so. If the files hold two different matrices, both are used all the same.
    if settings.flag("tie_word_embeddings", wrapper == "mistral3"):
        outer["tie_word_embeddings"] = True
    return text.over(outer)


def text_part(layout: Layout) -> Layout:
    return replace(
        layout,
        prefixes=("model.language_model.", "language_model.model.", *layout.prefixes),
        heads=(*layout.heads, "language_model.lm_head.weight"),
        unused=(*layout.unused, rf"^(model\.)?({_OTHER_PARTS})\."),
    )
