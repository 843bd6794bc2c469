"""gpt-oss: attention sinks, and experts with biases and a clamped GLU, published in MXFP4."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from hotcold.errors import ModelError
from hotcold.parts.common.specs import CLAMPED_GLU, GLU_LIMIT, GLU_SLOPE
from hotcold.rows.base import GROUP
from hotcold.rows.plain import Plain
from hotcold.rows.published import from_safetensors
from hotcold.sources.experts import BiasedMatrix, RoutedLayer, biased_experts, plain_router
from hotcold.sources.families import common, llama, mixtures, rotary
from hotcold.sources.families.common import Family
from hotcold.sources.flat import Experts, Mixture
from hotcold.sources.layout import ExpertNames, Fold, Layout, Parts
from hotcold.sources.settings import Settings

_MLP = f"{llama.LAYER}.mlp"
_FLOATS = ExpertNames(
    f"{_MLP}.router.weight", (f"{_MLP}.experts.gate_up_proj",), f"{_MLP}.experts.down_proj"
)
_BLOCKS = ExpertNames(_FLOATS.router, (f"{_FLOATS.gate_up[0]}_blocks",), f"{_FLOATS.down}_blocks")


class _Routed(RoutedLayer):
    """Gates and up projections alternate. In floats, a matrix is (inputs, outputs)."""

    def check(self) -> None:
        for parts in self._tensors(self.names):
            packed = next(iter(parts)).endswith("_blocks")
            self._shards.expect(parts, ("uint8",)) if packed else self._shards.expect(parts)

    def read(self, folds: Sequence[Fold], layer: int) -> Experts:
        router = self._full_name(_FLOATS.router)
        stack, neurons = self._shards.stack, self._spec.expert.neurons
        apart = np.arange(2 * neurons).reshape(neurons, 2).T.ravel()
        return biased_experts(
            plain_router(stack(router), bias=stack(router.removesuffix("weight") + "bias")),
            self._reader(_FLOATS.gate_up[0], apart),
            self._reader(_FLOATS.down, slice(None)),
            is_kept=self.names is _BLOCKS,
        )

    def _reader(self, name: str, rows: np.ndarray | slice) -> Callable[[int], BiasedMatrix]:
        name, shards = self._full_name(name), self._shards

        def read(number: int) -> BiasedMatrix:
            bias = shards.stack(f"{name}_bias", index=number)[rows]
            if self.names is _FLOATS:
                return Plain(shards.stack(name, index=number).T[rows]), bias
            blocks, scales = (shards.view(f"{name}_{n}")[number] for n in ("blocks", "scales"))
            return from_safetensors(blocks[rows], scales[rows], name), bias

        return read

    def _tensors(self, names: ExpertNames) -> Iterator[Parts]:
        count, width = self._spec.routing.experts, self._spec.expert.width
        router = self._full_name(names.router)
        yield {router: (count, width), router.removesuffix("weight") + "bias": (count,)}
        for name, site in zip(
            (*_FLOATS.gate_up, _FLOATS.down), self._spec.expert.sites, strict=True
        ):
            name, groups = self._full_name(name), (count, site.outputs, -(-site.inputs // GROUP))
            yield {f"{name}_bias": (count, site.outputs)}
            if names is _FLOATS:
                yield {name: (count, site.inputs, site.outputs)}
            elif site.inputs % GROUP == 0:
                yield {f"{name}_blocks": (*groups, GROUP // 2), f"{name}_scales": groups}
            elif f"{name}_blocks" in self._shards:
                raise ModelError(f"{name} cannot be in MXFP4 with {site.inputs} inputs")


def _gpt_oss(settings: Settings) -> Layout:
    for key, fixed in (("swiglu_limit", GLU_LIMIT), ("swiglu_alpha", GLU_SLOPE)):
        if settings.number(key, fixed) != fixed:
            raise settings.unsupported(key, f"{fixed:g}")
    layout = llama.base(settings, CLAMPED_GLU, biased=["attention_bias"])
    layout = rotary.with_rope(layout, settings)
    layout = common.with_windows(layout, settings, lambda layer: layer % 2 == 0)
    sinks: Parts = {f"{llama.LAYER}.self_attn.sinks": (layout.config.heads,)}
    layout = replace(layout, layer=layout.layer | {"sinks": sinks}, routed=_Routed)
    routing = mixtures.read_routing(settings, mixtures.EITHER_COUNT, (128, 4))
    mixture = Mixture(routing, layout.config.ffn_width)
    return mixtures.with_experts(layout, settings, mixture, (_BLOCKS, _FLOATS))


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
FAMILIES = {"gpt_oss": Family(_gpt_oss, _DEFAULTS, has_experts=True)}
