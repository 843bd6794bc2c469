"""A layer's routed experts when only some of them are in RAM."""

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.protocol import Picks
from hotcold.formats.weights import Cutoff
from hotcold.layer_spec import FfnSpec
from hotcold.weights.tiered import DiskExperts


def mix_from_disk(
    cpu: CpuBackend,
    experts: DiskExperts,
    spec: FfnSpec,
    x: np.ndarray,
    picks: Picks,
    cutoffs: tuple[Cutoff, Cutoff],
    sparse: np.ndarray,
) -> np.ndarray:
    """The bits of `cpu.mix`, whichever experts are in RAM and in whatever order the others come.

    Each pick runs as a token of its own, and a token's parts are added in the order of its picks.
    """
    tokens, count = picks.experts.shape
    numbers, weights = picks.experts.reshape(-1, 1), picks.weights.reshape(-1, 1)
    parts = np.zeros((tokens * count, spec.width), np.float32)
    for ready in experts.fetch(picks.experts):
        places = np.full(len(experts) + 1, -1, np.int32)  # in `group`; the last is for a pick of -1
        places[list(ready)] = range(len(ready))
        group, own = cpu.group_experts(list(ready.values()), spec), places[numbers]
        rows = np.flatnonzero(own >= 0)
        owners, own_picks = rows // count, Picks(own[rows], weights[rows])
        parts[rows] = cpu.mix(group, x[owners], own_picks, cutoffs, sparse[owners])
    total = parts[::count].copy()
    for place in range(1, count):
        total += parts[place::count]
    return total
