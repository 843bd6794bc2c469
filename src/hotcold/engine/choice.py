"""One sequence that answers a request, from its logits to the pieces that its reader receives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hotcold.chat.parser import Parsed
from hotcold.chat.transcript import Transcript
from hotcold.engine.drafter import Drafter
from hotcold.engine.request import Request
from hotcold.engine.sampler import Sampler, likeliest, log_probabilities
from hotcold.engine.usage import ReadMeter, Usage
from hotcold.loading.loaded import LoadedModel
from hotcold.text.stream import StreamDecoder


class Score(NamedTuple):
    """A token's log-probability under the model, before any penalty, bias, mask or filter."""

    token: int
    offset: int  # of its text, in characters
    logprob: float | None  # a prompt's first token has none
    top: list[tuple[int, float]]  # the likeliest tokens at its place, with their own


@dataclass
class Piece(Parsed):
    """What one generated token adds to a reply."""

    tokens: list[int] = field(default_factory=list)  # without the end token
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)  # all of them, in the first piece
    finish_reason: str | None = None
    error: Exception | None = None  # also ends the sequence

    @property
    def last(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def join(self, later: "Piece") -> None:
        self.extend(later)
        self.tokens += later.tokens
        self.scores += later.scores
        self.prompt_scores += later.prompt_scores
        self.finish_reason = later.finish_reason


class Choice:
    """Made on the caller's thread. Once added to an engine, only the engine changes it."""

    def __init__(self, request: Request, model: LoadedModel) -> None:
        self.request, self.prompt = request, request.prompt
        stop_ids = model.check_ids(request.stop_token_ids, "each of stop_token_ids")
        room = model.context - len(request.prompt)
        self.max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        self.transcript = Transcript(
            model.tokenizer, request.chat or request.prompt, request.stop, {*model.ends, *stop_ids}
        )
        self.key = object()  # names it in the prefix cache, which must not keep it alive
        self.tokens: list[int] = []  # picked, with any end token
        self.reply = Parsed()  # all its pieces so far
        self.reasoning_tokens = 0  # the reply's tokens as far as the last of its reasoning
        self.usage = Usage(prompt_tokens=len(request.prompt))
        self.reads = ReadMeter(self.usage)
        self.drafter = Drafter(request.prompt) if model.speculates else None
        # By time.perf_counter, or 0 until then.
        self.submitted = self.started = self.first_token = self.last_token = 0.0

        suppressed, tokens = model.tokenizer.settings.suppressed, range(model.config.vocab_size)
        banned = [token for token in suppressed if token in tokens]
        if request.ignore_eos:
            banned += model.ends
        self._sampler = Sampler(request.sampling, banned, request.steering)
        self._grammar = request.grammar.copy() if request.grammar else None
        self._scores: list[Score] = []  # whose text is still held back
        self._prompt_scores: list[Score] = []
        self._prompt_text, self._prompt_offset = StreamDecoder(model.tokenizer, []), 0

    def score_prompt(self, logits: np.ndarray) -> None:
        """Takes the logits that predict the prompt's next tokens."""
        rows: list[np.ndarray | None] = list(logits)
        if not self._prompt_scores:
            rows.insert(0, None)  # nothing predicts the first token
        for row in rows:
            token = self.prompt[len(self._prompt_scores)]
            logprobs = None if row is None else log_probabilities(row)
            self._prompt_scores.append(self._score(token, self._prompt_offset, logprobs))
            self._prompt_offset += len(self._prompt_text.push(token))

    def advance(
        self, logits: np.ndarray, history: Sequence[int], candidates: np.ndarray | None = None
    ) -> Piece:
        """Picks the token after `history`, unless none was asked for. See `Sampler.pick`."""
        piece, transcript = Piece(), self.transcript
        if self._prompt_scores:
            piece.prompt_scores, self._prompt_scores = self._prompt_scores, []
        if self.max_tokens:
            token = self._pick(logits, history, candidates)
            piece.extend(transcript.push(token))
            if not transcript.ended:
                piece.tokens.append(token)
            if self._grammar and not transcript.stopped:
                self._grammar.advance(token)
        if transcript.stopped or len(self.tokens) == self.max_tokens:
            piece.extend(transcript.flush())
            piece.finish_reason = "stop" if transcript.stopped else "length"
            self._grammar = None  # the request may live on, until its other sequences end
        self.reply.extend(piece)
        if piece.reasoning:
            self.reasoning_tokens = len(self.tokens)
        if piece.finish_reason == "stop" and self.reply.tool_calls:
            piece.finish_reason = "tool_calls"
        if self._scores:
            # A score goes out with its text, so that those of a stop string never do.
            whole = piece.finish_reason and transcript.stop_string is None
            piece.scores = [s for s in self._scores if whole or s.offset < len(self.reply.text)]
            del self._scores[: len(piece.scores)]
        return piece

    def shed_grammar(self) -> None:
        """For a sequence that may not go on for a long time. See `Grammar.shed`."""
        for grammar in filter(None, (self.request.grammar, self._grammar)):
            grammar.shed()

    def _pick(
        self, logits: np.ndarray, history: Sequence[int], candidates: np.ndarray | None
    ) -> int:
        # First, because the sampler changes the logits.
        logprobs = None if self.request.logprobs is None else log_probabilities(logits)
        allowed = self._grammar.allowed() if self._grammar else None
        token = self.transcript.dictated()
        if token is None or (allowed is not None and not allowed[token]):
            token = self._sampler.pick(logits, history, allowed, candidates)
        self.tokens.append(token)
        if self.drafter:
            self.drafter.push(token)
        if logprobs is not None:
            self._scores.append(self._score(token, self.transcript.length, logprobs))
        return token

    def _score(self, token: int, offset: int, logprobs: np.ndarray | None) -> Score:
        if logprobs is None:
            return Score(token, offset, None, [])
        count = min(self.request.logprobs or 0, len(logprobs))
        best = likeliest(logprobs, count).tolist() if count else []
        top = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: (-pair[1], pair[0]))
        return Score(token, offset, float(logprobs[token]), top)
