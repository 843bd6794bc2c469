"""From logits to a token. The filters run in llama.cpp's order, with temperature last."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np

from hotcold.errors import InputError

_REMEMBERED = 64  # the last tokens that the repeat penalty sees


def check_number(
    name: str, value: object, least: float, most: float = math.inf, whole: bool = False
) -> None:
    typed = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (typed and least <= value <= most and value != math.inf):  # type: ignore[operator]
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a {'whole ' * whole}number {span}, not {value!r}")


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

    def pick(
        self, logits: np.ndarray, history: Sequence[int], allowed: np.ndarray | None = None
    ) -> int:
        """Changes `logits`. `allowed` is a grammar's mask."""
        if steering := self._steering:
            logits[list(steering.logit_bias)] += list(steering.logit_bias.values())
            if steering.presence_penalty or steering.frequency_penalty:
                penalties = steering.frequency_penalty * np.array(list(self._picked.values()))
                logits[list(self._picked)] -= penalties + steering.presence_penalty
        if allowed is not None:
            logits[~allowed] = -np.inf
        token = self._draw(logits, history)
        self._picked[token] += 1
        return token

    def _draw(self, logits: np.ndarray, history: Sequence[int]) -> int:
        settings = self._settings
        logits[self._banned] = -np.inf
        if settings.repeat_penalty != 1:
            seen, penalty = list(set(history[-_REMEMBERED:])), settings.repeat_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if settings.temperature == 0:
            return int(logits.argmax())

        tokens = np.arange(len(logits))
        if 0 < settings.top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -settings.top_k)[-settings.top_k :])
        gaps = logits[tokens].astype(np.float64) - logits.max()
        weights = np.exp(gaps)  # the likeliest token's is 1
        least = settings.min_p
        if settings.top_p < 1:
            falling = np.sort(weights)[::-1]
            mass = np.cumsum(falling)
            least = max(least, falling[np.searchsorted(mass, settings.top_p * mass[-1])])
        kept = weights >= least
        with np.errstate(over="ignore"):  # a tiny temperature
            mass = np.cumsum(np.exp(gaps[kept] / settings.temperature))
        return int(tokens[kept][np.searchsorted(mass, self._random.random() * mass[-1], "right")])
