"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. Defaults are those of transformers' config.

Each layer has one part: Mamba-2, attention without positions, or an FFN or a mixture of experts
without gates. The experts may work in a latent space that is narrower than the model.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.part import Part
from hotcold.parts.common.specs import ExpertsSpec, NeuronSpec, Routing
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.mamba import MambaSpec
from hotcold.parts.mixture import MixtureSpec
from hotcold.sources import stored
from hotcold.sources.families import common, from_gguf, mixtures
from hotcold.sources.families.common import Architecture, Family, only
from hotcold.sources.families.from_gguf import KV_HEADS, NEURONS
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.ranges import float_rows
from hotcold.sources.settings import Settings
from hotcold.sources.stored import Places, Read, Wanted, either

_MAMBA, _ATTENTION, _FFN, _MIXTURE = _LETTERS = ("M", "*", "-", "E")  # in `hybrid_override_pattern`
_WORDS = {  # in the lists that have replaced it
    "linear_attention": _MAMBA,
    "mamba": _MAMBA,
    "full_attention": _ATTENTION,
    "attention": _ATTENTION,
    "mlp": _FFN,
    "moe": _MIXTURE,
}
_BIASES = {
    "use_bias": ("mamba.qkv", "mamba.out"),
    "mlp_bias": ("gate_up", "down", "mixture.gate_up", "mixture.down", "latent_in", "latent_out"),
}


def _inward(projection: str, step_bias: str, spec: MambaSpec) -> Places:
    """One stored matrix has the gates' rows, then the convolution's channels', then the steps'."""

    def site(wanted: Wanted) -> Read:
        def arranged(rows: np.ndarray) -> np.ndarray:
            return np.concatenate([rows[spec.values : -spec.heads], rows[: spec.values]])

        return wanted.find(projection, (wanted.shape[0] + spec.heads, *wanted.shape[1:]), arranged)

    def rates(wanted: Wanted) -> Read:
        container, names = wanted.layer.container, wanted.layer.names["qkv"]
        last = slice(-spec.heads, None)
        return lambda: float_rows(container.matrix(*names), last, f"the steps' rows of {names[0]}")

    def biases(wanted: Wanted) -> Read:
        """The rates have no bias of their own, so any joins that of the steps."""
        if not (names := wanted.layer.names.get("qkv.bias")):
            return wanted.find(step_bias)
        of_rates = wanted.layer.container.stack(*names)[-spec.heads :]
        return wanted.find(step_bias, change=lambda bias: bias + of_rates)

    return {"mamba.qkv": site, "mamba.rates": rates, "mamba.step_bias": biases}


def _mixture(
    settings: Settings, expert: NeuronSpec, routing: Routing, shared: int, width: int
) -> MixtureSpec:
    """Both formats have the same key for the latent space."""
    latent = settings.count("moe_latent_size", 0, zero=True)
    if latent >= width:
        raise settings.unsupported("moe_latent_size", "less than the model's width")
    experts = ExpertsSpec(replace(expert, width=latent or width), routing)
    return MixtureSpec(width, experts, replace(expert, count=shared), preference=True)


def _with_one_part_each(layout: Layout, parts: Iterable[Part]) -> Layout:
    return layout.with_config(layer_specs=tuple(LayerSpec((part,)) for part in parts))


_PLACES: Places = {
    "attention_norm": "norm.weight",
    "ffn_norm": "norm.weight",
    "qkv": tuple(f"mixer.{name}_proj.weight" for name in "qkv"),
    "out": "mixer.o_proj.weight",
    "gate_up": "mixer.up_proj.weight",
    "down": "mixer.down_proj.weight",
    "mamba.convolution": stored.convolution("mixer.conv1d.weight"),
    "mamba.convolution_bias": "mixer.conv1d.bias",
    "mamba.decay_scale": stored.negative_exponential("mixer.A_log"),
    "mamba.skip": "mixer.D",
    "mamba.norm": "mixer.norm.weight",
    "mamba.out": "mixer.out_proj.weight",
    "router": "mixer.gate.weight",
    "router.preference": "mixer.gate.e_score_correction_bias",
    "experts.gate_up": either("mixer.experts.up_proj", "mixer.experts.*.up_proj.weight"),
    "experts.down": either("mixer.experts.down_proj", "mixer.experts.*.down_proj.weight"),
    "mixture.gate_up": "mixer.shared_experts.up_proj.weight",
    "mixture.down": "mixer.shared_experts.down_proj.weight",
    "latent_in": "mixer.fc1_latent_proj.weight",
    "latent_out": "mixer.fc2_latent_proj.weight",
}


