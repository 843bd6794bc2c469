"""Gemma 4's text models. Defaults are those of transformers' config.

Sliding and full layers have heads of different sizes. The last layers may share earlier layers'
keys and values, and each layer may have its own embeddings, or experts beside its FFN.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import cast

import numpy as np

from hotcold.config import ModelConfig
from hotcold.errors import ModelError
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.specs import ExpertsSpec, Routing
from hotcold.parts.ffn import FfnSpec
from hotcold.parts.layer_embedding import LayerEmbeddingSpec
from hotcold.parts.mixture import MixtureSpec
from hotcold.sources import folds
from hotcold.sources.families import common, from_gguf, gemma, rotary
from hotcold.sources.families.common import FULL, SLIDING, Family, only
from hotcold.sources.families.from_gguf import KV_HEADS, NEURONS
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.ranges import float_rows
from hotcold.sources.settings import Settings
from hotcold.sources.shards import FLOATS, Shards
from hotcold.sources.stored import Places, Read, StoredLayer, Wanted

_TABLES = "the per-layer embeddings"


def _gguf_qkv(wanted: Wanted) -> Read:
    """A fused matrix has keys and values even in a layer that shares another's."""
    spec = wanted.layer.part(AttentionSpec)
    if not spec or spec.keys or "attn_qkv.weight" not in wanted.layer:
        return wanted.find(from_gguf.PLACES["qkv"])
    shape = (replace(spec, kv_source=None).sites[0].outputs, *wanted.shape[1:])
    return wanted.find("attn_qkv.weight", shape, lambda rows: rows[: spec.queries])


_PLACES: Places = {
    "router": "router.proj.weight",
    "experts.gate_up": "experts.gate_up_proj",
    "experts.down": "experts.down_proj",
    "shared_output_norm": "post_feedforward_layernorm_1.weight",
    "experts_output_norm": "post_feedforward_layernorm_2.weight",
    "input.gate": "per_layer_input_gate.weight",
    "input.projection": "per_layer_projection.weight",
    "input.norm": "post_per_layer_input_norm.weight",
    "output_scale": "layer_scalar",
}
_GGUF_PLACES: Places = {
    "qkv": _gguf_qkv,
    "mixture.gate_up": from_gguf.PLACES["gate_up"],
    "mixture.down": from_gguf.PLACES["down"],
    "shared_output_norm": "post_ffw_norm_1.weight",
    "experts_output_norm": "post_ffw_norm_2.weight",
    "input.gate": "inp_gate.weight",
    "input.projection": "proj.weight",
    "input.norm": "post_norm.weight",
    "output_scale": "layer_output_scale.weight",
}
# The scales of the router's input and of the experts', each (width,), and of each expert's output.
_SCALES = "router.scale", "pre_feedforward_layernorm_2.weight", "router.per_expert_scale"
_GGUF_SCALES = "ffn_gate_inp.scale", "pre_ffw_norm_2.weight", "ffn_down_exps.scale"
# The modules of the per-layer embeddings: their table, their projection and its norm.
_EMBEDDINGS = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
_GGUF_EMBEDDINGS = "per_layer_token_embd", "per_layer_model_proj", "per_layer_proj_norm"
_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _gemma4(settings: Settings, unified: bool = False) -> Layout:
    """The `unified` models have neither per-layer embeddings nor experts."""
    settings.require("use_bidirectional_attention", "vision")
    layout = gemma.base(settings, qk_norms="head", value_norm=True).with_places(_PLACES)
    sliding = common.typed_layers(settings, layout.layers, SLIDING, lambda i: (i + 1) % 6)
    sliding = [layer for layer in sliding if layer != layout.layers[-1]]  # as transformers insists
    layout = _with_heads(layout, settings, sliding)
    layout = common.windowed(layout, settings.count("sliding_window"), sliding)
    sharing = settings.count("num_kv_shared_layers", 0, zero=True)
    layout = _with_kv_sharing(layout, sliding, sharing, unused=r"\.layers\.({})\.self_attn\.[kv]_")
    if doubled := sharing and settings.flag("use_double_wide_mlp"):
        neurons = 2 * layout.config.ffn_units
        layout = common.with_neurons(layout, layout.layers[-sharing:], count=neurons)
    if not unified and settings.flag("enable_moe_block"):
        if doubled:
            raise settings.unsupported("use_double_wide_mlp", "without experts")
        routing = Routing(settings.count("num_experts"), settings.count("top_k_experts"))
        layout = _with_experts(layout, routing, settings.count("moe_intermediate_size"), _SCALES)
    if not unified and (size := settings.count("hidden_size_per_layer_input", 0, zero=True)):
        layout = _with_embeddings(layout, size, _EMBEDDINGS)
    return layout.with_layers(partial(replace, scaled=True)).with_folds(_unscale_scores)


