"""A model's config from the metadata of its GGUF file."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hotcold.checkpoint.families import rotary
from hotcold.checkpoint.gguf import recurrent
from hotcold.checkpoint.gguf.architectures import Architecture
from hotcold.checkpoint.gguf.file import GgufFile
from hotcold.checkpoint.settings import Settings
from hotcold.config import Mixture, ModelConfig
from hotcold.errors import ModelError
from hotcold.layer_spec import Routing

POSITION_OFFSET = 2  # OPT's table begins with two rows that no position uses
_MAX_HEAD_DIM = 4096
_YARN = {  # under rope.scaling, with transformers' names
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# Keys under the architecture's name. Any other might change the arithmetic, and is refused.
_KNOWN = {
    *("vocab_size", "context_length", "embedding_length", "feed_forward_length", "block_count"),
    *("attention.head_count", "attention.head_count_kv", "attention.sliding_window"),
    *("attention.key_length", "attention.value_length", "tensor_data_layout"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    *("rope.dimension_count", "rope.freq_base", "rope.scale_linear"),
    *(f"rope.scaling.{key}" for key in ("type", "factor", "finetuned", *_YARN)),
}
_MULTIPLIERS = {"embedding_scale", "attention.scale", "residual_scale", "logit_scale"}
_EXPERTS = {  # `refuse_variants` checks those of the last two lines
    *("expert_count", "expert_used_count"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("expert_gating_func", "expert_weights_norm", "expert_weights_scale"),
    *("expert_group_count", "expert_group_used_count"),
}
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}


class Scales(NamedTuple):
    """Factors that are folded into the weights."""

    scores: float = 1  # of attention
    outputs: float = 1  # what attention and the FFN add to the residual
    logits: float = 1
    turned: int | None = None  # if only a head's first dimensions turn; `scores` is only theirs


def describe(file: GgufFile, name: str, kind: Architecture) -> tuple[ModelConfig, Scales]:
    """The config is as yet without end tokens."""
    values = file.metadata.values
    own = {k.removeprefix(f"{name}."): v for k, v in values.items() if k.startswith(f"{name}.")}
    keys = Settings(own, str(file.path))
    known = _KNOWN | (_EXPERTS if kind.experts else set())
    known |= _MULTIPLIERS if kind.multipliers else set()
    known |= recurrent.KEYS if kind.recurrent else set()
    for key, value in own.items():
        if key not in known and value != _NEUTRAL.get(key):
            raise keys.unsupported(key)
    config = _sizes(file, keys, kind)
    if kind.recurrent:
        config = recurrent.with_recurrence(file, keys, config)
    if kind.learned_positions:
        rows = file.tensor("position_embd.weight", None, config.width).shape[0] - POSITION_OFFSET
        return keys.build(partial(replace, config), context=min(config.context, rows)), Scales()
    rope = _rope(file, keys, config)
    frequencies, context = tuple(rope.frequencies.tolist()), max(config.context, rope.context)
    still = (0.0,) * (config.head_dim // 2 - len(frequencies))
    config = replace(config, rope_frequencies=frequencies + still, context=context)
    if not kind.multipliers:
        return config, Scales(scores=rope.gain**2, turned=2 * len(frequencies) if still else None)
    if not keys.flag("rope.scaling.finetuned", True):  # Granite's mark for having no positions
        raise keys.unsupported("rope.scaling.finetuned")
    usual = config.head_dim**-0.5
    scales = Scales(
        scores=rope.gain**2 * keys.number("attention.scale", usual) / usual,
        outputs=keys.number("residual_scale", 1),
        logits=1 / keys.number("logit_scale"),
    )
    return replace(config, embedding_scale=keys.number("embedding_scale", 1)), scales


def _mixture(keys: Settings, kind: Architecture) -> Mixture | None:
    if not (experts := keys.count("expert_count", 0, zero=True)):
        return None
    picks = keys.count("expert_used_count")
    routing = keys.build(Routing, experts=experts, picks=picks, renormalize=kind.renormalize)
    usual = _ffn_width(keys)
    shared = keys.count("expert_shared_feed_forward_length", 0, zero=True)
    if kind.shared_gate:  # then there is always a shared expert
        shared = shared or usual
    return Mixture(
        routing, keys.count("expert_feed_forward_length", usual), shared, kind.shared_gate
    )


def _ffn_width(keys: Settings) -> int:
    """Some mixtures give only their experts'."""
    key = "feed_forward_length"
    return keys.count(f"expert_{key}" if key not in keys and f"expert_{key}" in keys else key)


