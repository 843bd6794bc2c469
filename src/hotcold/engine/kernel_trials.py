"""Checks the estimate's choice of kernel against the clock.

Where the dense kernel starts to win depends on the processor and on the length of a row. All
kernels give the same bits, so real steps can serve as trials.
"""

from collections import Counter, defaultdict, deque
from statistics import median

_FALLBACK = "automatic"  # each matrix chooses by its own inputs
_LARGE = 33  # tokens: steps of this size or more are judged together
_FIRST_TRIALS = 3  # of each kernel
_RETRY = 24  # the loser gets one step in so many
_REMEMBERED = 5


class KernelTrials:
    def __init__(self) -> None:
        self._steps: Counter[tuple[str, int]] = Counter()
        self._paces: dict[tuple[str, int, str], deque[float]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED)
        )

    def choose(self, proposed: str, tokens: int) -> str:
        """The proposed kernel, unless steps of this size have run faster without it."""
        if proposed == _FALLBACK:
            return proposed
        case = proposed, min(tokens, _LARGE)
        self._steps[case] += 1
        paces = {kernel: self._paces[*case, kernel] for kernel in (proposed, _FALLBACK)}
        if min(map(len, paces.values())) < _FIRST_TRIALS:
            return min(paces, key=lambda kernel: len(paces[kernel]))
        winner, loser = sorted(paces, key=lambda kernel: median(paces[kernel]))
        return winner if self._steps[case] % _RETRY else loser

    def record(self, proposed: str, tokens: int, kernel: str, pace: float) -> None:
        """`pace` is the step's time over its estimated cost."""
        self._paces[proposed, min(tokens, _LARGE), kernel].append(pace)
