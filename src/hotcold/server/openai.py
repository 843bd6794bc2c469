"""OpenAI's completions, and what its chat completions share with them."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pydantic import Field

from hotcold.chat.prompt import ChatPrompt
from hotcold.chat.values import Json
from hotcold.engine.choice import Choice, Piece, Score
from hotcold.engine.request import MOST_LOGPROBS
from hotcold.server.fields import Fields, Generating
from hotcold.server.refusal import Refusal
from hotcold.server.reply import Reply, timings
from hotcold.server.service import Service


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAIFields(Generating):
    model: str | None = None  # it has been chosen by now, and its own name is in the answer
    max_tokens: int | None = Field(None, ge=-1)  # llama.cpp's clients send -1 for no limit
    max_completion_tokens: int | None = Field(None, ge=0)
    n_predict: int | None = Field(None, ge=-2)
    stream_options: StreamOptions = StreamOptions()

    def limit(self, default: int | None) -> int | None:
        given = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        limit = next((limit for limit in given if limit is not None), default)
        return None if limit is None or limit < 0 else limit


class CompletionFields(OpenAIFields):
    unsupported = {**Generating.unsupported, "suffix": ("",), "add_special_tokens": (True,)}

    prompt: Any
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    best_of: int | None = None


class OpenAIReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    streamed_object: ClassVar[str]

    def __init__(
        self,
        service: Service,
        choices: Sequence[Choice],
        fields: OpenAIFields,
        chat: ChatPrompt | None = None,
    ) -> None:
        super().__init__(service, choices, fields.stream, chat)
        self.fields = fields
        self._unfinished = set(range(len(choices)))
        self._begun: set[int] = set()  # the choices that have been spoken of
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.streamed_object if fields.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.name,
        }

    @abstractmethod
    def content(self, index: int, piece: Piece, first: bool) -> Json:
        """A choice's text and logprobs."""

    def whole(self, pieces: Sequence[Piece]) -> Json:
        choices = [self._choice(index, piece) for index, piece in enumerate(pieces)]
        return self._head | {"choices": choices} | self._totals()

    def events(self, index: int, piece: Piece) -> Iterator[Json]:
        if piece.finish_reason:
            self._unfinished.remove(index)
        scored = piece.scores or piece.prompt_scores
        says = piece.text or piece.reasoning or piece.tool_calls
        if index not in self._begun or says or scored or piece.finish_reason:
            yield self._chunk(index, piece)

    def sign_of_life(self) -> Iterator[Json]:
        """An empty chunk of a choice that is still open. If it is the first, it has the role."""
        yield self._chunk(min(self._unfinished), Piece())

    def closing(self) -> Iterator[Json | str]:
        if self.fields.stream_options.include_usage:
            yield self._head | {"choices": []} | self._totals()
        yield "[DONE]"

    def spelling(self, token: int) -> tuple[str, bytes]:
        """Distinct tokens need distinct names, so part of a character is shown as its bytes."""
        tokenizer = self.service.tokenizer
        if not tokenizer.is_text(token):
            return tokenizer.token_name(token), b""
        data = tokenizer.token_bytes(token)
        try:
            return data.decode(), data
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data

    def _chunk(self, index: int, piece: Piece) -> Json:
        usage = {"usage": None} if self.fields.stream_options.include_usage else {}
        return self._head | {"choices": [self._choice(index, piece)]} | usage

    def _choice(self, index: int, piece: Piece) -> Json:
        content = self.content(index, piece, first=index not in self._begun)
        self._begun.add(index)
        return {"index": index, "logprobs": None, **content, "finish_reason": piece.finish_reason}

    def _totals(self) -> Json:
        firsts = self.choices[:: self.fields.n]  # a prompt counts once
        prompt = sum(len(choice.prompt) for choice in firsts)
        completion = sum(len(choice.tokens) for choice in self.choices)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(choice.usage.cached_tokens for choice in firsts)
            },
        }
        if thought := sum(choice.reasoning_tokens for choice in self.choices):
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        alone = len(self.choices) == 1
        return {"usage": usage} | ({"timings": timings(self.choices[0])} if alone else {})


class Completion(OpenAIReply):
    id_prefix, whole_object, streamed_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: bytes) -> None:
        fields = CompletionFields.parse(body)
        if fields.best_of not in (None, fields.n):
            raise Refusal("best_of is not supported", "best_of", code="unsupported_parameter")
        given = fields.prompt
        if not (isinstance(given, list) and given and isinstance(given[0], str | list)):
            given = [given]
        service.check_room(len(given) * fields.n)
        prompts = [service.prompt(prompt) for prompt in given]
        choices = service.choices(
            fields, prompts, fields.limit(16), top=fields.logprobs, echo=fields.echo
        )
        super().__init__(service, choices, fields)
        self._echoes = [""] * len(given)
        if fields.echo:
            self._echoes = [p if isinstance(p, str) else service.tokenizer.decode(p) for p in given]

    def content(self, index: int, piece: Piece, first: bool) -> Json:
        echo = self._echoes[index // self.fields.n]
        content: Json = {"text": echo + piece.text if first else piece.text}
        if self.choices[index].request.logprobs is not None:
            moved = [score._replace(offset=score.offset + len(echo)) for score in piece.scores]
            scores = piece.prompt_scores + moved
            content["logprobs"] = {
                "tokens": [self.spelling(score.token)[0] for score in scores],
                "token_logprobs": [score.logprob for score in scores],
                "top_logprobs": list(map(self._top, scores)),
                "text_offset": [score.offset for score in scores],
            }
        return content

    def _top(self, score: Score) -> dict[str, float] | None:
        if score.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            top.setdefault(self.spelling(token)[0], logprob)
        return top
