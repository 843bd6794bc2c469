"""What a predictor is fitted to, and what comes out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotcold.backends.reference import ReferenceBackend
from hotcold.parts.common.specs import NeuronSpec
from hotcold.parts.common.weights import SETTINGS, Predictor, Site

_CHUNK = 1 << 23  # tokens times neurons at a time


@dataclass(frozen=True, eq=False)
class Problem:
    """One FFN, with samples of its input."""

    spec: NeuronSpec
    weight: np.ndarray  # (rows, width): the gates, then any up projections
    bias: np.ndarray
    down_norms: np.ndarray  # (neurons,): the length of each neuron's row of down
    train: np.ndarray  # (tokens, width): the FFN's inputs, after its norm
    held_out: np.ndarray  # other documents' tokens, for choosing a width and when to stop

    def fires(self, x: np.ndarray) -> np.ndarray:
        """(tokens, neurons) bool."""
        with_up = self.spec.activation == "drelu"
        return np.concatenate([self.spec.fires(*pair) for pair in self._inputs(x, with_up)])

    def values(self, x: np.ndarray) -> np.ndarray:
        """(tokens, neurons): what multiplies each row of down."""
        spec, activate = self.spec, ReferenceBackend().activate
        parts = self._inputs(x, spec.gated)
        return np.concatenate([activate(*p, spec.activation, spec.relu_threshold) for p in parts])

    def worth(self, x: np.ndarray, resting: np.ndarray) -> np.ndarray:
        """(tokens, neurons): what skipping loses. That is a firing for ReLU kinds, and otherwise
        the squared error in the FFN's output. Recall is the share of it that is selected."""
        if self.spec.rectified:
            return self.fires(x)
        return np.asarray(np.square(self.errors(self.values(x), resting)))

    def errors(self, values: np.ndarray, resting: np.ndarray) -> np.ndarray:
        """(tokens, neurons): how far skipping would move the FFN's output."""
        errors: np.ndarray = np.abs(values - resting)
        errors *= self.down_norms
        # One attention sink would outweigh all other tokens, and it comes in the dense prompt.
        sizes = np.linalg.norm(errors, axis=1, keepdims=True)
        errors *= np.minimum(1, 3 * np.median(sizes) / np.maximum(sizes, 1e-30))
        return errors

    def sample(self, x: np.ndarray) -> np.ndarray:
        """As many of the tokens as keep a float for each neuron within 64 MB."""
        return spread(x, max(256, 2 * _CHUNK // self.spec.count))

    def _inputs(
        self, x: np.ndarray, with_up: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        neurons = self.spec.count
        rows, step = 2 * neurons if with_up else neurons, max(1, _CHUNK // neurons)
        weight = np.asarray(self.weight[:rows], np.float32)
        for first in range(0, len(x), step):
            out = np.asarray(x[first : first + step], np.float32) @ weight.T
            out += self.bias[:rows]
            yield out[:, :neurons], out[:, neurons:] if with_up else None


class Fitted(NamedTuple):
    """A predictor in float32, before it is quantized and given thresholds."""

    first: np.ndarray  # (predictor width, width)
    first_bias: np.ndarray
    second: np.ndarray  # (neurons, predictor width)
    second_bias: np.ndarray
    relu: bool
    resting: np.ndarray  # (neurons,): stands in for a skipped neuron; zeros for ReLU kinds

    @property
    def width(self) -> int:
        return len(self.first)

    def hidden(self, x: np.ndarray) -> np.ndarray:
        hidden: np.ndarray = np.asarray(x, np.float32) @ self.first.T + self.first_bias
        return np.maximum(hidden, 0) if self.relu else hidden

    def scores(self, x: np.ndarray) -> np.ndarray:
        """(tokens, neurons)."""
        scores: np.ndarray = self.hidden(x) @ self.second.T
        scores += self.second_bias
        return scores

    def predictor(self) -> Predictor:
        """Not yet quantized, and with placeholders for thresholds."""
        first = Site.unquantized(self.first, self.first_bias)
        second = Site.unquantized(self.second, self.second_bias)
        return Predictor(first, second, relu=self.relu, normed=True, thresholds=SETTINGS)


def spread(x: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the tokens, evenly spaced."""
    return x if len(x) <= most else x[np.linspace(0, len(x) - 1, most).astype(int)]
