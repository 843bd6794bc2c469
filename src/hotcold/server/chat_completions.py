"""The replies of OpenAI's chat completions, whole and as chunks."""

from collections.abc import Iterator

from hotcold.chat.tools import ToolCall
from hotcold.chat.values import Json
from hotcold.engine.choice import Piece
from hotcold.server.chat_input import ChatFields
from hotcold.server.openai import OpenAIReply
from hotcold.server.refusal import Refusal
from hotcold.server.service import Service


class ChatCompletion(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object, streamed_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: bytes) -> None:
        fields = ChatFields.parse(body)
        if fields.top_logprobs and not fields.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
        chat = service.chat_prompt(fields.conversation(service.settings.think))
        top = fields.top_logprobs if fields.logprobs else None
        prompts = [service.prompt(chat.tokens)]
        choices = service.choices(fields, prompts, fields.limit(None), top=top, chat=chat)
        super().__init__(service, choices, fields, chat)
        self._custom = {tool.name for tool in chat.conversation.tools.offered if tool.custom}
        self._calls_sent = [0] * len(choices)

    def events(self, index: int, piece: Piece) -> Iterator[Json]:
        if index not in self._begun:
            # The role goes alone: the `openai` package counts a first chunk's logprobs twice.
            yield self._chunk(index, Piece())
        yield from super().events(index, piece)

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
        calls = [self._call(call) for call in piece.tool_calls]
        if not self.fields.stream:
            return calls
        before = self._calls_sent[index]
        self._calls_sent[index] += len(calls)
        return [{"index": number} | call for number, call in enumerate(calls, before)]

    def _call(self, call: ToolCall) -> Json:
        if call.name not in self._custom:
            return call.to_dict()
        custom = {"name": call.name, "input": call.free_text}
        return {"id": call.id, "type": "custom", "custom": custom}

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
