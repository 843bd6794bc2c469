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
    whole_qk_norms: bool = False
    multipliers: bool = False  # Granite's: of the embedding, scores, residual and logits
    experts: bool = False  # whether it may have them; their router scores by softmax
    renormalize: bool = True  # the picked scores
    shared_gate: bool = False
    ffn_norm: str = "ffn_norm"  # the name of the norm before the FFN
    recurrent: bool = False  # Gated DeltaNets, and gated attention whose heads turn only in part
    tiled_heads: bool = False  # as in `RecurrentBlock`


_QWEN3_NEXT = Architecture("silu", head_norms=True, ffn_norm="post_attention_norm", recurrent=True)

ORDINARY = {
    "llama": Architecture("silu", paired=True, experts=True),  # Mistral and Mixtral say this too
    "mistral3": Architecture("silu", paired=True),
    "qwen2": Architecture("silu"),
    "qwen3": Architecture("silu", head_norms=True),
    "qwen2moe": Architecture("silu", experts=True, renormalize=False, shared_gate=True),
    "qwen3moe": Architecture("silu", head_norms=True, experts=True),
    "qwen3next": _QWEN3_NEXT._replace(experts=True, shared_gate=True),
    "qwen35": _QWEN3_NEXT._replace(tiled_heads=True),
    "qwen35moe": _QWEN3_NEXT._replace(experts=True, shared_gate=True, tiled_heads=True),
    "olmoe": Architecture(
        "silu", head_norms=True, whole_qk_norms=True, experts=True, renormalize=False
    ),
    **dict.fromkeys(
        ("granite", "granitemoe"), Architecture("silu", paired=True, multipliers=True, experts=True)
    ),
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
    """Files that name an architecture but hold something else. The first few keys tell."""
    values, model = metadata.values, metadata.where
    if values.get("general.type") == "adapter":
        raise ModelError(f"{model} is a LoRA adapter: merge it into its base model first")
    if any(key.startswith("prism.hadamard.") for key in values):
        raise ModelError(
            f"{model} has prism.hadamard.* keys: its weights are stored rotated, "
            "which is not supported; use another file of this model"
        )
    name = values.get("general.architecture")
    if not values.get(f"{name}.expert_count"):
        return
    known = [other for other, kind in ORDINARY.items() if kind.experts]
    if name not in known:
        raise ModelError(
            f"{model} is a mixture of experts of the architecture {str(name)[:40]!r}, "
            f"which is not supported (only {', '.join(known)})"
        )
    # llama.cpp passes over these keys in such files. One that differs describes another model.
    ways = {
        "expert_gating_func": (1, "1, the softmax"),
        "expert_weights_norm": (ORDINARY[name].renormalize, f"{ORDINARY[name].renormalize}"),
        "expert_weights_scale": (1, "1"),
        "expert_group_count": (1, "1"),
    }
    for key, (usual, described) in ways.items():
        value = values.get(f"{name}.{key}", usual)
        if value != usual and (value != 0 or key == "expert_weights_norm"):  # 0 stands for unset
            raise metadata.unsupported(f"{name}.{key}", described)
