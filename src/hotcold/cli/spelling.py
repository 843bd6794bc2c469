"""What a mistyped flag or command was meant to be."""

from collections.abc import Iterable
from difflib import get_close_matches

_LEAST_LIKENESS = 0.75  # two letters swapped in a word of four


def nearest(typed: str, known: Iterable[str]) -> str | None:
    """One that is spelt nearly so, or else the only one that begins so. Leading dashes and
    slashes do not count, or all short words would be alike."""
    word = typed.lstrip("-/").lower().replace("_", "-")
    by_word = {name.lstrip("-/"): name for name in known}
    close = get_close_matches(word, by_word, n=1, cutoff=_LEAST_LIKENESS)
    if not close and len(word) >= 3:
        close = [name for name in by_word if name.startswith(word)]
    return by_word[close[0]] if len(close) == 1 else None
