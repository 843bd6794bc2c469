"""A checkpoint's JSON files, read with their types checked."""

import json
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from hotcold.errors import ModelError
from hotcold.sources.hub import File


def read_bytes(path: File) -> bytes:
    """The contents of one of a checkpoint's small files."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from error
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer: run `git lfs pull`")
    return data


@dataclass(frozen=True)
class Settings:
    """A JSON object. Null counts as absent, and a getter given no default requires its key."""

    values: dict[str, Any]
    where: str  # begins every message

    @classmethod
    def read(cls, path: File, where: str | None = None) -> Self:
        where = where or str(path)
        try:
            values = json.loads(read_bytes(path))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{where} is not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise ModelError(f"{where} does not hold a JSON object")
        return cls(values, where)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def under(self, defaults: Mapping[str, Any]) -> Self:
        """With values for the keys that are left out. Null stays, to turn a default off."""
        return replace(self, values={**defaults, **self.values})

    def over(self, values: Mapping[str, Any]) -> Self:
        """With these values in place of its own."""
        return replace(self, values={**self.values, **values})

    def count(self, key: str, default: int | None = None, zero: bool = False, most: int = 0) -> int:
        if zero and self.values.get(key) == 0:
            return 0
        count = int(self._get(key, default, "a positive whole number", _is_count))
        if most and count > most:
            raise self.unsupported(key, f"up to {most}")
        return count

    def number(self, key: str, default: float | None = None, zero: bool = False) -> float:
        if zero and self.values.get(key) == 0:
            return 0
        return float(self._get(key, default, "a positive number", _is_number))

    def numbers(self, key: str, count: int) -> list[float]:
        def valid(value: Any) -> bool:
            return type(value) is list and len(value) == count and all(map(_is_number, value))

        return list(map(float, self._get(key, None, f"{count} positive numbers", valid)))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: type(value) is bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, "a string", lambda value: type(value) is str))

    def section(self, key: str) -> "Settings":
        """A nested object, empty if absent."""
        values = self._get(key, {}, "an object", lambda value: type(value) is dict)
        return Settings(values, f"{self.where}, {key}")

    def several(self, key: str, kind: type) -> list[Any]:
        """A list, which the file may shorten to its only item; empty if absent."""

        def valid(value: Any) -> bool:
            return all(type(item) is kind for item in _listed(value))

        return _listed(self._get(key, [], f"one {kind.__name__} or a list of them", valid))

    def require(self, key: str, value: object) -> None:
        """Refuses a key that is set to anything but the value that changes nothing."""
        if key in self and self.values[key] != value:
            raise self.unsupported(key)

    def unsupported(self, key: str, only: str | None = None) -> ModelError:
        """The error that refuses a key's value, saying what would be accepted."""
        setting = f"{_shown(key)} = {reprlib.repr(self.values.get(key))}"
        accepted = f" (only {only})" if only else ""
        return ModelError(f"{self.where}: {setting} is not supported{accepted}")

    @contextmanager
    def named(self) -> Iterator[None]:
        """Names this file in the refusals of objects that check their own fields."""
        try:
            yield
        except ModelError as error:
            if str(error).startswith(self.where):
                raise
            raise ModelError(f"{self.where}: {error}") from None

    def _get(self, key: str, default: Any, expected: str, valid: Callable[[Any], bool]) -> Any:
        value = self.values.get(key)
        if value is None:
            if default is None:
                raise ModelError(f"{self.where}: {_shown(key)} is missing")
            return default
        if not valid(value):
            found = reprlib.repr(value)
            raise ModelError(f"{self.where}: {_shown(key)} must be {expected}, not {found}")
        return value


def _shown(key: str) -> str:
    """A key that the file chose may be of any length, or hold a line break."""
    return key if key.isprintable() and len(key) < 200 else reprlib.repr(key)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 < value <= sys.maxsize


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= sys.float_info.max


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
