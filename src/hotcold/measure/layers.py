"""`inspect`: each layer's sparsity, skew and predictor, as stored in a packed file."""

from dataclasses import dataclass

import numpy as np

from hotcold.formats.manifest import Prediction
from hotcold.formats.packed import PackedFile
from hotcold.formats.weights import LayerWeights
from hotcold.offline.profiling.skew import skew


@dataclass(frozen=True)
class LayerReport:
    """None stands for what the layer lacks, or what was not measured."""

    sparsity: float | None  # the share of neurons that do not fire for a token
    skew: float | None  # the share of neurons that gives 80% of firings
    selector: str  # "threshold", "predictor" or "exact gate"
    predictor_width: int | None
    predictor_bytes: int | None
    accuracy: float | None
    accuracy_never_firing: float | None
    recall: float | None
    precision: float | None
    predicted: float | None  # the share of neurons
    hot_bytes: int  # the VRAM that 16-bit copies take beyond the rows that they replace


def layer_reports(packed: PackedFile) -> list[LayerReport]:
    manifest = packed.manifest
    predictions = manifest.predictions or (None,) * packed.config.layers
    pairs = zip(packed.layers(), predictions, strict=True)
    return [_report(layer, prediction, manifest.profiled_tokens) for layer, prediction in pairs]


def _report(layer: LayerWeights, found: Prediction | None, tokens: int) -> LayerReport:
    counts, predictor = layer.counts, layer.neurons.predictor if layer.neurons else None
    return LayerReport(
        sparsity=1 - float(counts.mean()) / tokens if counts is not None and tokens else None,
        skew=None if counts is None else skew(counts),
        selector="predictor" if predictor else "exact gate" if layer.neurons else "threshold",
        predictor_width=predictor.width if predictor else None,
        predictor_bytes=predictor.nbytes if predictor else None,
        accuracy=found.accuracy if found else None,
        accuracy_never_firing=1 - found.fired if found else None,
        recall=found.recall if found else None,
        precision=found.precision if found else None,
        predicted=found.predicted if found else None,
        hot_bytes=_hot_bytes(layer),
    )


def _hot_bytes(layer: LayerWeights) -> int:
    if not (layer.neurons and (hot := layer.neurons.hot)):
        return 0
    up, total = layer.neurons.up, 0
    cold = layer.neurons.gate.rows, up and up.rows, layer.sites["down"].rows
    for exact, rows in zip((hot.gate, hot.up, hot.down), cold, strict=True):
        if exact and rows:
            replaced = len(hot.neurons) + int(np.count_nonzero(hot.neurons < rows.wide))
            total += exact.data.nbytes - replaced * rows.data.shape[1]
    return total
