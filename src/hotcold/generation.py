"""What the Python API returns."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from hotcold.chat.tools import ToolCall
from hotcold.engine.choice import Choice, Piece, Score
from hotcold.engine.inline import Inline
from hotcold.engine.request import Request
from hotcold.engine.usage import Usage


@dataclass
class Generation:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # without the end token
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"; None until it has finished
    usage: Usage = field(default_factory=Usage)
    logprobs: list[Score] | None = None  # if asked for: a score for each token of the text
    reasoning: str = ""  # what a chat model thought before its answer
    tool_calls: list[ToolCall] = field(default_factory=list)


class Stream:
    """Pieces of text as they are generated. `result` is whole once they run out."""

    def __init__(self, inline: Inline, request: Request) -> None:
        choice = Choice(request, inline.model)
        inline.announce(choice)
        self.result = _empty_result(choice)
        self._pieces = _pieces(inline, [(choice, self.result)], width=1)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(piece.text for piece in self._pieces if piece.text)

    def with_reasoning(self) -> Iterator[tuple[Literal["reasoning", "text"], str]]:
        """The pieces of the reasoning as well as of the text, each with its kind."""
        for piece in self._pieces:
            if piece.reasoning:
                yield "reasoning", piece.reasoning
            if piece.text:
                yield "text", piece.text

    def finish(self) -> Generation:
        """Generates the rest."""
        for _ in self._pieces:
            pass
        return self.result

    def close(self) -> None:
        """Stops early, and frees the KV cache for the next request."""
        self._pieces.close()


def generate_all(inline: Inline, requests: Iterable[Request], width: int) -> list[Generation]:
    """In batches of `width`, with the results in the requests' order. It takes a request only when
    there is a place for it, and then keeps nothing of it but its result."""
    results: list[Generation] = []

    def start(request: Request) -> tuple[Choice, Generation]:
        choice = Choice(request, inline.model)
        results.append(_empty_result(choice))
        return choice, results[-1]

    for _ in _pieces(inline, map(start, requests), width):
        pass
    return results


def _empty_result(choice: Choice) -> Generation:
    return Generation(usage=choice.usage, logprobs=None if choice.request.logprobs is None else [])


def _pieces(
    inline: Inline, work: Iterable[tuple[Choice, Generation]], width: int
) -> Generator[Piece, None, None]:
    """Runs the choices, and adds each piece to its result as it is read."""
    unfinished: dict[Choice, Generation] = {}

    def choices() -> Iterator[Choice]:
        for choice, result in work:
            if choice.max_tokens:
                unfinished[choice] = result
                yield choice
            else:
                result.finish_reason = "length"

    with closing(inline.run(choices(), width)) as events:
        for choice, piece in events:
            result = unfinished.pop(choice) if piece.last else unfinished[choice]
            result.text += piece.text
            result.reasoning += piece.reasoning
            result.tool_calls += piece.tool_calls
            result.token_ids += piece.tokens
            result.finish_reason = piece.finish_reason
            if result.logprobs is not None:
                result.logprobs += piece.scores
                del result.logprobs[len(result.token_ids) :]  # the end token's
            yield piece
