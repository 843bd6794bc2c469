"""What the GGUF files of most families have alike: their tensors' names, and their keys."""

from dataclasses import replace
from typing import Any

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.specs import Routing
from hotcold.sources import folds
from hotcold.sources.families import common, rotary
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layers, Layout
from hotcold.sources.settings import Settings
from hotcold.sources.stored import Places, Read, StoredLayer, Wanted, either, transposed

KV_HEADS, NEURONS = "attention.head_count_kv", "feed_forward_length"
WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
SLIDING_HEAD_SIZES = (
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count_swa",
)
ROTATED = "rope.dimension_count"
ROPE_GAIN, SCALING = "rope.scaling.attn_factor", "rope.scaling.type"
GATE_UP = "ffn_gate_up_exps.weight", ("ffn_gate_exps.weight", "ffn_up_exps.weight")  # the experts'
_DRAFTS = "nextn_predict_layers"
_YARN = {  # under rope.scaling, with transformers' names
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"


def _shared_gate(wanted: Wanted) -> Read:
    """A vector, or a matrix of one row."""
    layer, name = wanted.layer, "ffn_gate_inp_shexp.weight"
    is_matrix = name in layer and len(layer.container.matrix(layer.prefix + name).shape) > 1
    return wanted.find(name, wanted.shape if is_matrix else wanted.shape[1:], np.atleast_2d)


PLACES: Places = {
    "attention_norm": "attn_norm.weight",
    "qkv": either("attn_qkv.weight", ("attn_q.weight", "attn_k.weight", "attn_v.weight")),
    "query_norm": "attn_q_norm.weight",
    "key_norm": "attn_k_norm.weight",
    "out": "attn_output.weight",
    "attention_output_norm": "post_attention_norm.weight",
    "ffn_norm": "ffn_norm.weight",
    "gate_up": ("ffn_gate.weight", "ffn_up.weight"),
    "down": "ffn_down.weight",
    "ffn_output_norm": "post_ffw_norm.weight",
    "router": "ffn_gate_inp.weight",
    "router.bias": "ffn_gate_inp.bias",
    "router.preference": "exp_probs_b.bias",
    "experts.gate_up": either(*GATE_UP),
    "experts.down": "ffn_down_exps.weight",
    "mixture.gate_up": ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
    "mixture.down": "ffn_down_shexp.weight",
    "shared_gate": _shared_gate,
}
_POWERINFER_PLACES: Places = {  # its `down` has a row for each neuron
    "down": transposed("ffn_down_t.weight"),
    "down.bias": either("ffn_down_t.bias", "ffn_down.bias"),
}
# For the families whose FFN's norm keeps the name that transformers gives it.
POST_ATTENTION_NORM = {"ffn_norm": "post_attention_norm.weight"}


def base(
    keys: Keys,
    activation: str = "silu",
    *,
    partial: bool = False,
    layer_norms: bool = False,
    **layer: Any,
) -> Layout:
    """Without positions. `partial` says whether some dimensions of a head may not rotate, and
    `layer` has options of `decoder_layer`. No key names the activation."""
    width, heads = keys.count("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.count("attention.key_length", width // heads, most=common.LIMITS["head_dim"])
    require_head_size(keys, head_dim, "attention.value_length")
    rotated = keys.count(ROTATED, head_dim)
    if not (partial and rotated < head_dim and rotated % 2 == 0):
        require_head_size(keys, head_dim, ROTATED)
    layers, blocks = count_layers(keys), keys.count("block_count")
    eps = "attention.layer_norm_epsilon" if layer_norms else "attention.layer_norm_rms_epsilon"
    if NEURONS not in keys and f"expert_{NEURONS}" in keys:  # some mixtures give only that
        keys = keys.over({NEURONS: keys.size(f"expert_{NEURONS}")})
    spec = common.decoder_layer(
        width=width,
        heads=heads,
        kv_heads=keys.size(KV_HEADS, heads),
        head_dim=head_dim,
        neurons=keys.size(NEURONS),
        activation=activation,
        **layer,
    )
    config = ModelConfig(
        vocab_size=keys.file.expect("token_embd.weight", (None, width)).shape[0],
        width=width,
        context=keys.count("context_length"),
        norm_eps=keys.number(eps, 1e-5 if layer_norms else None),
        layer_specs=(spec,) * layers,
        tied_head="output.weight" not in keys.file,
    )
    return Layout(
        config,
        {**PLACES, **_POWERINFER_PLACES} if keys.file.is_powerinfer else PLACES,
        optional_biases=True,
        layer_norms=layer_norms,
        layer="blk.{}.",
        embedding="token_embd.weight",
        final_norm="output_norm.weight",
        heads=("output.weight",),
        unused=tuple(rf"^blk\.{index}\." for index in range(layers, blocks)),
    )


def decoder(keys: Keys, activation: str = "silu", paired: bool = False, **options: Any) -> Layout:
    """With the same rotary positions in every layer. `options` are those of `base`."""
    layout = base(keys, activation, **options)
    layout = layout.with_folds(unpair) if paired else layout
    return rotary.rotating(layout, read_rope(keys, layout))


def count_layers(keys: Keys) -> int:
    """The file's last blocks may only draft tokens."""
    blocks, drafts, file = keys.count("block_count"), keys.count(_DRAFTS, 0, zero=True), keys.file
    if blocks > len(file):
        raise ModelError(f"{file.path} has {len(file)} tensors, too few for {blocks} layers")
    if drafts >= blocks:
        raise keys.unsupported(_DRAFTS, f"fewer than the {blocks} blocks")
    return blocks - drafts


def require_head_size(keys: Keys, size: int, *names: str) -> None:
    for key in names:
        if keys.count(key, size) != size:
            raise keys.unsupported(key, f"the head size, {size}")


def three_sections(keys: Settings) -> None:
    """Text has the same position on the first three axes of an image's, but 0 on the fourth."""
    if any(keys.several("rope.dimension_sections", int)[3:]):
        raise keys.unsupported("rope.dimension_sections", "three sections")


def unpair(layer: StoredLayer) -> None:
    """Where a head's rows 2j and 2j + 1 rotate together, not j and j + head_dim / 2."""
    if spec := layer.part(AttentionSpec):
        folds.reorder_heads(layer, np.arange(spec.head_dim).reshape(-1, 2).T.ravel())


def with_learned_positions(layout: Layout, keys: Keys, offset: int = 0) -> Layout:
    name, config = "position_embd.weight", layout.config
    rows = keys.file.expect(name, (None, config.width)).shape[0]
    layout = layout.with_config(context=min(config.context, rows - offset))
    return replace(layout, positions=name, position_offset=offset)


def with_window(layout: Layout, keys: Keys, layers: Layers = None) -> Layout:
    return common.windowed(layout, keys.count(WINDOW, 0, zero=True), layers)


def sliding_layers(keys: Keys, layers: int, period: int) -> list[int]:
    """Unless the file lists them, all but every `period`th."""
    return keys.flagged(WINDOW_PATTERN, period, layers) if keys.count(WINDOW, 0, zero=True) else []


def with_sliding_layers(
    layout: Layout, keys: Keys, period: int, local: rotary.Rope | None = None
) -> Layout:
    """Adds positions. Without `local`, sliding layers differ at most in their frequencies' base."""
    require_head_size(keys, layout.attention.head_dim, *SLIDING_HEAD_SIZES)
    sliding, rope = sliding_layers(keys, layout.config.layers, period), read_rope(keys, layout)
    if not local and "rope.freq_base_swa" in keys:
        local = read_rope(keys.over({"rope.freq_base": keys.number("rope.freq_base_swa")}), layout)
    layout = rotary.rotating(layout, rope, set(layout.layers).difference(sliding))
    return with_window(rotary.rotating(layout, local or rope, sliding), keys, sliding)


def read_rope(keys: Keys, layout: Layout, mscale_all_dim: float = 0) -> rotary.Rope:
    kind, older = keys.text(SCALING, "linear"), keys.number("rope.scale_linear", 0, zero=True)
    values = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": keys.number("rope.freq_base", 10_000),
        "factor": keys.number("rope.scaling.factor", 0, zero=True) or older or 1,
    }
    if kind == "yarn":
        values |= {theirs: keys.values.get(f"rope.scaling.{k}") for k, theirs in _YARN.items()}
        values |= {"mscale": 1, "mscale_all_dim": mscale_all_dim}
        # The converter copies `attention_factor` or `attn_factor` to one key. Only the first counts
        # in transformers, and it is above 1. The second is there to lower the gain, or is 1.
        if (factor := keys.number("rope.scaling.yarn_attn_factor", 1, zero=True)) > 1:
            values["attention_factor"] = factor
    scaling, rotated = Settings(values, keys.where), keys.count(ROTATED, layout.attention.head_dim)
    rope = rotary.read(scaling, scaling, rotated, layout.config.context)

    def divided(name: str) -> np.ndarray:
        table = keys.file.expect(name, rope.frequencies.shape)
        if (divisors := keys.file.stack(name)).min() < 1e-3:
            raise ModelError(f"{table.where} holds a factor of {divisors.min():g}")
        return np.asarray(rope.frequencies / divisors)

    gain = keys.number(ROPE_GAIN, 1) * rope.gain
    if _LONG in keys.file:  # LongRoPE
        short_context = keys.count("rope.scaling.original_context_length")
        return rotary.Rope(divided(_SHORT), gain, divided(_LONG), short_context)
    if "rope_freqs.weight" in keys.file:  # Llama 3's scaling
        rope = rope._replace(frequencies=divided("rope_freqs.weight"))
    return rope._replace(gain=gain)


def ssm_heads(keys: Keys) -> tuple[int, int]:
    """How many heads of values a recurrent layer has, and their size."""
    heads, values = keys.count("ssm.time_step_rank"), keys.count("ssm.inner_size")
    if values % heads:
        raise keys.unsupported("ssm.inner_size", f"a multiple of the {heads} heads")
    return heads, values // heads


def require_decay(keys: Keys, layer: StoredLayer, name: str) -> None:
    """Of a vector that the converter has already made the negative exponential of."""

    def checked(rates: np.ndarray) -> np.ndarray:
        if rates.max() > 0:
            where = keys.file.matrix(*layer.names[name]).where
            raise ModelError(f"{where} has positive values: the state would grow, not decay")
        return rates

    layer.change(name, checked)


def read_routing(keys: Keys, **way: Any) -> Routing | None:
    """None if the file has no experts. `way` has the fields that no key gives."""
    experts = keys.count("expert_count", 0, zero=True)
    return Routing(experts, keys.size("expert_used_count"), **way) if experts else None


def sigmoid_routing(keys: Keys) -> Routing | None:
    scale = keys.number("expert_weights_scale", 1, zero=True) or 1
    renormalize = keys.flag("expert_weights_norm")
    routing = read_routing(keys, scoring="sigmoid", renormalize=renormalize, scale=scale)
    if not routing or (groups := keys.count("expert_group_count", 0, zero=True)) < 2:
        return routing
    return common.in_groups(routing, groups, keys.count("expert_group_used_count"))


def with_experts(layout: Layout, keys: Keys, renormalize: bool = True, **options: Any) -> Layout:
    """If the file has any. `options` are those of `common.with_experts`."""
    if not (routing := read_routing(keys, renormalize=renormalize)):
        return layout
    return common.with_experts(layout, routing, keys.size(f"expert_{NEURONS}", 0), **options)
