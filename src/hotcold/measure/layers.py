"""`inspect`: each layer's sparsity, skew and predictor, as stored in a packed file."""

from dataclasses import dataclass

import numpy as np

from hotcold.formats.manifest import Prediction
from hotcold.formats.packed import PackedFile
from hotcold.offline.profiling.skew import skew
from hotcold.parts.common.weights import LayerWeights


@dataclass(frozen=True)
class LayerReport:
    """None stands for what the layer lacks, or what was not measured."""

    sparsity: float | None  # the share of neurons that do not fire for a token, or of experts
    skew: float | None  # the share of neurons that gives 80% of firings, or of experts and picks
    selector: str  # "threshold", "predictor", "exact gate" or "router"
    predictor_width: int | None
    predictor_bytes: int | None
    accuracy: float | None
    accuracy_never_firing: float | None
    recall: float | None
    precision: float | None
    predicted: float | None  # the share of neurons
    hot_bytes: int  # the VRAM that 16-bit copies take beyond the rows that they replace
    expert_bytes: int | None  # of one expert's rows
    unreached_experts: int | None  # those that calibration never picked


def profiles(packed: PackedFile) -> dict[int, np.ndarray]:
    """The counts of each profiled layer's own units. In a mixture, only experts are profiled."""
    config = packed.config
    return {
        index: layer.counts[: spec.units]
        for index, (spec, layer) in enumerate(zip(config.layer_specs, packed.layers(), strict=True))
        if layer.counts is not None and (spec.experts if config.routed else spec.neurons)
    }


def layer_reports(packed: PackedFile) -> list[LayerReport]:
    manifest, counts = packed.manifest, profiles(packed)
    predictions = manifest.predictions or (None,) * packed.config.layers
    return [
        _report(layer, counts.get(index), predictions[index], manifest.profiled_tokens)
        for index, layer in enumerate(packed.layers())
    ]


def _report(
    layer: LayerWeights, counts: np.ndarray | None, found: Prediction | None, tokens: int
) -> LayerReport:
    experts, predictor = layer.experts, layer.neurons.predictor if layer.neurons else None
    return LayerReport(
        sparsity=1 - float(counts.mean()) / tokens if counts is not None and tokens else None,
        skew=None if counts is None else skew(counts),
        selector=_selector(layer),
        predictor_width=predictor.width if predictor else None,
        predictor_bytes=predictor.nbytes if predictor else None,
        accuracy=found.accuracy if found else None,
        accuracy_never_firing=1 - found.fired if found else None,
        recall=found.recall if found else None,
        precision=found.precision if found else None,
        predicted=found.predicted if found else None,
        hot_bytes=_hot_bytes(layer),
        expert_bytes=sum(site.rows.nbytes for site in experts.each[0]) if experts else None,
        unreached_experts=int(np.sum(counts == 0)) if experts and counts is not None else None,
    )


def _selector(layer: LayerWeights) -> str:
    if layer.experts:
        return "router"
    if layer.neurons:
        return "predictor" if layer.neurons.predictor else "exact gate"
    return "threshold"


def _hot_bytes(layer: LayerWeights) -> int:
    if not (layer.neurons and (hot := layer.neurons.hot)):
        return 0
    up, total = layer.neurons.up, 0
    cold = layer.neurons.gate.rows, up and up.rows, layer.sites["down"].rows
    for exact, rows in zip((hot.gate, hot.up, hot.down), cold, strict=True):
        if exact and rows:
            total += exact.nbytes - int(rows.row_bytes()[hot.neurons].sum())
    return total
