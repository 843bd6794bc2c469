"""OpenAI's chat completions."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from hotcold.chat.messages import (
    MOST_MESSAGES,
    Conversation,
    read_messages,
    read_options,
    read_response_format,
)
from hotcold.chat.tools import read_tools
from hotcold.engine.choice import Piece
from hotcold.engine.request import MOST_LOGPROBS
from hotcold.server.fields import Generating, thinking_options
from hotcold.server.openai import OpenAIFields, OpenAIReply
from hotcold.server.refusal import Refusal
from hotcold.server.reply import Json
from hotcold.server.service import Service

# Clients add fields of their own to a message, which are not for the template.
_MESSAGE_FIELDS = (
    "role",
    "content",
    "name",
    "tool_calls",
    "tool_call_id",
    "reasoning_content",
    "reasoning",
)


class ChatFields(OpenAIFields):
    unsupported = {
        **Generating.unsupported,
        "functions": ([],),
        "function_call": ("none", "auto"),
        "audio": (),
        "modalities": (["text"],),
        "web_search_options": (),
        "echo": (False,),
    }

    messages: list[Any] = Field(min_length=1, max_length=MOST_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, max_length=32)
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise Refusal(
                "add_generation_prompt can be false only with continue_final_message",
                "add_generation_prompt",
            )
        return Conversation(
            read_messages(list(map(_known_fields, self.messages))),
            tools=read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            schema=read_response_format(self.response_format),
            options=read_options(
                thinking_options(self.reasoning_effort) | self.chat_template_kwargs
            ),
            continues=self.continue_final_message,
        )


def _known_fields(message: object) -> object:
    if not isinstance(message, dict):
        return message
    if message.get("function_call"):
        reason = "function_call is not supported; use tool_calls"
        raise Refusal(reason, "messages", code="unsupported_parameter")
    return {name: message[name] for name in _MESSAGE_FIELDS if name in message}


class ChatCompletion(OpenAIReply):
    kinds = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: bytes) -> None:
        fields = ChatFields.parse(body)
        if fields.top_logprobs and not fields.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
        chat = service.chat_prompt(fields.conversation())
        top = fields.top_logprobs if fields.logprobs else None
        choices = service.chat_choices(fields, chat, fields.limit(None), top)
        super().__init__(service, choices, fields, chat)
        self._calls_sent = [0] * len(choices)

    def events(self, index: int, piece: Piece, first: bool) -> Iterator[Json]:
        if first:
            # The role goes alone: the `openai` package counts a first chunk's logprobs twice.
            yield from super().events(index, Piece(), first=True)
        yield from super().events(index, piece, first=False)

    def content(self, index: int, piece: Piece, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = piece.text or (None if piece.tool_calls else "")
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            message["tool_calls"] = self._calls(index, piece)
        content: Json = {"delta" if self.fields.stream else "message": message}
        if self.choices[index].request.logprobs is not None:
            content["logprobs"] = {"content": self._entries(index, piece), "refusal": None}
        return content

    def _calls(self, index: int, piece: Piece) -> list[Json]:
        calls = [call.to_dict() for call in piece.tool_calls]
        if not self.fields.stream:
            return calls
        before = self._calls_sent[index]
        self._calls_sent[index] += len(calls)
        return [{"index": number} | call for number, call in enumerate(calls, before)]

    def _entries(self, index: int, piece: Piece) -> list[Json]:
        choice, scores = self.choices[index], piece.scores
        if piece.finish_reason and choice.transcript.ended:
            scores = [score for score in scores if score.token != choice.tokens[-1]]
        return [
            self._entry(score.token, score.logprob)
            | {"top_logprobs": [self._entry(*pair) for pair in score.top]}
            for score in scores
        ]

    def _entry(self, token: int, logprob: float | None) -> Json:
        name, data = self.spelling(token)
        return {"token": name, "logprob": logprob, "bytes": list(data)}
