"""The architectures that GGUF files may name, and what their metadata leaves unsaid."""

from typing import NamedTuple

from hotcold.errors import ModelError
from hotcold.parts.common.specs import CLAMPED_GLU
from hotcold.sources.settings import Settings

GROWTH, YARN_DIVISOR = "attention.temperature_scale", "rope.scaling.yarn_log_multiplier"
WINDOW = "attention.sliding_window"
_SCORE_CAP, _LOGIT_CAP = "attn_logit_softcapping", "final_logit_softcapping"


class Architecture(NamedTuple):
    activation: str  # no key names it
    gated: bool = True
    paired: bool = False  # a head's rows 2j and 2j + 1 turn together, not j and j + head_dim / 2
    layer_norm: bool = False
    block: str = "serial"
    learned_positions: bool = False
    position_offset: int = 0  # rows at the start of their table that no position uses
    turns_in_part: bool = False  # whether some dimensions of a head may have no rotary position
    still_period: int = 0  # unless 0 or the file lists them, every such layer has no positions
    window_period: int = 0  # unless 0 or the file lists them, every such layer has no window
    local_base: float = 0  # of sliding layers' frequencies, if they have their own
    head_norms: bool = False
    optional_head_norms: bool = False
    whole_qk_norms: bool = False
    multipliers: bool = False  # Granite's: of the embedding, scores, residual and logits
    experts: bool = False  # whether it may have them; their router scores by softmax
    renormalize: bool = True  # the picked scores
    shared_gate: bool = False
    sigmoid_router: bool = False  # with a preference for each expert; the keys give the rest
    ffn_norm: str = "ffn_norm"  # the name of the norm before the FFN
    output_norms: bool = False  # on what attention and the FFN add to the residual
    fused_gate_up: bool = False  # `ffn_up` holds the gate's rows, and then its own
    scaled_embedding: bool = False  # by the root of the width
    # The model with this many layers divides scores by the root of width / heads, not of head_dim.
    # No key says so.
    wide_scores_depth: int = 0
    recurrent: bool = False  # Gated DeltaNets, and gated attention
    tiled_heads: bool = False  # as in `RecurrentBlock`
    sinks: bool = False  # and experts with biases, which may be in MXFP4: gpt-oss
    gemma4: bool = False  # see gemma4.py
    rope_sections: bool = False  # whether it may give images a position on several axes
    keys: tuple[str, ...] = ()  # those that count for it, beyond what the fields above imply
    defaults: tuple[tuple[str, float], ...] = ()  # of keys that its early files lack


_QWEN3_NEXT = Architecture(
    "silu", head_norms=True, turns_in_part=True, ffn_norm="post_attention_norm", recurrent=True
)
_QWEN35 = _QWEN3_NEXT._replace(tiled_heads=True, rope_sections=True)
_GEMMA = Architecture("gelu_tanh", output_norms=True, scaled_embedding=True, keys=(_LOGIT_CAP,))

ORDINARY = {
    # Mistral and Mixtral say this too.
    "llama": Architecture("silu", paired=True, experts=True, keys=(WINDOW,)),
    "mistral3": Architecture("silu", paired=True, keys=(WINDOW, GROWTH, YARN_DIVISOR)),
    "gpt-oss": Architecture(
        CLAMPED_GLU, window_period=2, experts=True, ffn_norm="post_attention_norm", sinks=True
    ),
    "smollm3": Architecture("silu", paired=True, still_period=4),
    "arcee": Architecture("relu2", gated=False, paired=True),
    "nemotron": Architecture("relu2", gated=False, layer_norm=True, turns_in_part=True),
    "falcon": Architecture("gelu", gated=False, layer_norm=True, block="parallel"),
    "gpt2": Architecture("gelu_tanh", gated=False, layer_norm=True, learned_positions=True),
    "gemma2": _GEMMA._replace(
        window_period=2,
        wide_scores_depth=46,
        keys=(_SCORE_CAP, _LOGIT_CAP),
        defaults=((WINDOW, 4096), (_SCORE_CAP, 50), (_LOGIT_CAP, 30)),
    ),
    "gemma3": _GEMMA._replace(
        head_norms=True, window_period=6, local_base=10_000, wide_scores_depth=62
    ),
    "gemma4": _GEMMA._replace(
        head_norms=True,
        window_period=6,
        local_base=10_000,
        experts=True,
        gemma4=True,
        keys=(_LOGIT_CAP, "embedding_length_per_layer_input", "attention.shared_kv_layers"),
    ),
    "phi3": Architecture("silu", turns_in_part=True, fused_gate_up=True, keys=(WINDOW,)),
    "glm4moe": Architecture(
        "silu",
        turns_in_part=True,
        optional_head_norms=True,
        experts=True,
        sigmoid_router=True,
        ffn_norm="post_attention_norm",
        rope_sections=True,
    ),
    "qwen2": Architecture("silu"),
    "qwen3": Architecture("silu", head_norms=True),
    "qwen2moe": Architecture("silu", experts=True, renormalize=False, shared_gate=True),
    "qwen3moe": Architecture("silu", head_norms=True, experts=True, keys=(WINDOW,)),
    "qwen3next": _QWEN3_NEXT._replace(experts=True, shared_gate=True),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35._replace(experts=True, shared_gate=True),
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
    "opt": Architecture(
        "relu", gated=False, layer_norm=True, learned_positions=True, position_offset=2
    ),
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
    known = [other for other, kind in ORDINARY.items() if kind.experts]
    if values.get(f"{name}.expert_count") and name not in known:
        raise ModelError(
            f"{model} is a mixture of experts of the architecture {str(name)[:40]!r}, "
            f"which is not supported (only {', '.join(known)})"
        )
