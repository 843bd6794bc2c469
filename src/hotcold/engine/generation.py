"""What the Python API returns."""

from collections.abc import Generator, Iterator, Sequence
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
        self.result = _empty_result(choice)
        self._pieces = _pieces(inline, {choice: self.result})

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while not (text := next(self._pieces).text):
            pass
        return text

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


def generate_all(inline: Inline, requests: Sequence[Request]) -> list[Generation]:
    """In batches, with the results in the requests' order."""
    choices = [Choice(request, inline.model) for request in requests]
    results = {choice: _empty_result(choice) for choice in choices}
    for _ in _pieces(inline, results):
        pass
    return list(results.values())


def _empty_result(choice: Choice) -> Generation:
    return Generation(usage=choice.usage, logprobs=None if choice.request.logprobs is None else [])


def _pieces(inline: Inline, results: dict[Choice, Generation]) -> Generator[Piece, None, None]:
    """Runs the choices, and adds each piece to its result as it is read."""
    for choice, result in results.items():
        if not choice.max_tokens:
            result.finish_reason = "length"
    with closing(inline.run([choice for choice in results if choice.max_tokens])) as events:
        for choice, piece in events:
            result = results[choice]
            result.text += piece.text
            result.reasoning += piece.reasoning
            result.tool_calls += piece.tool_calls
            result.token_ids += piece.tokens
            result.finish_reason = piece.finish_reason
            if result.logprobs is not None:
                result.logprobs += piece.scores
                del result.logprobs[len(result.token_ids) :]  # the end token's
            yield piece
