"""Where a layer's cold experts come from when they stream: the mapped file, or the cache."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from hotcold.parts.common.weights import DiskExperts, Expert


def picked(experts: Sequence[Expert], picks: np.ndarray) -> Iterator[Mapping[int, Expert]]:
    """Each one in `picks` once, by number, in lots that are valid until the next is asked for."""
    if isinstance(experts, DiskExperts):
        for handles in experts.fetch(picks):
            yield {number: handle.stored for number, handle in handles.items()}
    else:
        numbers = np.flatnonzero(np.bincount(picks[picks >= 0]))
        yield {number: experts[number] for number in numbers.tolist()}
