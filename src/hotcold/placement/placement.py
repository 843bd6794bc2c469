"""What goes on the GPU. The rest stays with the CPU."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class LayerPlacement:
    attention: bool  # with the predictor and the KV cache; if not, the CPU runs the whole layer
    # The neurons on the GPU: int32, in rising order. An FFN that is not stored by neuron is
    # placed whole, with none or all.
    hot: np.ndarray


@dataclass(frozen=True, eq=False)
class Placement:
    layers: tuple[LayerPlacement, ...]
    head: bool
    vram: int  # bytes, with the KV cache and scratch; 0 if the GPU has nothing to do
