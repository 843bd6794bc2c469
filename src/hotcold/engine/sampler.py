"""From logits to a token. The filters run in llama.cpp's order, with temperature last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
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


class Sampler:
    def __init__(self, settings: Sampling, banned: Sequence[int] = ()) -> None:
        self._settings, self._banned = settings, list(banned)
        self._random = np.random.default_rng(settings.seed)

    def pick(self, logits: np.ndarray, history: Sequence[int]) -> int:
        """Changes `logits`."""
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
