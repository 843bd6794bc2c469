"""The hot neurons: the fewest that give 80% of firings."""

import numpy as np

from hotcold.sources.shapes import HOT_FIRINGS


def hottest(counts: np.ndarray) -> np.ndarray:
    """Their numbers, in rising order."""
    falling = np.argsort(-counts, kind="stable")
    totals = np.cumsum(counts[falling] if counts.any() else counts + 1, dtype=np.float64)
    needed = np.searchsorted(totals, HOT_FIRINGS * totals[-1]) + 1
    return np.sort(falling[:needed]).astype(np.int32)


def skew(counts: np.ndarray) -> float:
    """Their share of all neurons: 0.8 if all are alike, or if none fires."""
    return len(hottest(counts)) / len(counts)
