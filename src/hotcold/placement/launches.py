"""How many operations a decoded token queues on a GPU. Each takes time, however little it reads.

`tests/gpu/test_gpu_operations.py` holds these counts to what the engine does.
"""

from hotcold.config import ModelConfig
from hotcold.parts.attention import AttentionSpec
from hotcold.parts.common.specs import ExpertsSpec
from hotcold.parts.common.weights import OUTPUT_NORMS
from hotcold.placement.demand import LayerDemand
from hotcold.rows.base import Rows

SITE = 2  # the sums of its rows in parts, and their total
EXCHANGE = 3  # a vector to the CPU, its sum back, and adding that
STEP = 7  # copies of the hidden state, of five tables, and of the results
_NORM = 1
_RULING_OUT = 8  # a predictor's ReLU, comparing its scores, and counting what they rule out
_MIXING = 2  # attention's splits and their total, or a DeltaNet's convolution and its recurrence


def head(rows: Rows) -> int:
    return _NORM + _dot(rows)


def resident(config: ModelConfig, layer: LayerDemand, dense: bool = False) -> int:
    """Of a layer on the GPU, apart from its units. A dense one has no use for its predictor."""
    weights, mixer = layer.weights, layer.spec.mixer
    count = 2 * _NORM + _MIXING + SITE * len(layer.attention) + _NORM * len(weights.more_norms)
    count += sum(name in weights.more_norms for name in OUTPUT_NORMS)  # which are then added
    if not isinstance(mixer, AttentionSpec):
        count += 1  # its rates
    else:
        count += mixer.gated + (mixer.lender is None) * (
            mixer.value_norm + 2 * mixer.keys_as_values
        )
    count += 5 * bool(weights.layer_input) + (weights.output_scale is not None)
    if config.block == "post_norm":
        count += 2  # the norms replace the residual
    if layer.predictor and not dense:
        count += 2 * SITE + _RULING_OUT
    if isinstance(ffn := layer.spec.ffn, ExpertsSpec):
        count += 2 * len(layer.router) + bool(ffn.shared) + ffn.shared_gate
    return count


def units(layer: LayerDemand, hot: int) -> int:
    """Of its FFN, with this many neurons or experts on the GPU."""
    count, neurons = 0, layer.weights.neurons
    if hot < len(layer.fired):  # the picks or the active neurons cross too
        count += EXCHANGE + bool(layer.routed or layer.predictor)
    if not neurons:
        return count + 2 * SITE * bool(hot)
    count += 2  # the bias starts a sum, which is then added to the residual
    if not hot:
        return count
    count += bool(layer.predictor) + _dot(neurons.gate.rows) + 1 + SITE
    return count + (1 + _dot(neurons.up.rows) if neurons.up else 0)


def dense_ffn(layer: LayerDemand) -> int:
    return 2 * SITE


def _dot(rows: Rows) -> int:
    return 2 if rows.transformed else 1