def _checkpoint(settings: Settings) -> Layout:
    kinds, heads = _kinds(settings), settings.count("num_attention_heads")
    activation = common.activation(settings, "mlp_hidden_act", "relu2")
    config = common.read_config(
        settings,
        layers=len(kinds),
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=settings.count("head_dim", 128),
        norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        activation=activation,
        gated=False,
    )
    mamba = _mamba(settings, config.width, config.norm_eps)
    attention, ffn = config.layer_specs[0].parts
    parts = {_MAMBA: mamba, _ATTENTION: attention, _FFN: ffn}
    if _MIXTURE in kinds:
        parts[_MIXTURE] = _read_mixture(settings, config.width, activation)
    layout = Layout(
        config,
        {**_PLACES, **_inward("mixer.in_proj.weight", "mixer.dt_bias", mamba)},
        biased=[site for key, sites in _BIASES.items() if settings.flag(key) for site in sites],
        prefixes=("backbone.", "model."),
        embedding="embeddings.weight",
        final_norm="norm_f.weight",
        unused=(r"^mtp\.",),  # the head that drafts tokens
    )
    if not settings.flag(_given(settings, "mamba_conv_bias", "use_conv_bias"), True):
        zeros = partial(np.zeros, mamba.channels, np.float32)
        layout = layout.with_places({"mamba.convolution_bias": lambda wanted: zeros})
    return _with_one_part_each(layout, (parts[kind] for kind in kinds))


def _given(settings: Settings, *keys: str) -> str:
    """The first of a setting's names that the file has, or else the last."""
    return next(filter(settings.__contains__, keys), keys[-1])


def _kinds(settings: Settings) -> str:
    """A letter for each layer. `num_hidden_layers` has no say."""
    key = _given(settings, "layer_types", "layers_block_type", "hybrid_override_pattern")
    if key == "hybrid_override_pattern":
        letters, known = settings.text(key, "ME*-"), list(_LETTERS)
    else:
        letters = "".join(_WORDS.get(word, "?") for word in settings.several(key, str))
        known = list(_WORDS)
    if not letters or set(letters).difference(_LETTERS):
        raise settings.unsupported(key, f"one of {', '.join(known)} for each layer")
    return letters


def _mamba(settings: Settings, width: int, norm_eps: float) -> MambaSpec:
    if common.activation(settings, "mamba_hidden_act", "silu") != "silu":
        raise settings.unsupported("mamba_hidden_act", "silu")
    least, most = _step_limits(settings)
    return MambaSpec(
        width=width,
        heads=settings.count("mamba_num_heads", 128),
        head_dim=settings.count("mamba_head_dim", 64),
        groups=settings.count(_given(settings, "mamba_n_groups", "n_groups"), 8),
        state_size=settings.count("ssm_state_size", 128),
        taps=settings.count(_given(settings, "mamba_d_conv", "conv_kernel"), 4),
        norm_eps=norm_eps,
        least_step=least,
        most_step=most,
    )


def _step_limits(settings: Settings) -> tuple[float, float]:
    """With 0 for no upper limit. `time_step_min` and `time_step_max` only initialize training."""
    if (key := _given(settings, "mamba_dt_limit", "time_step_limit")) not in settings:
        return 0, 0
    if type(limits := settings.values[key]) is not list or len(limits) != 2:
        raise settings.unsupported(key, "a least and a greatest step")
    each = Settings(
        dict(zip(("least", "greatest"), limits, strict=True)), f"{settings.where}, {key}"
    )
    least = each.number("least", zero=True)
    if limits[1] in (math.inf, {"__float__": "Infinity"}):  # the second is valid JSON
        return least, 0
    if (most := each.number("greatest")) < least:
        raise settings.unsupported(key, "a least and a greatest step")
    return least, most


