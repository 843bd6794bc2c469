"""The architectures that GGUF files may name, and what their metadata leaves unsaid."""

from typing import NamedTuple

from hotcold.checkpoint.settings import Settings
from hotcold.errors import ModelError


class Architecture(NamedTuple):
    activation: str  # no key names it
    gated: bool = True
    paired: bool = False  # a head's rows 2j and 2j + 1 turn together, not j and j + head_dim / 2
    layer_norm: bool = False
    block: str = "serial"
    learned_positions: bool = False
    head_norms: bool = False


ORDINARY = {
    "llama": Architecture("silu", paired=True),  # most Mistral files say this too
    "mistral3": Architecture("silu", paired=True),
    "qwen2": Architecture("silu"),
    "qwen3": Architecture("silu", head_norms=True),
}
POWERINFER = {
    "llama": Architecture("relu", paired=True),
    "bamboo": Architecture("drelu", paired=True),
    "falcon": Architecture("relu", gated=False, layer_norm=True, block="parallel"),
    "opt": Architecture("relu", gated=False, layer_norm=True, learned_positions=True),
}


def architecture(model: str, name: str, powerinfer: bool) -> Architecture:
    known = POWERINFER if powerinfer else ORDINARY
    if name not in known:
        raise ModelError(
            f"{model}: the architecture {name[:40]!r} is not supported in "
            f"{'PowerInfer' if powerinfer else 'GGUF'} files (only {', '.join(known)})"
            + ("" if powerinfer else ": try the original weights")
        )
    return known[name]


def refuse_variants(metadata: Settings) -> None:
    """Files that name a dense model's architecture but hold none. The first few keys tell."""
    values, model = metadata.values, metadata.where
    if values.get("general.type") == "adapter":
        raise ModelError(f"{model} is a LoRA adapter: merge it into its base model first")
    if any(key.startswith("prism.hadamard.") for key in values):
        raise ModelError(
            f"{model} has prism.hadamard.* keys: its weights are stored rotated, "
            "which is not supported; use another file of this model"
        )
    if values.get(f"{values.get('general.architecture')}.expert_count"):
        raise ModelError(
            f"{model} is a mixture of experts, which is not supported: use a dense model"
        )
