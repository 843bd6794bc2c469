"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Sequence

from hotcold.errors import InputError


class StopFilter:
    """Passes text on until a stop string, holding back whatever could be the start of one.

    The stop that ends first wins, and the longest among those: no later text can change that
    choice, so it does not depend on where the pieces were cut.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        if not isinstance(stops, Sequence):
            raise InputError(f"stop strings must be a list of strings, not {stops!r}")
        self.stops = (stops,) if isinstance(stops, str) else tuple(stops)
        for stop in self.stops:
            if not isinstance(stop, str) or not stop:
                raise InputError(f"a stop string must be non-empty text, not {stop!r}")
        self._held = ""
        self.found: str | None = None  # the stop string, once stopped

    def push(self, text: str) -> str:
        """Take the next piece and return the text that is now safe to send."""
        if self.found:
            return ""
        text = self._held + text
        found = [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.found, self._held = text[start:end], ""
            return text[:start]
        safe = min((_partial_match(text, stop) for stop in self.stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Release the held text, once the output has ended."""
        held, self._held = self._held, ""
        return held


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((at for at in starts if stop.startswith(text[at:])), len(text))
