"""GPT-2: learned positions, LayerNorm, and matrices stored as (inputs, outputs)."""

from hotcold.sources import folds
from hotcold.sources.families import common, from_gguf
from hotcold.sources.families.common import Architecture, Family
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings
from hotcold.sources.stored import Places, transposed

# Each size's own key, and the usual one, which overrides it.
_KEYS = {
    "width": ("n_embd", "hidden_size"),
    "layers": ("n_layer", "num_hidden_layers"),
    "heads": ("n_head", "num_attention_heads"),
    "context": ("n_positions", "max_position_embeddings"),
}
_PLACES: Places = {
    "attention_norm": "ln_1.weight",
    "qkv": transposed("attn.c_attn.weight"),
    "out": transposed("attn.c_proj.weight"),
    "ffn_norm": "ln_2.weight",
    "gate_up": transposed("mlp.c_fc.weight"),
    "down": transposed("mlp.c_proj.weight"),
}


def _describe(settings: Settings) -> Layout:
    settings.require("add_cross_attention", False)
    keys = {size: usual if usual in settings else own for size, (own, usual) in _KEYS.items()}
    config = common.read_config(
        settings,
        keys,
        neurons=settings.count("n_inner", 4 * settings.count(keys["width"])),
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        activation=common.activation(settings, "activation_function", "gelu_new"),
        gated=False,
    )
    layout = Layout(
        config,
        _PLACES,
        biased=_PLACES,
        layer_norms=True,
        prefixes=("transformer.", ""),
        layer="h.{}.",
        embedding="wte.weight",
        final_norm="ln_f.weight",
        positions="wpe.weight",
        unused=(r"\.attn\.(masked_)?bias$",),  # the causal mask
    )
    scale = 1 if settings.flag("scale_attn_weights", True) else layout.attention.head_dim**0.5
    by_depth = settings.flag("scale_attn_by_inverse_layer_idx")
    return layout.with_folds(
        lambda layer: folds.scale_scores(layer, scale / (layer.index + 1) if by_depth else scale)
    )


def _gguf(keys: Keys) -> Layout:
    layout = from_gguf.base(keys, "gelu_tanh", gated=False, layer_norms=True)
    return from_gguf.with_learned_positions(layout, keys)


_DEFAULTS = {"n_positions": 1024, "tie_word_embeddings": True, "eos_token_id": 50256}
FAMILIES = {"gpt2": Family(_describe, _DEFAULTS, [Architecture("gpt2", _gguf, pre="gpt-2")])}
