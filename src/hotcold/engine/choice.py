"""One served sequence, from its logits to the pieces that its client receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hotcold.engine.generation import Transcript
from hotcold.engine.sampler import Sampler, log_probabilities
from hotcold.text.stream import StreamDecoder

if TYPE_CHECKING:
    from hotcold.engine.grammar import Grammar


class Score(NamedTuple):
    """A token's log-probability under the model, before any penalty, bias, mask or filter."""

    token: int
    offset: int  # of its text, in characters
    logprob: float | None  # a prompt's first token has none
    top: list[tuple[int, float]]


@dataclass
class Piece:
    text: str = ""
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)  # all of them, in the first piece
    finish_reason: str | None = None
    error: Exception | None = None  # also ends the sequence

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.scores += later.scores
        self.prompt_scores += later.prompt_scores
        self.finish_reason = later.finish_reason


@dataclass(eq=False)
class Choice:
    """Once submitted it belongs to the engine's thread, until its last piece."""

    prompt: list[int]
    max_tokens: int  # that also fit the context
    sampler: Sampler
    transcript: Transcript
    grammar: "Grammar | None" = None
    top: int | None = None  # alternatives in each score; None for no scores
    echo: StreamDecoder | None = None  # given if the prompt is to be scored
    # From the reply's text to the tokens that the conversation's next prompt will begin with.
    follow_up: Callable[[str], Sequence[int]] | None = None

    tokens: list[int] = field(default_factory=list)  # sampled, with any end token
    text: str = ""
    cached: int = 0  # of the prompt's tokens
    submitted: float = 0  # these four by time.perf_counter
    started: float = 0
    first_token: float = 0
    last_token: float = 0

    _scores: list[Score] = field(default_factory=list)  # whose text is still held back
    _prompt_scores: list[Score] = field(default_factory=list)
    _echoed: int = 0

    def score_prompt(self, logits: np.ndarray) -> None:
        """Takes the logits that predict the prompt's next tokens."""
        assert self.echo
        for row in [*([] if self._prompt_scores else [None]), *logits]:
            token = self.prompt[len(self._prompt_scores)]
            logprobs = None if row is None else log_probabilities(row)
            self._prompt_scores.append(self._score(token, self._echoed, logprobs))
            self._echoed += len(self.echo.push(token))

    def advance(self, logits: np.ndarray, history: Sequence[int]) -> Piece:
        """Samples the token after `history`, unless none was asked for."""
        piece, transcript = Piece(), self.transcript
        piece.prompt_scores, self._prompt_scores = self._prompt_scores, []
        if self.max_tokens:
            logprobs = None if self.top is None else log_probabilities(logits)
            allowed = self.grammar.allowed() if self.grammar else None
            token = self.sampler.pick(logits, history, allowed)
            self.tokens.append(token)
            if logprobs is not None:
                self._scores.append(self._score(token, transcript.length, logprobs))
            piece.text = transcript.push(token)
            if self.grammar and not transcript.stopped:
                self.grammar.advance(token)
        if transcript.stopped or len(self.tokens) == self.max_tokens:
            piece.text += transcript.flush()
            piece.finish_reason = transcript.finish_reason
        self.text += piece.text
        # A score goes out with its text, so that those of a stop string never do.
        whole = piece.finish_reason and transcript.stop_string is None
        piece.scores = [s for s in self._scores if whole or s.offset < len(self.text)]
        del self._scores[: len(piece.scores)]
        return piece

    def _score(self, token: int, offset: int, logprobs: np.ndarray | None) -> Score:
        if logprobs is None:
            return Score(token, offset, None, [])
        count = min(self.top or 0, len(logprobs))
        best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        top = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: (-pair[1], pair[0]))
        return Score(token, offset, float(logprobs[token]), top)