def _sizes(file: GgufFile, keys: Settings, kind: Architecture) -> ModelConfig:
    width, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", width // heads)
    if head_dim > _MAX_HEAD_DIM:
        raise keys.unsupported("attention.key_length", f"up to {_MAX_HEAD_DIM}")
    turned = keys.count("rope.dimension_count", head_dim)
    partly = kind.recurrent and turned < head_dim and turned % 2 == 0
    for key in ("attention.value_length", *([] if partly else ["rope.dimension_count"])):
        if keys.count(key, head_dim) != head_dim:
            raise keys.unsupported(key, f"the head size, {head_dim}")
    layers, context = keys.count("block_count"), keys.count("context_length")
    if layers > len(file):
        raise ModelError(f"{file.path} has {len(file)} tensors, too few for {layers} layers")
    window = keys.count("attention.sliding_window", 0, zero=True)
    eps = "attention.layer_norm_epsilon" if kind.layer_norm else "attention.layer_norm_rms_epsilon"
    return keys.build(
        ModelConfig,
        vocab_size=file.tensor("token_embd.weight", None, width).shape[0],
        width=width,
        ffn_width=_ffn_width(keys),
        layers=layers,
        heads=heads,
        kv_heads=keys.count("attention.head_count_kv", heads),
        head_dim=head_dim,
        context=context,
        norm_eps=keys.number(eps, 1e-5 if kind.layer_norm else None),
        activation=kind.activation,
        rope_frequencies=(0.0,) * (head_dim // 2),
        tied_head="output.weight" not in file,
        end_tokens=(),
        gated=kind.gated,
        block=kind.block,
        windows=(window,) * layers if 0 < window < context else (),
        mixture=_mixture(keys, kind),
        whole_qk_norms=kind.whole_qk_norms,
    )


def _rope(file: GgufFile, keys: Settings, config: ModelConfig) -> rotary.Rope:
    kind = keys.text("rope.scaling.type", "linear")
    # YaRN scales the queries, and PowerInfer's matrices are kept as they are.
    known = ("none", "linear") if file.is_powerinfer else ("none", "linear", "yarn")
    if kind not in known:
        raise keys.unsupported("rope.scaling.type", ", ".join(known))
    older = keys.number("rope.scale_linear", 0, zero=True)
    values = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": keys.number("rope.freq_base", 10_000),
        "factor": keys.number("rope.scaling.factor", 0, zero=True) or older or 1,
    }
    if kind == "yarn":
        values |= {theirs: keys.values.get(f"rope.scaling.{k}") for k, theirs in _YARN.items()}
        # The converter has one key for a gain and for a multiplier of it. Gains are 1 or more.
        if keys.number("rope.scaling.yarn_attn_factor", 1) < 1:
            values["attn_factor"] = values.pop("attention_factor")
    scaling = Settings(values, keys.where)
    rope = rotary.read(scaling, scaling, config, turned=keys.count("rope.dimension_count", 0))
    if table := file.optional("rope_freqs.weight", len(rope.frequencies)):  # Llama 3's scaling
        divisors = table.vector()
        if divisors.min() < 1e-3:
            raise ModelError(f"{table.where} holds a factor of {divisors.min():g}")
        return rope._replace(frequencies=rope.frequencies / divisors)
    return rope
