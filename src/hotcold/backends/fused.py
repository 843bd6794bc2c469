"""The usual kinds of layer, as the CPU's one native call for whole layers takes them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.parts.attention import Attention
from hotcold.parts.common.experts import HostExperts
from hotcold.parts.common.layer import LayerSpec
from hotcold.parts.common.neurons import ThresholdNeurons
from hotcold.parts.common.part import LoadedPart
from hotcold.parts.common.weights import LayerWeights
from hotcold.parts.mixture import Mixture

FUSED_TOKENS = 32  # the most that `decode` takes: kMostFusedTokens in csrc/bindings.cpp


class FusedLayer(NamedTuple):
    native: _native.Layer
    picks: np.ndarray  # (1, picks) int32: each call leaves its first token's experts here


def fuse(
    cpu: CpuBackend, spec: LayerSpec, parts: Sequence[LoadedPart], weights: LayerWeights, eps: float
) -> FusedLayer | None:
    """For attention followed by a thresholded FFN or by experts in RAM. Otherwise None."""
    usual = all(part.native and not part.output_norm for part in spec.parts)
    if not usual or spec.block != "serial" or spec.scaled:
        return None
    router = experts = None
    match parts:
        case [Attention() as attention, ThresholdNeurons() as ffn]:
            sites, neurons = attention.sites + ffn.sites, ffn.spec
            cutoffs = [site.cutoff for site in sites]
        case [Attention() as attention, Mixture(routed=HostExperts() as routed) as mixture] if (
            spec.experts and isinstance(routed.handle, _native.Experts)
        ):
            sites, neurons = attention.sites, spec.experts.expert
            cutoffs = [*(site.cutoff for site in sites), *routed.cutoffs]
            router, experts = mixture.router.native, routed.handle
        case _:
            return None
    before = [weights.norms[part.input_norm] for part in spec.parts if part.input_norm]
    picks = np.zeros((1, spec.experts.routing.picks if spec.experts else 0), np.int32)
    native = _native.Layer(
        norms=[*before, *attention.norms.values()],
        eps=eps,
        sites=[site.handle.native for site in sites],
        cutoffs=cutoffs,
        frequencies=attention.spec.frequency_array,
        keys=attention.spec.kv_heads,
        window=attention.spec.window,
        cap=attention.spec.cap,
        activation=neurons.activation,
        threshold=neurons.relu_threshold,
        router=router,
        experts=experts,
        picked=picks if router else None,
        growth=(attention.spec.growth, attention.spec.growth_span),
        sinks=attention.sinks,
    )
    return FusedLayer(native, picks)