def _with_heads(layout: Layout, settings: Settings, sliding: list[int]) -> Layout:
    usual, full = layout.attention, [layer for layer in layout.layers if layer not in sliding]
    sizes, rope = _full_sizes(settings, full), settings.section("rope_parameters")
    head_dim = sizes.count("head_dim", usual.head_dim, most=common.LIMITS["head_dim"])
    near = _frequencies(rope.section(SLIDING), usual.head_dim)
    return layout.with_parts(AttentionSpec, sliding, frequencies=near).with_parts(
        AttentionSpec,
        full,
        head_dim=head_dim,
        kv_heads=sizes.count("num_key_value_heads", usual.kv_heads),
        frequencies=_frequencies(rope.section(FULL), head_dim),
        keys_as_values=settings.flag("attention_k_eq_v"),
    )


def _full_sizes(settings: Settings, full: list[int]) -> Settings:
    """The sizes in which the full layers differ, which transformers now saves for each layer."""
    if "per_layer_config" not in settings:
        sizes = {"head_dim": settings.count("global_head_dim", 512)}
        if settings.flag("attention_k_eq_v") and "num_global_key_value_heads" in settings:
            sizes["num_key_value_heads"] = settings.count("num_global_key_value_heads")
        return Settings(sizes, settings.where)
    listed = settings.section("per_layer_config")
    found = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
    last = found.get(str(full[-1]), {})
    expected = {str(layer): last for layer in full if last}
    if found != expected or last.keys() - {"head_dim", "num_key_value_heads"}:
        raise settings.unsupported("per_layer_config", "one shape of heads for all full layers")
    return Settings(last, listed.where)


