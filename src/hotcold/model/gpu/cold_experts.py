"""Where a layer's cold experts come from when they stream: the mapped file, or the cache."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.parts.common.weights import DiskExperts, Expert


class _Handle(tuple[Any, ...]):
    """What the CPU's kernels take, which does not show its arrays."""

    stored: Expert


@contextmanager
def showing_arrays(cpu: CpuBackend) -> Iterator[None]:
    """A cache of experts that is opened meanwhile gives handles that `picked` can read."""
    load = cpu.load_expert

    def load_expert(expert: Expert) -> _Handle:
        handle = _Handle(load(expert))
        handle.stored = expert
        return handle

    vars(cpu)["load_expert"] = load_expert
    try:
        yield
    finally:
        del vars(cpu)["load_expert"]


def picked(experts: Sequence[Expert], picks: np.ndarray) -> Iterator[Mapping[int, Expert]]:
    """Each one in `picks` once, by number, in lots that are valid until the next is asked for."""
    if isinstance(experts, DiskExperts):
        for handles in experts.fetch(picks):
            yield {number: handle.stored for number, handle in handles.items()}
    else:
        numbers = np.flatnonzero(np.bincount(picks[picks >= 0]))
        yield {number: experts[number] for number in numbers.tolist()}