def _read_mixture(settings: Settings, width: int, activation: str) -> MixtureSpec:
    routing = mixtures.sigmoid_routing(settings, (8, 2))
    expert = NeuronSpec(
        width, settings.count("moe_intermediate_size", 7688), activation, gated=False
    )
    shared = settings.count("moe_shared_expert_intermediate_size", 7688)
    return _mixture(settings, expert, routing, shared, width)


def _gguf(keys: Keys) -> Layout:
    """A layer's kind shows in two lists: Mamba has neither key-value heads nor neurons."""
    layers = from_gguf.count_layers(keys)
    kv_heads, neurons = keys.sizes(KV_HEADS, layers), keys.sizes(NEURONS, layers)
    if keys.count("expert_count", 0, zero=True) and not any(neurons):
        # llama.cpp's converter takes transformers' default experts for those of a dense model.
        raise keys.unsupported(NEURONS, "some layers with experts: use the original weights")
    # Nothing rotates, whatever the converter says of it.
    usual = keys.over({NEURONS: max(1, *neurons), from_gguf.ROTATED: None})
    eps = {"attention.layer_norm_rms_epsilon": keys.values.get("attention.layer_norm_epsilon")}
    layout = from_gguf.base(usual.under(eps), "relu2", gated=False)
    width, (heads, head_dim) = layout.config.width, from_gguf.ssm_heads(keys)
    mamba = MambaSpec(
        width=width,
        heads=heads,
        head_dim=head_dim,
        groups=keys.count("ssm.group_count"),
        state_size=keys.count("ssm.state_size"),
        taps=keys.count("ssm.conv_kernel"),
        norm_eps=layout.config.norm_eps,
    )
    attention, routing = layout.attention, from_gguf.sigmoid_routing(keys)

    def part(layer: int) -> Part:
        if not neurons[layer]:
            return attention if kv_heads[layer] else mamba
        if not routing:
            return FfnSpec(NeuronSpec(width, neurons[layer], "relu2", gated=False))
        expert = NeuronSpec(width, keys.size(f"expert_{NEURONS}"), "relu2", gated=False)
        return _mixture(keys, expert, routing, keys.count(f"expert_shared_{NEURONS}"), width)

    layout = _with_one_part_each(layout, map(part, range(layers))).with_places(_gguf_places(mamba))
    require_decay = partial(from_gguf.require_decay, keys, name="mamba.decay_scale")
    return layout.with_folds(from_gguf.unpair, require_decay)


def _gguf_places(spec: MambaSpec) -> Places:
    def in_rows(name: str, rows: int, wanted: Wanted) -> Read:
        """A vector that has a row for each head, or for each group."""
        return wanted.find(name, (rows, wanted.shape[0] // rows), np.ravel)

    return {
        **_inward("ssm_in.weight", "ssm_dt.bias", spec),
        "ffn_norm": "attn_norm.weight",
        "mamba.convolution": stored.transposed("ssm_conv1d.weight"),
        "mamba.convolution_bias": lambda wanted: replace(wanted, is_optional=True).find(
            "ssm_conv1d.bias"
        ),
        "mamba.decay_scale": partial(in_rows, "ssm_a", spec.heads),
        "mamba.skip": partial(in_rows, "ssm_d", spec.heads),
        "mamba.norm": partial(in_rows, "ssm_norm.weight", spec.groups),
        "mamba.out": "ssm_out.weight",
        "latent_in": "ffn_latent_down.weight",
        "latent_out": "ffn_latent_up.weight",
    }


_DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "eos_token_id": 2,
}
_CHECKS = (only("expert_gating_func", 0, 2),)  # unset, or the sigmoid
_ARCHITECTURES = [
    Architecture("nemotron_h", _gguf),
    Architecture("nemotron_h_moe", _gguf, has_experts=True, has_groups=True, checks=_CHECKS),
]
FAMILIES = {"nemotron_h": Family(_checkpoint, _DEFAULTS, _ARCHITECTURES, has_experts=True)}
