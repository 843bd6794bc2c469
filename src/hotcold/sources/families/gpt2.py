"""GPT-2: learned positions, LayerNorm, and matrices stored as (inputs, outputs)."""

from hotcold.sources import folds
from hotcold.sources.families import common
from hotcold.sources.layout import Layout, norm, site
from hotcold.sources.settings import Settings

# Each size's own key, and the usual one, which overrides it.
_KEYS = {
    "width": ("n_embd", "hidden_size"),
    "layers": ("n_layer", "num_hidden_layers"),
    "heads": ("n_head", "num_attention_heads"),
    "context": ("n_positions", "max_position_embeddings"),
}
_SITES = {"qkv": "attn.c_attn", "out": "attn.c_proj", "gate_up": "mlp.c_fc", "down": "mlp.c_proj"}


def _describe(settings: Settings) -> Layout:
    settings.require("add_cross_attention", False)
    keys = {size: usual if usual in settings else own for size, (own, usual) in _KEYS.items()}
    config = common.read_config(
        settings,
        keys,
        ffn_width=settings.count("n_inner", 4 * settings.count(keys["width"])),
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        activation=common.activation(settings, "activation_function", "gelu_new"),
        gated=False,
    )
    layer = norm("attention_norm", "h.{}.ln_1", config.width, biased=True)
    layer |= norm("ffn_norm", "h.{}.ln_2", config.width, biased=True)
    for ours, theirs in _SITES.items():
        layer |= site(config, ours, "h.{}." + theirs, biased=True)
    scale = 1 if settings.flag("scale_attn_weights", True) else config.head_dim**0.5
    by_depth = settings.flag("scale_attn_by_inverse_layer_idx")
    scaling = folds.scale_scores(config, lambda index: scale / (index + 1 if by_depth else 1))
    return Layout(
        config,
        prefixes=("transformer.", ""),
        embedding="wte.weight",
        final_norm=norm("final_norm", "ln_f", config.width, biased=True),
        layer={
            ours: {name: shape[::-1] for name, shape in parts.items()}
            for ours, parts in layer.items()
        },
        folds=(folds.transpose, scaling),
        positions="wpe.weight",
        unused=r"\.attn\.(masked_)?bias$",  # the causal mask
    )


_DEFAULTS = {"n_positions": 1024, "tie_word_embeddings": True, "eos_token_id": 50256}
FAMILIES = {"gpt2": common.Family(_describe, _DEFAULTS)}
