"""A model's config from the metadata of its GGUF file."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hotcold.errors import ModelError
from hotcold.parts.common.specs import Routing
from hotcold.sources.flat import Mixture, ModelConfig
from hotcold.sources.gguf import gemma4, positions, recurrent
from hotcold.sources.gguf.architectures import Architecture
from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.keys import DRAFTS, SLIDING_HEAD_SIZES, own_keys, with_single_sizes
from hotcold.sources.settings import Settings

_MAX_HEAD_DIM = 4096


class Scales(NamedTuple):
    """Factors that are folded into the weights."""

    scores: float = 1  # of attention
    outputs: float = 1  # what attention and the FFN add to the residual
    logits: float = 1
    turned: int = 0  # how many of a head's first dimensions turn, if not all
    turned_scores: float = 1  # of what those add to a score, in layers with the scaled positions


def describe(file: GgufFile, name: str, kind: Architecture) -> tuple[ModelConfig, Scales]:
    """The config is as yet without end tokens."""
    keys = listed = own_keys(file.metadata, name, kind)
    if kind.gemma4:
        keys = gemma4.with_sizes_by_kind(keys)
    keys = with_single_sizes(keys)
    config = positions.with_windows(keys, kind, _sizes(file, keys, kind))
    if kind.recurrent:
        config = recurrent.with_recurrence(listed, config)
    if kind.learned_positions:
        rows = file.tensor("position_embd.weight", None, config.width).shape[0]
        context = min(config.context, rows - kind.position_offset)
        return keys.build(partial(replace, config), context=context), Scales()
    config, rope = positions.with_rope(file, keys, kind, config)
    if kind.gemma4:
        return gemma4.with_layers(file, listed, config), Scales()
    turned = 2 * len(rope.frequencies)
    scales = Scales(turned=turned if turned < config.head_dim else 0, turned_scores=rope.gain**2)
    if config.layers == kind.wide_scores_depth:
        scales = scales._replace(scores=(config.head_dim * config.heads / config.width) ** 0.5)
    if not kind.multipliers:
        return config, scales
    if not keys.flag("rope.scaling.finetuned", True):  # Granite's mark for having no positions
        raise keys.unsupported("rope.scaling.finetuned")
    usual = config.head_dim**-0.5
    scales = scales._replace(
        scores=keys.number("attention.scale", usual) / usual,
        outputs=keys.number("residual_scale", 1),
        logits=1 / keys.number("logit_scale"),
    )
    return replace(config, embedding_scale=keys.number("embedding_scale", 1)), scales


def _mixture(keys: Settings, kind: Architecture, layers: int) -> Mixture | None:
    if not (experts := keys.count("expert_count", 0, zero=True)):
        return None
    picks = keys.count("expert_used_count")
    routing = keys.build(Routing, experts=experts, picks=picks, renormalize=kind.renormalize)
    usual = _ffn_width(keys)
    neurons = keys.count("expert_feed_forward_length", usual)
    shared = keys.count("expert_shared_feed_forward_length", 0, zero=True)
    if kind.shared_gate:  # then there is always a shared expert
        shared = shared or usual
    if kind.sigmoid_router:
        routing = replace(
            routing,
            scoring="sigmoid",
            renormalize=keys.flag("expert_weights_norm"),
            scale=keys.number("expert_weights_scale", 1, zero=True) or 1,
        )
        shared = neurons * keys.count("expert_shared_count", zero=True)
    dense = min(keys.count("leading_dense_block_count", 0, zero=True), layers)
    return Mixture(routing, neurons, shared, kind.shared_gate, tuple(range(dense)))


def _layers(file: GgufFile, keys: Settings) -> int:
    """The file's last blocks may only draft tokens. They are passed over."""
    blocks, drafts = keys.count("block_count"), keys.count(DRAFTS, 0, zero=True)
    if blocks > len(file):
        raise ModelError(f"{file.path} has {len(file)} tensors, too few for {blocks} layers")
    if drafts >= blocks:
        raise keys.unsupported(DRAFTS, f"fewer than the {blocks} blocks")
    file.pass_over(tuple(f"blk.{index}." for index in range(blocks - drafts, blocks)))
    return blocks - drafts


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
    partly = kind.turns_in_part and turned < head_dim and turned % 2 == 0
    whole = ["attention.value_length"]
    whole += [] if partly else ["rope.dimension_count"]
    whole += [] if kind.gemma4 else SLIDING_HEAD_SIZES
    for key in whole:
        if keys.count(key, head_dim) != head_dim:
            raise keys.unsupported(key, f"the head size, {head_dim}")
    layers = _layers(file, keys)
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
        context=keys.count("context_length"),
        norm_eps=keys.number(eps, 1e-5 if kind.layer_norm else None),
        activation=kind.activation,
        rope_frequencies=(0.0,) * (head_dim // 2),
        tied_head="output.weight" not in file,
        end_tokens=(),
        gated=kind.gated,
        block=kind.block,
        attention_cap=keys.number("attn_logit_softcapping", 0, zero=True),
        logit_cap=keys.number("final_logit_softcapping", 0, zero=True),
        embedding_scale=width**0.5 if kind.scaled_embedding else 1,
        mixture=_mixture(keys, kind, layers),
        whole_qk_norms=kind.whole_qk_norms,
    )
