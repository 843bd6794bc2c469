"""What rounding and skipping cost in KL at each site, from one pass forwards and one back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from hotcold.backends.reference import ReferenceBackend
from hotcold.backends.reference_gradients import SiteFlow, Tape, capped, through_norm
from hotcold.config import ModelConfig
from hotcold.model.layer import Layer
from hotcold.offline.profiling.layerwise import States
from hotcold.offline.profiling.profile import centres
from hotcold.offline.quality.score import log_softmax
from hotcold.offline.text.corpus import Window
from hotcold.parts.common.weights import LayerWeights, OuterWeights
from hotcold.rows.hadamard import block_sizes
from hotcold.sources.protocol import SourceModel

QUANTILES = np.linspace(0, 0.99, 100)
_WINDOWS, _LENGTH = 16, 192  # at most; every layer's input is kept for the way back
_STRIDE = 4  # between the tokens that find a centre
_ROUNDING = 0.0115  # the squared error of 4 bits, for values of RMS 1


class Sensitivity(NamedTuple):
    """Costs are in nats a token."""

    sizes: np.ndarray  # (outputs,): of each column's rounding error, as `quantized_rows` takes them
    rounding: np.ndarray  # (inputs,): the cost of giving each row 4 bits
    skipping: np.ndarray  # the cost of skipping one more row, at each share in QUANTILES


Survey = dict[tuple[int, str], Sensitivity]  # by layer and site


def survey(model: SourceModel, windows: Sequence[Window], advance: Callable[[], None]) -> Survey:
    """Empty if the model overflows. `advance` is called twice for each layer."""
    config = model.config
    chosen = np.unique(np.arange(_WINDOWS) * len(windows) // _WINDOWS)
    states = States(config, model.outer(), [windows[i][:_LENGTH] for i in chosen])
    entering, found = [], Survey()
    for index in range(config.layers):
        entering.append(states.hidden.astype(bfloat16))
        states.advance(Layer(ReferenceBackend(), config, index, model.weights(index)))
        advance()

    def visit(index: int, weights: LayerWeights, name: str, flow: SiteFlow) -> None:
        matrix, rectified = weights.sites[name].rows.decode(), config.rectified and name == "down"
        found[index, name] = measure(matrix, flow, states.positions > 0, rectified)

    gradient = through_head(config, model.outer(), states.hidden, np.random.default_rng(0))
    for index in reversed(range(config.layers)):
        states.hidden, weights = entering.pop().astype(np.float32), model.weights(index)
        spec, visitor = config.layer_specs[index], partial(visit, index, weights)
        tape = Tape(spec, weights, config.norm_eps, visitor)
        states.advance(Layer(tape, config, index, weights), tokens=len(states.hidden))
        gradient = tape.backward(gradient)
        del weights, visitor, tape  # before the next layer is read
        advance()
    sound = all(np.isfinite(part).all() for site in found.values() for part in site)
    return found if sound else {}


def through_head(
    config: ModelConfig, outer: OuterWeights, hidden: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """A random gradient whose covariance is the Fisher information of each token's prediction.

    So half the mean square of its product with a small change is the KL that the change causes.
    """
    head, norm, eps = outer.head.decode(), outer.final_norm, config.norm_eps
    x = ReferenceBackend().norm(hidden, norm, eps) if norm else hidden
    dx = np.empty_like(x)
    for first in range(0, len(x), 128):
        logits, slopes = capped(x[first : first + 128] @ head.T, config.logit_cap)
        probs = np.exp(log_softmax(logits))
        # Random signs on every token vary far less than one sampled successor would.
        noise = np.sqrt(probs) * (2 * random.integers(0, 2, probs.shape, np.int8) - 1)
        noise -= probs * noise.sum(axis=1, keepdims=True)
        dx[first : first + 128] = (noise * slopes) @ head
    return through_norm(norm, eps, hidden, dx) if norm else dx


def measure(
    matrix: np.ndarray, flow: SiteFlow, later: np.ndarray, rectified: bool = False
) -> Sensitivity:
    """`later` flags the tokens that may skip. A first token's rounding matters to all the rest,
    so its huge inputs count, but each token counts by its own gradient."""
    squares, (tokens, length) = flow.x - centres(flow.x[::_STRIDE], rectified), flow.dy.shape
    squares *= squares
    moves = flow.dy * flow.dy
    matrix = matrix * matrix
    row_squares = matrix.sum(axis=1)
    felt = squares @ row_squares @ moves
    variances = _balanced(matrix.mean(axis=0), felt)
    inverse = np.divide(1, variances, out=np.zeros_like(variances), where=variances > 0)
    errors = _ROUNDING * (matrix @ inverse) / length
    rounding = moves @ variances @ squares * errors / tokens / 2

    # A skipped input costs (x * dx)^2 / 2, which is on average in proportion to its squared score.
    scores = squares * row_squares
    sample = np.sort(scores[np.flatnonzero(later)[:: max(1, tokens // 128)]], axis=None)
    quantiles = sample[(QUANTILES * len(sample)).astype(int)]
    typical = np.median(quantiles[quantiles > 0]) if quantiles.any() else 0
    squares *= (scores <= typical) & later[:, None]
    costs = np.einsum("tr,tr,tr->", squares, flow.dx, flow.dx) / 2
    rate = costs / max((squares @ row_squares).sum(), 1e-30)
    return Sensitivity(np.sqrt(variances), rounding, rate * quantiles)


def _balanced(squares: np.ndarray, felt: np.ndarray) -> np.ndarray:
    """The variance of each column's error that costs least, from its mean square and sensitivity.

    A row has one scale, so error moves only within a block of the transform.
    """
    variances = squares.copy()
    for block in np.split(np.arange(len(felt)), np.cumsum(block_sizes(len(felt)))[:-1]):
        if (typical := np.median(felt[block])) > 0 and squares[block].any():
            weights = np.sqrt(1 + felt[block] / typical)  # none near 0: other text will need it
            sizes = np.sqrt(squares[block])
            variances[block] = sizes / weights * np.mean(sizes * weights)
    return variances
