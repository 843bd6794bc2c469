"""The routes of PowerInfer's own server, with its defaults."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import AliasChoices, Field, field_validator
from starlette.responses import JSONResponse

from hotcold.chat.values import Json
from hotcold.engine.choice import Piece
from hotcold.server.fields import Fields, Generating
from hotcold.server.refusal import Refusal
from hotcold.server.reply import Reply, timings
from hotcold.server.service import Service
from hotcold.text.length import encode_within


class CompletionFields(Generating):
    unsupported = {
        **Generating.unsupported,
        "image_data": ([],),
        "system_prompt": ("",),
        "input_prefix": ("",),
        "input_suffix": ("",),
    }
    random_seeds = (-1, 2**32 - 1)

    prompt: Any
    n: int = Field(1, ge=1, le=1)
    n_predict: int = Field(-1, ge=-2, validation_alias=AliasChoices("n_predict", "max_tokens"))
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _pairs(cls, given: Any) -> Any:
        """[[token, bias], ...], where false rules a token out."""
        if isinstance(given, list) and all(isinstance(p, list) and len(p) == 2 for p in given):
            return {str(token): -100 if bias is False else bias for token, bias in given}
        return given


class Completion(Reply):
    def __init__(self, service: Service, body: bytes) -> None:
        fields = CompletionFields.parse(body)
        limit = None if fields.n_predict < 0 else fields.n_predict
        choices = service.choices(fields, [service.prompt(fields.prompt)], limit)
        super().__init__(service, choices, fields.stream)

    def whole(self, pieces: Sequence[Piece]) -> Json:
        (choice,), transcript = self.choices, self.choices[0].transcript
        return {
            "content": pieces[0].text,
            "stop": True,
            "model": self.service.name,
            "tokens_predicted": len(choice.tokens),
            "tokens_evaluated": len(choice.prompt),
            "tokens_cached": choice.usage.cached_tokens,
            "truncated": False,
            "stopped_eos": transcript.ended,
            "stopped_word": transcript.stop_string is not None,
            "stopped_limit": not transcript.stopped,
            "stopping_word": transcript.stop_string or "",
            "timings": timings(choice),
        }

    def events(self, index: int, piece: Piece) -> Iterator[Json]:
        if piece.text:
            yield {"content": piece.text, "stop": False}

    def sign_of_life(self) -> Iterator[Json]:
        yield {"content": "", "stop": False}

    def closing(self) -> Iterator[Json]:
        yield self.whole([Piece()])


class TokenizeFields(Fields):
    unsupported = {"with_pieces": (False,), "parse_special": (True,)}

    content: str = ""
    add_special: bool = False


class DetokenizeFields(Fields):
    tokens: list[int] = Field([], fail_fast=True)


def tokenize(service: Service, body: bytes) -> JSONResponse:
    fields, tokenizer = TokenizeFields.parse(body), service.tokenizer
    ids = encode_within(tokenizer, fields.content, service.most_tokenized)
    skip = 0 if fields.add_special else len(tokenizer.start_tokens)
    return JSONResponse({"tokens": ids[skip:]})


def detokenize(service: Service, body: bytes) -> JSONResponse:
    tokens = DetokenizeFields.parse(body).tokens
    if len(tokens) > service.most_tokenized:
        raise Refusal(f"at most {service.most_tokenized} tokens can be converted at once", "tokens")
    service.model.check_ids({*tokens})
    return JSONResponse({"content": service.tokenizer.decode(tokens)})
