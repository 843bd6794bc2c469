"""From a reply's tokens to its text: end tokens and stop strings."""

from collections.abc import Collection, Sequence
from typing import Any

from hotcold.engine.request import Parser, Request
from hotcold.text.stops import StopFilter
from hotcold.text.stream import StreamDecoder
from hotcold.text.tokenizer import Tokenizer

_SURROGATES = range(0xD800, 0xE000)  # code points that decoded text never holds


class PlainText:
    """The parser for a reply that is all answer."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        """`before` holds the tokens whose text the reply continues."""
        self._decoder = StreamDecoder(tokenizer, before)

    def dictated(self) -> int | None:
        return None

    def push(self, token: int) -> str:
        return self._decoder.push(token)

    def flush(self, ended: bool) -> str:
        return self._decoder.flush()

    def take(self) -> Sequence[Any]:
        return ()


class Transcript:
    """Takes a reply's tokens one at a time, and gives the text that is safe to send."""

    def __init__(self, request: Request, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        before = request.prompt if request.continues else []
        self.parser: Parser = request.parser() if request.parser else PlainText(tokenizer, before)
        self._ends = ends
        # A control token has no text. If a stop string spells one, a mark stands for it in the
        # search, and is taken out again of whatever is sent.
        stops = StopFilter(request.stop).stops
        self._marks = _marks(stops, tokenizer)
        self._unmark = dict.fromkeys(map(ord, self._marks.values()))
        self._spellings = {_marked(stop, self._marks, tokenizer): stop for stop in stops}
        self._stops = StopFilter(list({*stops, *self._spellings}))
        self.ended = False  # by an end token
        self.length = 0  # characters decoded, sent or not

    @property
    def stop_string(self) -> str | None:
        found = self._stops.found
        return found and self._spellings.get(found, found)

    @property
    def stopped(self) -> bool:
        return self.ended or self._stops.stopped

    @property
    def finish_reason(self) -> str:
        return "stop" if self.stopped else "length"

    def push(self, token: int) -> str:
        self.ended = token in self._ends
        if self.ended:
            return ""
        text = self.parser.push(token)
        self.length += len(text)
        return self._stops.push(text + self._marks.get(token, "")).translate(self._unmark)

    def flush(self) -> str:
        """What was held back, once the tokens have run out."""
        text = self._stops.push(self.parser.flush(self.ended)) + self._stops.flush()
        return text.translate(self._unmark)


def _marks(stops: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    """A character for each control token that a stop string spells."""
    controls = {
        token
        for stop in stops
        for token in tokenizer.encode(stop.encode(errors="replace").decode())
        if not tokenizer.is_text(token) and tokenizer.token_name(token) in stop
    }
    return dict(zip(controls, map(chr, _SURROGATES), strict=False))


def _marked(stop: str, marks: dict[int, str], tokenizer: Tokenizer) -> str:
    for token, mark in marks.items():
        stop = stop.replace(tokenizer.token_name(token), mark)
    return stop
