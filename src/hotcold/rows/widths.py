"""How many of a matrix's rows get how many bits. The most important rows come first."""

from typing import NamedTuple

import numpy as np

from hotcold.rows.base import GROUP

BITS = 8, 6, 5, 4, 3, 2
LEAST_BITS = 2
# The mean over block weights that each value of `--weights` stands for.
NAMED_BITS = {"auto": 4.6, "q4": 4.25, "q8": 8.0, "f16": 16.0}
PUBLISHED_BITS = 4.25  # MXFP4's
# A Gaussian row's squared error at each of BITS, with what rounding its multipliers adds. Each bit
# more gains less than the last, so the best widths can be found one step at a time.
_ERRORS = 0.0001, 0.0011, 0.0018, 0.006, 0.0225, 0.084
# In a typical matrix, a row's importance falls as this power of its rank.
_TYPICAL_FALL = 0.45
# The bits by which an expert's weight counts for less because the router shares out its output.
_DILUTED = 0.5
_MOST_OTHERS = 5.25  # bits: more mean even rows, which slow every token and gain little


class Widths(NamedTuple):
    """The numbers of rows with each of BITS. Each kind ends with a whole group, or with the matrix.

    Rows of 8 and 6 bits have even levels, and the others a trellis code.
    """

    eight: int = 0
    six: int = 0
    five: int = 0
    four: int = 0
    three: int = 0
    two: int = 0

    @classmethod
    def alike(cls, count: int, bits: int) -> "Widths":
        return cls(*(count if bits == width else 0 for width in BITS))

    @classmethod
    def by_importance(cls, importance: np.ndarray, bits: float) -> "Widths":
        """Water-filling: the least sum of importance times squared error, for this mean of bits.

        `importance` has a value for each row, and falls.
        """
        firsts = np.arange(0, len(importance), GROUP)
        sizes = np.diff(firsts, append=len(importance))
        means = np.add.reduceat(importance.astype(float), firsts) / sizes
        # Every group starts at the fewest bits. A step widens one group by one width.
        more_bits, less_error = -np.diff(BITS), np.diff(_ERRORS)
        gains = np.outer(less_error / more_bits, means)[::-1]  # in a tie, the narrowest goes first
        steps = np.argsort(-gains, axis=None, kind="stable")
        spent = np.cumsum([0, *np.outer(more_bits, sizes)[::-1].ravel()[steps]])
        taken = steps[: np.abs(spent - (bits - LEAST_BITS) * len(importance)).argmin()]
        groups = np.bincount(taken // len(means), minlength=len(BITS) - 1)[::-1]
        ends = np.minimum(groups * GROUP, len(importance))
        return cls(*np.diff(ends, prepend=0, append=len(importance)).tolist())

    @classmethod
    def typical(cls, count: int, bits: float) -> "Widths":
        """For a matrix that nobody has profiled. A whole width goes to every row."""
        if bits in BITS:
            return cls.alike(count, int(bits))
        return cls.by_importance(np.arange(1, count + 1) ** -_TYPICAL_FALL, bits)


def table_bits(bits: float) -> int:
    """For the embedding and the head, where block weights have `bits`. Any token may matter, so
    their rows are all alike."""
    return 5 if bits <= 5.5 else 6 if bits < 7 else 8


def keeps_published(bits: float) -> bool:
    """Whether, at this mean, experts that their source quantized stay as they are."""
    return PUBLISHED_BITS <= bits <= 8


def mixture_bits(bits: float, others: int, routed: int, picked: float) -> tuple[float, float]:
    """The bits of a mixture's `others` and of its `routed` weights, whose mean is `bits`.

    A token meets only the share `picked` of the routed ones, so the error of each counts for that
    much less. A bit takes away three quarters of a squared error.
    """
    gap = -np.log(picked) / np.log(4) + _DILUTED
    share, total = routed / (others + routed), bits * (others + routed)
    most = min(max(bits, _MOST_OTHERS), (total - LEAST_BITS * routed) / others)
    more = float(min(bits + gap * share, most))
    return more, (total - more * others) / routed