def _frequencies(rope: Settings, head_dim: int) -> tuple[float, ...]:
    """ "proportional" stops the slowest pairs, and leaves the others' speeds as they were."""
    kind, share = rope.text("rope_type"), rope.number("partial_rotary_factor", 1)
    if kind not in ("default", "proportional"):
        raise rope.unsupported("rope_type", "default, proportional")
    frequencies = rotary.unscaled(rope, rope.number("rope_theta"), head_dim).frequencies
    if kind == "proportional":
        frequencies = frequencies / rope.number("factor", 1)
        frequencies[int(min(share, 1) * head_dim // 2) :] = 0
    return tuple(frequencies.tolist())


def _gguf(keys: Keys) -> Layout:
    """The head size that has no suffix is the full layers', of which the last layer is one."""
    layers = from_gguf.count_layers(keys)
    size = keys.count("attention.key_length_swa", most=common.LIMITS["head_dim"])
    from_gguf.require_head_size(keys, size, *from_gguf.SLIDING_HEAD_SIZES)
    sliding = from_gguf.sliding_layers(keys, layers, period=6)
    if not sliding or layers - 1 in sliding:
        raise keys.unsupported(from_gguf.WINDOW_PATTERN, "some sliding layers, and a full one last")
    full = [layer for layer in range(layers) if layer not in sliding]
    heads = keys.sizes(KV_HEADS, layers, keys.size("attention.head_count"))
    neurons = keys.sizes(NEURONS, layers)
    last = keys.over({KV_HEADS: heads[-1], NEURONS: neurons[-1]})
    layout = gemma.gguf_base(last, qk_norms="head", value_norm=True).with_places(_GGUF_PLACES)
    has_values = _has_values(keys, layout.attention, full[0])
    layout = rotary.rotating(layout, from_gguf.read_rope(keys, layout), full)
    layout = layout.with_parts(AttentionSpec, full, keys_as_values=not has_values)
    near = rotary.unscaled(keys, keys.number("rope.freq_base_swa", 1e4), size).frequencies.tolist()
    shape = {"head_dim": size, "kv_heads": heads[sliding[0]], "frequencies": tuple(near)}
    layout = layout.with_parts(AttentionSpec, sliding, **shape)
    layout = from_gguf.with_window(layout, keys, sliding)
    sharing = keys.count("attention.shared_kv_layers", 0, zero=True)
    layout = _with_kv_sharing(layout, sliding, sharing, unused=r"^blk\.({})\.attn_[kv]")
    # Any other difference between layers shows in the shapes of their tensors.
    layout = common.with_neurons(layout, range(layers - sharing), count=neurons[0])
    if routing := from_gguf.read_routing(keys):
        of_expert = keys.size(f"expert_{NEURONS}", neurons[0])
        layout = _with_experts(layout, routing, of_expert, _GGUF_SCALES)
    if size := keys.count("embedding_length_per_layer_input", 0, zero=True):
        layout = _with_embeddings(layout, size, _GGUF_EMBEDDINGS)
    scaled = [i for i in layout.layers if f"blk.{i}.layer_output_scale.weight" in keys.file]
    return layout.with_layers(partial(replace, scaled=True), scaled).with_folds(_unscale_scores)


def _has_values(keys: Keys, spec: AttentionSpec, layer: int) -> bool:
    if (fused := f"blk.{layer}.attn_qkv.weight") in keys.file:
        return keys.file.matrix(fused).shape[0] > spec.queries + spec.keys
    return f"blk.{layer}.attn_v.weight" in keys.file


def _with_kv_sharing(layout: Layout, sliding: Collection[int], count: int, unused: str) -> Layout:
    """The last layers read the keys and values of the latest layer of their kind before them. Files
    may keep their own weights all the same, which `unused` matches once it has their numbers."""
    first = max(layout.config.layers - count, 0)
    sources, sharing = {i in sliding: i for i in range(first)}, layout.layers[first:]
    if any((layer in sliding) not in sources for layer in sharing):
        raise ModelError(f"{count} layers have no keys and values to share")
    for slides, source in sources.items():
        layers = [layer for layer in sharing if (layer in sliding) == slides]
        layout = layout.with_parts(AttentionSpec, layers, kv_source=source)
    return layout.passing_over(unused.format("|".join(map(str, sharing))))


def _with_experts(layout: Layout, routing: Routing, neurons: int, scales: Sequence[str]) -> Layout:
    """The FFN, the router and the experts each scale the normed residual in their own way. Those
    scales fold into their matrices, and the FFN is then a shared expert."""
    width = layout.config.width

    def mixture(ffn: FfnSpec) -> MixtureSpec:
        experts = ExpertsSpec(replace(ffn.neurons, count=neurons), routing)
        return MixtureSpec(width, experts, ffn.neurons, normed_experts=True, normed_output=True)

    def fold(layer: StoredLayer) -> None:
        sizes = width, width, routing.experts
        of_router, of_inputs, of_outputs = map(layer.vector, scales, sizes)
        of_shared, down = cache(layer.reads["ffn_norm"]), layer.reads["experts.down"]
        layer.change("ffn_norm", np.ones_like)
        layer.change("gate_up", lambda matrix: np.multiply(matrix, of_shared(), out=matrix))
        layer.change("router", lambda matrix: matrix * of_router() * np.float32(width**-0.5))
        layer.change("experts.gate_up", lambda matrix: matrix * of_inputs())
        layer.reads["experts.down"] = lambda number: down(number) * of_outputs()[number]

    return layout.replacing(FfnSpec, mixture).with_folds(fold)


def _with_embeddings(layout: Layout, size: int, modules: Sequence[str]) -> Layout:
    config = layout.config
    part = LayerEmbeddingSpec(config.width, config.vocab_size, size, str(config.activation))
    layout = layout.with_layers(lambda spec: replace(spec, parts=(*spec.parts, part)))
    return layout.with_places({"input.table": partial(_find_table, config, modules)})


def _unscale_scores(layer: StoredLayer) -> None:
    """Its scores are not divided by the root of the head's size."""
    if spec := layer.part(AttentionSpec):
        folds.scale_scores(layer, spec.head_dim**0.5)


def _find_table(config: ModelConfig, modules: Sequence[str], wanted: Wanted) -> Read:
    layer, (_, size), container = wanted.layer, wanted.shape, wanted.layer.container
    table, projection, norm = names = [f"{layer.outer_prefix}{each}.weight" for each in modules]
    shape = config.vocab_size, config.layers * size
    if isinstance(container, Shards):  # read in place, a layer's columns at a time, so not in FP8
        container.expect(table, shape, types=FLOATS)
    container.expect(table, shape)
    container.expect(projection, (config.layers * size, config.width))
    container.expect(norm, (size,))
    return lambda: cast(np.ndarray, _FoldedTable(config, layer, names))


class _FoldedTable:
    """Stands for a layer's float32 (vocabulary, size) table, and computes the rows asked for.

    The model adds a row of a table to a normed projection of the token's embedding. Both depend on
    the token alone, so their sum is computed once, while preparing.
    """

    def __init__(self, config: ModelConfig, layer: StoredLayer, names: Sequence[str]) -> None:
        container, (table, projection, norm) = layer.container, names
        self._norm, self._eps = container.stack(norm), config.norm_eps
        size = len(self._norm)
        self.shape = config.vocab_size, size
        self._table, self._embedding = container.matrix(table), layer.embedding()
        # This layer's columns of the table, and its rows of the projection.
        self._own = slice(layer.index * size, (layer.index + 1) * size)
        self._projection = float_rows(container.matrix(projection), self._own, _TABLES)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, tokens: slice | np.ndarray) -> np.ndarray:
        # The embedding's scale, the root of the width, cancels the projection's.
        x = self._embedding[tokens].astype(np.float32) @ self._projection.T
        x *= self._norm / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + self._eps)
        x += float_rows(self._table, tokens, _TABLES, self._own) * len(self._norm) ** 0.5
        if not np.isfinite(x).all():
            raise ModelError(f"{_TABLES} hold NaN or infinity")
        return np.asarray(x * 0.5**0.5)


_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "rope_parameters": _ROPE,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
_CHECKS = gemma.NO_GAIN, only(from_gguf.SCALING, "none", "linear")
FAMILIES = {
    "gemma4_text": Family(
        _gemma4,
        _DEFAULTS | {"hidden_size_per_layer_input": 256},
        [gemma.architecture("gemma4", _gguf, has_experts=True, checks=_CHECKS)],
        has_experts=True,
        layers_differ=True,
    ),
    "gemma4_unified_text": Family(
        partial(_gemma4, unified=True),
        _DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262144},
        layers_differ=True,
    ),
}
