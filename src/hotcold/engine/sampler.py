"""From logits to a token. The filters run in llama.cpp's order, with temperature last."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import neg

import numpy as np

from hotcold.errors import check_number

_REMEMBERED = 64  # the last tokens that the repeat penalty sees
_BLOCK = 512  # logits, where a pass over a whole vocabulary can be spared
_FEW = 128  # tokens, up to which a draw takes less time in lists than in NumPy
_BELOW_ONE = math.nextafter(1, 0)


@dataclass(frozen=True)
class Sampling:
    """The defaults pick the likeliest token, and leave every filter off."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repeat_penalty: float = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_number("top_k", self.top_k, 0, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repeat_penalty", self.repeat_penalty, 0.01, 100)
        if self.seed is not None:
            check_number("seed", self.seed, 0, whole=True)


@dataclass(frozen=True)
class Steering:
    """OpenAI's additions to the logits. Its penalties see the whole reply, and not the prompt."""

    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        for bias in self.logit_bias.values():
            check_number("a logit_bias", bias, -100, 100)

    @property
    def raises(self) -> bool:
        """Whether it can make a logit greater."""
        penalties = self.presence_penalty, self.frequency_penalty
        return min(penalties) < 0 or max(self.logit_bias.values(), default=0) > 0


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    """Of one token's successors."""
    gaps: np.ndarray = logits - logits.max()
    gaps -= np.log(np.exp(gaps).sum())
    return gaps


class Sampler:
    def __init__(
        self, settings: Sampling, banned: Sequence[int] = (), steering: Steering | None = None
    ) -> None:
        self._settings, self._banned, self._steering = settings, list(banned), steering
        self._picked: Counter[int] = Counter()
        self._random = np.random.default_rng(settings.seed)
        # So many of the likeliest tokens decide a pick, or with 0, all.
        self._needed = 1 if settings.temperature == 0 else settings.top_k
        raises = settings.repeat_penalty < 1 or (steering is not None and steering.raises)
        self._narrows = 0 < self._needed <= _FEW and not raises
        # Bounded, so that neither 0 nor an infinity turns a product into NaN.
        self._coldness = min(max(1 / (settings.temperature or 1), 1e-37), 1e38)

    def pick(
        self,
        logits: np.ndarray,
        history: Sequence[int],
        allowed: np.ndarray | None = None,
        candidates: np.ndarray | None = None,
    ) -> int:
        """Changes `logits`. `allowed` is a grammar's mask. `candidates` are the likeliest tokens,
        in rising order of id: they may spare a search of all, and never change the result."""
        if not self._narrows:
            candidates = None
        floor = math.inf if candidates is None else min(logits[candidates].tolist())
        if steering := self._steering:
            if steering.logit_bias:
                logits[list(steering.logit_bias)] += list(steering.logit_bias.values())
            if steering.presence_penalty or steering.frequency_penalty:
                penalties = steering.frequency_penalty * np.array(list(self._picked.values()))
                logits[list(self._picked)] -= penalties + steering.presence_penalty
        if allowed is not None:
            logits[~allowed] = -np.inf
        self._penalize(logits, history)
        ranked = [] if candidates is None else _ranked(logits, candidates)[: self._needed]
        # No logit has risen, so none of the other tokens is above the floor.
        if len(ranked) == self._needed > 0 and -ranked[-1][0] > floor:
            token = self._draw_from_few(ranked)
        else:
            token = self._draw(logits)
        self._picked[token] += 1
        return token

    def _penalize(self, logits: np.ndarray, history: Sequence[int]) -> None:
        settings = self._settings
        if self._banned:
            logits[self._banned] = -np.inf
        if settings.repeat_penalty != 1:
            seen, penalty = list(set(history[-_REMEMBERED:])), settings.repeat_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)

    def _draw(self, logits: np.ndarray) -> int:
        settings = self._settings
        if settings.temperature == 0:
            return int(logits.argmax())
        if 0 < settings.top_k <= _FEW:
            best = likeliest(logits, min(settings.top_k, len(logits)))
            return self._draw_from_few(_ranked(logits, best))

        if logits.max() == -np.inf:  # no token is left, which the grammar then reports
            return 0
        tokens = _candidates(logits, settings)
        values = logits if tokens is None else logits[tokens]
        weights = values - values.max()
        with np.errstate(over="ignore"):
            weights *= self._coldness
        index = _pick_index(np.exp(weights, out=weights), self._random.random())
        return index if tokens is None else int(tokens[index])

    def _draw_from_few(self, ranked: list[tuple[float, int]]) -> int:
        """As `_draw`, from what top-k leaves. A step's weights have pushed NumPy's code out of the
        caches, where the interpreter's is back already."""
        settings, (least, token) = self._settings, ranked[0]
        if settings.temperature == 0 or least == math.inf:
            return token
        weights = [math.exp(least - cost) for cost, _ in ranked]  # falling from 1
        mass = list(accumulate(weights))
        lightest = settings.min_p
        if settings.top_p < 1:
            lightest = max(lightest, weights[bisect_left(mass, settings.top_p * mass[-1])])
        count = bisect_right(weights, -lightest, key=neg)
        kept = sorted([(token, cost) for cost, token in ranked[:count]])
        mass = list(accumulate([math.exp((least - cost) * self._coldness) for _, cost in kept]))
        return kept[bisect_right(mass, self._random.random() * mass[-1])][0]


