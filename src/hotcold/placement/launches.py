"""How many operations a decoded token queues on a GPU. Each takes time, however little it reads.

`tests/gpu/test_gpu_operations.py` holds these counts to what the engine does.
"""

from hotcold.config import ModelConfig
from hotcold.formats.rows import Rows
from hotcold.layer_spec import ExpertsSpec
from hotcold.placement.demand import LayerDemand

SITE = 2  # the sums of its rows in parts, and their total
EXCHANGE = 3  # a vector to the CPU, its sum back, and adding that
STEP = 12  # copies in and out, and the rotary angles
_NORM, _ATTENTION = 1, 2


def head(rows: Rows) -> int:
    return _NORM + _dot(rows)


def resident(config: ModelConfig, layer: LayerDemand, dense: bool = False) -> int:
    """Of a layer on the GPU, apart from its units. A dense one has no use for its predictor."""
    norms = 2 * _NORM + (_NORM + 1) * len(layer.weights.more_norms)  # each is stored or added
    count = norms + _ATTENTION + SITE * len(layer.attention)
    if config.block == "post_norm":
        count += 2  # the norms replace the residual
    if layer.predictor and not dense:
        count += 2 * SITE + 1
    if isinstance(ffn := layer.spec.ffn, ExpertsSpec):
        count += 2 * len(layer.router) + bool(ffn.shared) + ffn.shared_gate
    return count


def units(layer: LayerDemand, hot: int) -> int:
    """Of its FFN, with this many neurons or experts on the GPU."""
    count, neurons = 0, layer.weights.neurons
    if hot < len(layer.fired):  # the picks or the active neurons cross too
        count += EXCHANGE + bool(layer.routed or layer.predictor)
    if not hot:
        return count
    if not neurons:
        return count + 2 * SITE + layer.routed  # the picks' results are added up
    looked_up = bool(layer.predictor) and hot < len(layer.fired)
    count += looked_up + _dot(neurons.gate.rows) + SITE
    return count + (1 + _dot(neurons.up.rows) if neurons.up else 0)


def dense_ffn(layer: LayerDemand) -> int:
    return 2 * SITE + layer.routed


def _dot(rows: Rows) -> int:
    return 2 if rows.format == "rotated" else 1
