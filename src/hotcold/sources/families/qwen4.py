"""Qwen4, dense or with experts, and Qwen3.8-Flash-Next, whose type is `qwen4_exp`. They are Qwen3.5
with hyper-connections, an index in each attention, and in a mixture any n-gram embeddings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.specs import IndexSpec
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.hyper import LAST, HyperSpec
from hotcold.sources.families import common, mixtures, qwen3_5, qwen4_ngrams
from hotcold.sources.families.common import Family
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings
from hotcold.sources.stored import Place, Places, Read, StoredLayer, Wanted, outside

_MOST_STREAMS, _MOST_OF_INDEX = 64, 1 << 20
# What the files call each connection.
_MODULES = {
    "attention_norm": "attn_hyper_connection.",
    "ffn_norm": "mlp_hyper_connection.",
    LAST: "hyper_connection_mixer.",
}
_GGUF_MODULES = {"attention_norm": "hc_attn_", "ffn_norm": "hc_ffn_", LAST: "output_hc_"}
# By what follows a connection's name in ours.
_TENSORS = {
    "": "hc_norm.weight",
    ".down": "input_mix_weight_down.weight",
    ".up": "input_mix_weight_up.weight",
    ".strengths": "block_inject_weight.weight",
}
_GGUF_TENSORS = {
    "": "norm.weight",
    ".down": "down.weight",
    ".up": "up.weight",
    ".strengths": "inject.weight",
}
_INDEX_PLACES: Places = {
    "index.projection": "self_attn.indexer.index_qk_proj.weight",
    "index.query_norm": "self_attn.indexer.q_layernorm.weight",
    "index.key_norm": "self_attn.indexer.k_layernorm.weight",
}
_INDEX_KEYS = "indexer_n_heads", "indexer_head_dim", "indexer_budget", "indexer_compress_ratio"
_GROUPS = "attention.compress_ratios"
_GGUF_INDEX_KEYS = (
    *(f"attention.indexer.{k}" for k in ("head_count", "key_length", "top_k")),
    _GROUPS,
)


def _describe(settings: Settings, has_experts: bool = True) -> Layout:
    kinds = settings.several("layer_types", str)
    usual = [common.FULL if kind == "indexed_attention" else kind for kind in kinds]
    layout = qwen3_5.dense(settings.over({"layer_types": usual}))
    if (gates := settings.text("output_gate_type", "silu")) not in ("silu", "sigmoid"):
        raise settings.unsupported("output_gate_type", "silu, sigmoid")
    layout = layout.with_parts(DeltaSpec, sigmoid_gates=gates == "sigmoid")
    if settings.count("indexer_kv_heads") != 1:
        raise settings.unsupported("indexer_kv_heads", "1")
    layout = _indexed(layout, settings, _INDEX_KEYS).with_places(_INDEX_PLACES)
    if has_experts:
        renormalize = settings.flag("norm_topk_prob")
        layout = common.with_experts(
            layout.with_places(mixtures.QWEN_PLACES),
            common.read_routing(settings, ("num_experts",), (512, 10), renormalize=renormalize),
            neurons=settings.count("moe_intermediate_size"),
            shared=settings.count("shared_expert_intermediate_size"),
            shared_gate=True,
        )
    streams = _read_streams(settings, "hc_count")
    layout = _connected(layout, streams, settings.count("hc_lowrank"), _places(_MODULES, _TENSORS))
    return qwen4_ngrams.with_ngrams(layout, settings, streams) if has_experts else layout


def _gguf(keys: Keys) -> Layout:
    """No key names the gates' activation, and with transformers 5.27 the converter writes 0 for
    the size of an index's groups. Both are then the published model's."""
    layout = qwen3_5.read_gguf(keys).with_parts(DeltaSpec, sigmoid_gates=True)
    groups = keys.sizes(_GROUPS, layout.config.layers)
    sizes = {groups[index] for index, spec in enumerate(layout.config.layer_specs) if spec.kv}
    if len(sizes) > 1:
        raise keys.unsupported(_GROUPS, "the same in all layers with attention")
    group = max(sizes, default=0) or _INDEX["indexer_compress_ratio"]
    layout = _indexed(layout, keys.over({_GROUPS: group}), _GGUF_INDEX_KEYS)
    layout = layout.with_places(_GGUF_INDEX_PLACES)

    streams = _read_streams(keys, "hyper_connection.count")
    rank, places = keys.count("hyper_connection.low_rank"), _places(_GGUF_MODULES, _GGUF_TENSORS)
    for name in ("attention_norm", "ffn_norm"):
        merged = partial(_share_of, f"{_GGUF_MODULES[name]}down_inject.weight", rank + streams)
        for ending, rows in ((".down", slice(rank)), (".strengths", slice(rank, None))):
            places[name + ending] = merged(rows, otherwise=places[name + ending])
    return qwen4_ngrams.with_ngrams_gguf(_connected(layout, streams, rank, places), keys, streams)


def _indexed(layout: Layout, settings: Settings, keys: Sequence[str]) -> Layout:
    """`keys` give the fields of an `IndexSpec`."""
    heads, size, budget, group = (settings.count(key, most=_MOST_OF_INDEX) for key in keys)
    if budget % group:
        raise settings.unsupported(keys[2], f"a multiple of {keys[3]}")

    def indexed(attention: AttentionSpec) -> AttentionSpec:
        if size < (rotated := 2 * attention.rotating_pairs):
            raise settings.unsupported(keys[1], f"the {rotated} dimensions that rotate, or more")
        return replace(attention, index=IndexSpec(heads, size, budget, group))

    return layout.replacing(AttentionSpec, indexed)


def _gguf_projection(wanted: Wanted) -> Read:
    attention = wanted.layer.part(AttentionSpec)
    assert attention and attention.index
    shares = attention.index.queries, attention.index.head_dim
    return replace(wanted, shares=shares).find(("indexer.q_proj.weight", "indexer.k_proj.weight"))


_GGUF_INDEX_PLACES: Places = {
    "index.projection": _gguf_projection,
    "index.query_norm": "indexer.q_norm.weight",
    "index.key_norm": "indexer.k_norm.weight",
}


def _read_streams(settings: Settings, key: str) -> int:
    if (streams := settings.count(key, most=_MOST_STREAMS)) < 2:
        raise settings.unsupported(key, f"2 to {_MOST_STREAMS}")
    return streams


def _connected(layout: Layout, streams: int, rank: int, places: Places) -> Layout:
    """The last connection takes the place of the final norm."""
    specs = []
    for index, spec in enumerate(layout.config.layer_specs):
        connects = tuple(str(part.input_norm) for part in spec.parts)
        is_last = index == layout.config.layers - 1
        hyper = HyperSpec(layout.config.width, streams, rank, connects, merges=is_last)
        specs.append(LayerSpec((*spec.parts, hyper)))

    def divide(layer: StoredLayer) -> None:
        for name in _MODULES:
            layer.scale(f"{name}.down", 1 / streams)
            layer.scale(f"{name}.strengths", 1 / streams)

    layout = layout.with_config(layer_specs=tuple(specs)).with_places(places).with_folds(divide)
    return replace(layout, final_norm=None)


def _places(modules: Mapping[str, str], tensors: Mapping[str, str]) -> dict[str, Place]:
    return {
        name + ending: outside(module + tensor) if name == LAST else module + tensor
        for name, module in modules.items()
        for ending, tensor in tensors.items()
    }


def _share_of(name: str, count: int, rows: slice, otherwise: Place) -> Callable[[Wanted], Read]:
    """Some of the `count` rows of a tensor, if the file has that one."""

    def find(wanted: Wanted) -> Read:
        if name not in wanted.layer:
            return wanted.find(otherwise)
        return wanted.find(name, (count, *wanted.shape[1:]), lambda array: array[rows])

    return find


_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "intermediate_size": 12288,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
    "hc_count": 4,
    "hc_lowrank": 320,
}
_INDEX = {
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_QWEN4_EXP = replace(qwen3_5.QWEN35_MOE, name="qwen4exp", describe=_gguf)
FAMILIES = {
    "qwen4_exp_text": Family(_describe, _DEFAULTS, [_QWEN4_EXP], has_experts=True),
    "qwen4_moe_text": Family(
        _describe, _DEFAULTS | _INDEX | {"indexer_n_heads": 4}, has_experts=True
    ),
    "qwen4_text": Family(
        partial(_describe, has_experts=False), _DEFAULTS | _INDEX | {"indexer_n_heads": 16}
    ),
}
