"""Errors that a user can cause. Each message is one line that names the cause."""

import math
from numbers import Integral, Real


class Error(Exception):
    """The base of every error that hotcold raises on purpose."""


class InputError(Error, ValueError):
    """A prompt, text file or setting that cannot be used."""


class PromptTooLong(InputError):
    """A prompt that does not fit the context."""


class ModelError(Error):
    """A model that is missing, damaged or unsupported."""


class ReadError(ModelError):
    """A source that cannot be read or downloaded now, though it may be later."""


class WeightsLost(ModelError):
    """A loaded model that can never run again, because its file changed or cannot be read."""


class StorageError(Error):
    """A file that could not be written or removed."""


def check_number(
    name: str, value: object, least: float, most: float = math.inf, whole: bool = False
) -> None:
    typed = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (typed and least <= value <= most and value != math.inf):  # type: ignore[operator]
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        kind = "whole number" if whole else "number"
        raise InputError(f"{name} must be a {kind} {span}, not {value!r}")
