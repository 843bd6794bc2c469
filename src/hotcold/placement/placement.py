"""What goes on the GPU. The rest stays with the CPU."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

LEAST_STREAMED = 17  # tokens: more than a draft has, so that no weight moves in decode


class Streaming(NamedTuple):
    """How a mixture's cold experts come to the GPU for a long prompt."""

    tokens: int  # the most in a step that streams
    buffer: int  # bytes of each of two buffers on the GPU, and of two pinned ones


@dataclass(frozen=True, eq=False)
class LayerPlacement:
    on_gpu: bool  # with all but its cold units; if not, the CPU runs the whole layer
    # The neurons on the GPU, or in a mixture the experts: int32, in rising order. An FFN that is
    # not stored by neuron is placed whole, with none or all of its neurons.
    hot: np.ndarray


ON_CPU = LayerPlacement(on_gpu=False, hot=np.empty(0, np.int32))


def with_units(count: int) -> LayerPlacement:
    """On the GPU, with this many of its neurons or experts."""
    return LayerPlacement(on_gpu=True, hot=np.arange(count, dtype=np.int32))


@dataclass(frozen=True, eq=False)
class Placement:
    layers: tuple[LayerPlacement, ...]
    head: bool
    vram: int  # bytes, with the KV cache and scratch; 0 if the GPU has nothing to do
    # A prompt of this many tokens has the cold weights come to the GPU. Where the rates are not
    # measured, this is where the paper finds the bus faster than the CPU.
    stream_from: int = 32
    limit: str | None = None  # why some layers could not go on the GPU at any budget
    # Layers whose FFN is the CPU's above, but lies in the KV cache's unfilled room for as long as
    # the cache has at most this many tokens.
    movable_ffns: Mapping[int, int] = field(default_factory=dict)
    streaming: Streaming | None = None  # without it, cold experts always run on the CPU
