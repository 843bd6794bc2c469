"""How many operations a decoded token queues on a GPU. Each takes time, however little it reads.

`tests/gpu/test_gpu_operations.py` holds these counts to what the engine does.
"""

from hotcold.placement.demand import LayerDemand, Reads
from hotcold.rows.base import Rows

STEP = 7  # copies of the hidden state, of five tables, and of the results
_SITE = 2  # the sums of its rows in parts, and their total
_EXCHANGE = 3  # a vector to the CPU, its sum back, and adding that
_RULING_OUT = 8  # a predictor's ReLU, comparing its scores, and counting what they rule out


def head(reads: Reads) -> int:
    """With its norm, and copies of the number of tokens, the hidden state and the logits."""
    count = 4 + sum(_dot(read.rows) if read.operator == "dot" else _SITE for read in reads)
    return count + 1 if len(reads) > 1 else count  # any directions are subtracted


def resident(layer: LayerDemand) -> int:
    """Of a layer on the GPU, apart from its units."""
    count = _SITE * len(layer.fixed + layer.predictor) + (_RULING_OUT if layer.predictor else 0)
    for part in layer.spec.parts:
        count += part.gpu_launches
        if part.input_norm:  # a norm that comes afterwards is copied over the residual
            count += 2 if layer.spec.block == "post_norm" else 1
        if part.output_norm:  # its result is then added
            count += 2
    if layer.spec.streams > 1:  # no norm judges whether a token may skip these sites' rows
        count += sum(site.normed for site in layer.spec.fixed_sites)
    return count + 1 if layer.spec.scaled else count


def units(layer: LayerDemand, hot: int) -> int:
    """Of its neurons or experts, with this many on the GPU."""
    count = 0
    if hot < layer.spec.units:  # any picks or active neurons cross too
        count += _EXCHANGE + 1 if layer.spec.experts or layer.predictor else _EXCHANGE
    if not layer.by_neuron:
        judges = 1 if layer.spec.neurons and layer.spec.streams > 1 else 0
        return count + 2 * _SITE + judges if hot else count
    count += 2  # the bias starts a sum, which is then added to the residual
    if not hot:
        return count
    # One more for each projection: to find the neurons that need the next, or for the activation.
    count += _SITE + sum(1 + _dot(read.rows) for read in layer.units if read.operator == "dot")
    return count + 1 if layer.predictor else count


def _dot(rows: Rows) -> int:
    return 2 if rows.transformed else 1
