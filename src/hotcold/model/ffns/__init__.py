"""Feed-forward networks: the half of a layer that works on each token by itself."""

from typing import Protocol

from hotcold.backends.protocol import Array
from hotcold.model.batch import Batch


class Ffn(Protocol):
    def run(self, x: Array, residual: Array, batch: Batch, add_to: Array | None) -> Array:
        """The FFN of x, which is the residual after its norm."""
