"""gpt-oss: attention sinks, and experts with biases and a clamped GLU, published in MXFP4."""

from dataclasses import replace
from functools import partial

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.common.specs import CLAMPED_GLU, GLU_LIMIT, GLU_SLOPE
from hotcold.rows.base import GROUP, Rows
from hotcold.rows.published import from_safetensors
from hotcold.sources.families import common, from_gguf, llama, mixtures, rotary
from hotcold.sources.families.common import Architecture, Family
from hotcold.sources.gguf.keys import Keys
from hotcold.sources.layout import Layout
from hotcold.sources.settings import Settings
from hotcold.sources.shards import Shards
from hotcold.sources.stored import EXPERT_SITES, Change, Places, Read, StoredLayer, Wanted


def _experts(name: str, arrange: Change, wanted: Wanted) -> Read:
    """`arrange` puts rows in our order. In floats, a matrix is (inputs, outputs)."""
    layer, shards = wanted.layer, wanted.layer.container
    if wanted.is_bias:
        return wanted.find(f"{name}_bias", change=arrange)
    if f"{name}_blocks" not in layer and f"{name}_scales" not in layer:
        return wanted.find(name, wanted.shape[::-1], lambda matrix: arrange(matrix.T))
    name, (outputs, inputs) = layer.prefix + name, wanted.shape
    if inputs % GROUP:
        raise ModelError(f"{name} cannot be in MXFP4 with {inputs} inputs")
    assert isinstance(shards, Shards)
    groups = (wanted.experts, outputs, inputs // GROUP)
    shapes = {f"{name}_blocks": (*groups, GROUP // 2), f"{name}_scales": groups}
    for part, shape in shapes.items():
        shards.expect(part, shape, types=("uint8",))

    def kept(number: int) -> Rows:
        blocks, scales = (arrange(np.asarray(shards.view(part)[number])) for part in shapes)
        return from_safetensors(blocks, scales, name)

    layer.kept[wanted.name] = kept
    return lambda number: kept(number).decode()


def _gates_first(rows: np.ndarray) -> np.ndarray:
    """In a checkpoint, gates and up projections alternate."""
    return np.concatenate([rows[::2], rows[1::2]])


_PLACES: Places = {
    "sinks": "self_attn.sinks",
    "router": "mlp.router.weight",
    "router.bias": "mlp.router.bias",
    "experts.gate_up": partial(_experts, "mlp.experts.gate_up_proj", _gates_first),
    "experts.down": partial(_experts, "mlp.experts.down_proj", np.asarray),
}


def _gpt_oss(settings: Settings) -> Layout:
    for key, fixed in (("swiglu_limit", GLU_LIMIT), ("swiglu_alpha", GLU_SLOPE)):
        if settings.number(key, fixed) != fixed:
            raise settings.unsupported(key, f"{fixed:g}")
    layout = llama.base(settings, CLAMPED_GLU, biased=["attention_bias"], sinks=True)
    layout = rotary.with_rope(layout, settings).with_places(_PLACES)
    layout = common.with_windows(layout, settings, lambda layer: layer % 2 == 0)
    routing = common.read_routing(settings, mixtures.EITHER_COUNT, (128, 4))
    layout = common.with_experts(layout, routing, router_bias=True)
    return replace(layout, biased=(*layout.biased, *EXPERT_SITES))


def _gguf(keys: Keys) -> Layout:
    def keep_mxfp4(layer: StoredLayer) -> None:
        names = [name for site in EXPERT_SITES for name in layer.names.get(site, ())]
        if {keys.file.matrix(name).kind.name for name in names} == {"MXFP4"}:
            for site in EXPERT_SITES:
                layer.kept[site] = partial(keys.file.stack_kept, layer.names[site])

    keys = keys.under({"rope.scaling.yarn_truncate": False})  # older files leave it unsaid
    layout = from_gguf.base(keys, CLAMPED_GLU, sinks=True)
    layout = from_gguf.with_sliding_layers(layout, keys, period=2)
    layout = from_gguf.with_experts(layout, keys, router_bias=True).with_folds(keep_mxfp4)
    places = from_gguf.POST_ATTENTION_NORM | {"sinks": "attn_sinks.weight"}
    return replace(layout.with_places(places), biased=EXPERT_SITES)


_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "rope_theta": 150_000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
_ARCHITECTURE = Architecture("gpt-oss", _gguf, has_experts=True, pre="gpt-4o")
FAMILIES = {"gpt_oss": Family(_gpt_oss, _DEFAULTS, [_ARCHITECTURE], has_experts=True)}
