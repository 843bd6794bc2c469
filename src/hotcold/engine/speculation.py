"""How many guessed tokens join a decoding step: as many as give the most tokens a second.

A guess only lets the model compute the logits after it early. Every token is still picked from its
own logits, which on the CPU do not depend on the batch, so no decision here can change a reply.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from statistics import median

from hotcold.engine.drafter import LONGEST_DRAFT, Guess

_LEAST_GAIN = 1.05  # a smaller one is lost in the error of the measurements
# The cost of one more token, in a lone token's steps, until it is measured. It is lower than the
# cost model's fixed prices say, since a size of draft that looks too dear is never tried.
_ASSUMED_TOKEN = 0.25
_SAMPLES = 5  # behind each median, so that a stall or two count for nothing
_PLAIN_EVERY = 64  # steps at most between two without drafts, which the others are compared with
_FORGET_EVERY = 256  # steps, so that a size that was slow in a busy moment is tried again


class _Ratio:
    """The time of a step with some guesses, over that of the same step without them."""

    def __init__(self, sequences: int, guesses: int) -> None:
        plain = 1 + _ASSUMED_TOKEN * (sequences - 1)
        self.assumed = self.value = 1 + _ASSUMED_TOKEN * guesses / plain
        self._samples = deque([self.assumed], _SAMPLES)

    def add(self, sample: float) -> None:
        self._samples.append(max(sample, 1))
        self.value = median(self._samples)


class Speculator:
    """Learns the costs of one engine's decoding steps from the clock. Only ratios are kept, since
    a step's own time changes with its context and with the machine's load."""

    def __init__(self) -> None:
        self._ratios: dict[tuple[int, int], _Ratio] = {}  # by sequences and guesses in the step
        self._batch: Sequence[Hashable] = ()  # the sequences of the last step
        self._plain: deque[float] = deque(maxlen=_SAMPLES)  # seconds of their last plain steps
        self._steps = self._last_plain = 0

    def cost(self, sequences: int, guesses: int) -> float:
        """In plain steps of these sequences."""
        return self._ratio(sequences, guesses).value

    def choose(
        self, batch: Sequence[Hashable], guesses: Sequence[Sequence[Guess]]
    ) -> list[list[int]]:
        """Each sequence's draft, which is the beginning of its guesses."""
        if batch != self._batch or self._steps - self._last_plain >= _PLAIN_EVERY:
            self._batch = batch
            self._plain.clear()
        drafts: list[list[int]] = [[] for _ in batch]
        if not self._plain:
            return drafts
        offers = [(guess, owner) for owner, own in enumerate(guesses) for guess in own]
        offers.sort(key=lambda offer: -offer[0].chance)  # stable, so each draft keeps its order
        expected, best_gain, best_count = float(len(batch)), _LEAST_GAIN, 0
        for count, (guess, _) in enumerate(offers[:LONGEST_DRAFT], 1):
            expected += guess.chance
            gain = expected / len(batch) / self.cost(len(batch), count)
            if gain > best_gain:
                best_gain, best_count = gain, count
        for guess, owner in offers[:best_count]:
            drafts[owner].append(guess.token)
        return drafts

    def record(self, guesses: int, seconds: float) -> None:
        """The time of the step that was last chosen for."""
        self._steps += 1
        if guesses:
            self._ratio(len(self._batch), guesses).add(seconds / median(self._plain))
        elif seconds > 0:
            self._plain.append(seconds)
            self._last_plain = self._steps
        if self._steps % _FORGET_EVERY == 0:
            for ratio in self._ratios.values():
                ratio.add(min(ratio.assumed, ratio.value))

    def _ratio(self, sequences: int, guesses: int) -> _Ratio:
        if (sequences, guesses) not in self._ratios:
            self._ratios[sequences, guesses] = _Ratio(sequences, guesses)
        return self._ratios[sequences, guesses]