def _ranked(logits: np.ndarray, tokens: np.ndarray) -> list[tuple[float, int]]:
    """Each token after its cost, which is minus its logit. The likeliest come first."""
    return sorted(zip(map(neg, logits[tokens].tolist()), tokens.tolist(), strict=True))


def likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """The tokens of the `count` greatest logits, in rising order of id. Of equals, the first."""
    floor = -np.inf
    if count <= _BLOCK <= len(logits):
        # The greatest values of `count` columns are that many logits, so none below them is needed.
        columns = logits[: len(logits) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).max(axis=0)
        floor = np.partition(columns, -count)[-count]
    tokens = np.flatnonzero(logits >= floor)
    values = logits[tokens]
    least = np.partition(values, -count)[-count]
    kept = values > least
    kept[np.flatnonzero(values == least)[: count - np.count_nonzero(kept)]] = True
    return np.asarray(tokens[kept])


def _candidates(logits: np.ndarray, settings: Sampling) -> np.ndarray | None:
    """The tokens that the filters leave, in rising order of id. None stands for all."""
    tokens = likeliest(logits, settings.top_k) if 0 < settings.top_k < len(logits) else None
    if settings.top_p == 1 and settings.min_p == 0:
        return tokens
    values = logits if tokens is None else logits[tokens]
    weights = np.exp(values - values.max())  # the likeliest token's is 1
    least = settings.min_p
    if settings.top_p < 1:
        total = float(weights.sum())
        # Tokens that all together weigh less than what top_p leaves out need no sorting.
        floor = (1 - settings.top_p) * total / len(weights)
        falling = np.sort(weights[weights >= min(floor, 1)])[::-1]
        crossing = np.searchsorted(np.cumsum(falling, dtype=np.float64), settings.top_p * total)
        least = max(least, falling[min(int(crossing), len(falling) - 1)])
    kept = np.flatnonzero(weights >= least)
    return kept if tokens is None else tokens[kept]


def _pick_index(weights: np.ndarray, share: float) -> int:
    """Where the running sum of the weights passes this share of their total, from 0 to below 1.

    A running sum is slow, so it is taken over the sums of blocks, and then inside one block.
    """
    first = 0
    if len(weights) > _BLOCK:
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        block, share = _locate(sums, share)
        first = block * _BLOCK
    return first + _locate(weights[first : first + _BLOCK], share)[0]


def _locate(weights: np.ndarray, share: float) -> tuple[int, float]:
    """The index at that share of the total, and the share of its own weight that lies before."""
    mass = np.cumsum(weights, dtype=np.float64)
    target = share * mass[-1]
    index = int(np.searchsorted(mass, target, "right"))
    before = mass[index - 1] if index else 0
    return index, min(float((target - before) / (mass[index] - before)), _BELOW_ONE)
