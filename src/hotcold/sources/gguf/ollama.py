"""Ollama's own converter writes some keys and tensors in another way than llama.cpp's does.

These functions give them the usual names, and add what Ollama's engine assumes, so that no other
module needs to know who wrote a file. An ordinary file passes through unchanged.
"""

import re
from typing import Any

from hotcold.errors import ModelError

_ARCHITECTURE = "general.architecture"
_GPT_OSS = "gptoss"
# Under the architecture's name.
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# It writes these even where the model has no such setting.
_UNSET = {
    "feed_forward_length": (0,),
    "rope.scaling.type": ("", "default"),
    "rope.scaling.original_context_length": (0,),
    "rope.scaling.beta_fast": (0,),
    "rope.scaling.beta_slow": (0,),
}
# After "blk.N.".
_TENSORS = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
_GPT_OSS_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_norm.weight": "post_attention_norm.weight",
}
# The encoders of images and sound, their projectors, and the head that drafts tokens.
_OTHER_PARTS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_GEMMA_3_LONG_CONTEXT = 131_072


def usual_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(name := metadata.get(_ARCHITECTURE), str):
        return metadata
    prefix = f"{name}."
    own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    rest = {k: v for k, v in metadata.items() if not k.startswith(prefix)}
    assumed = _assumed(name, own)
    own = {key: value for key, value in own.items() if value not in _UNSET.get(key, ())}
    # The files that have this key were given Gemma 2's cap, which Ollama's engine leaves out.
    if name == "gemma3" and "rope.global.freq_base" in own:
        own.pop("final_logit_softcapping", None)
    renamed = {usual: own[key] for key, usual in _KEYS.items() if key in own}
    if name == _GPT_OSS:
        name = rest[_ARCHITECTURE] = "gpt-oss"
    if rest.get("tokenizer.ggml.pre") == "gemma4" and rest.get("tokenizer.ggml.model") == "llama":
        rest["tokenizer.ggml.model"] = "gemma4"
    return rest | {f"{name}.{key}": value for key, value in (assumed | renamed | own).items()}


def usual_name(tensor: str, metadata: dict[str, Any], where: str) -> str | None:
    """None if the tensor has no part in the logits of text. `metadata` is as the file has it."""
    if tensor.startswith(_OTHER_PARTS):
        return None
    if not (parts := re.fullmatch(r"(blk\.\d+\.)(.+)", tensor)):
        return tensor
    layer, own = parts.groups()
    if metadata.get(_ARCHITECTURE) != _GPT_OSS:
        return layer + _TENSORS.get(own, own)
    if own.startswith("ffn_gate_up_exps"):  # the usual tensor of that name has two halves
        raise ModelError(
            f"{where} is one of Ollama's first files of gpt-oss, whose {tensor!r} interleaves "
            "gates and up projections: pull the model again"
        )
    return layer + _GPT_OSS_TENSORS.get(own, own)


def _assumed(name: str, own: dict[str, Any]) -> dict[str, Any]:
    """Settings of the published models that such a file leaves out."""
    if name == _GPT_OSS:
        return {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 4096}
    has_vision = "vision.block_count" in own
    if name != "gemma3" or not (has_vision or "rope.local.freq_base" in own):
        return {}
    assumed: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    # Only the 1B and smaller models have no scaling. They have no vision and a shorter context.
    if has_vision or own.get("context_length") == _GEMMA_3_LONG_CONTEXT:
        assumed["rope.scaling.factor"] = 8.0
    return assumed
