"""The replies of OpenAI's responses, whole and as events."""

import time
from collections.abc import Iterator
from itertools import count

from hotcold.chat.tools import ToolCall
from hotcold.chat.values import Json
from hotcold.server.blocks import Block, BlockReply
from hotcold.server.refusal import describe
from hotcold.server.responses_input import ResponseFields
from hotcold.server.service import Service

_ID_PREFIXES = {
    "reasoning": "rs",
    "text": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# By a block's kind: its events' name, and the field of the last one. A search has no such events.
_STREAMS = {
    "reasoning": ("reasoning_text", "text"),
    "text": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class ModelResponse(BlockReply):
    def __init__(self, service: Service, body: bytes) -> None:
        self._fields = fields = ResponseFields.parse(body)
        super().__init__(service, fields, fields.max_output_tokens)
        self._created, self._numbers = int(time.time()), count()

    def so_far(self) -> Json:
        fields, is_cut = self._fields, self.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created,
            "model": self.service.name,
            "status": status if self.finish_reason else "in_progress",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, whole=True) for block in self.blocks],
            "instructions": fields.instructions,
            "max_output_tokens": fields.max_output_tokens,
            "parallel_tool_calls": fields.parallel_tool_calls,
            "tool_choice": fields.tool_choice,
            "tools": fields.tools,
            "store": False,
            "usage": self._usage() if self.finish_reason else None,
        }

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self.so_far())
        yield self._event("in_progress", response=self.so_far())

    def sign_of_life(self) -> Iterator[Json]:
        """Codex counts events, not comments. What may be long is left out of this one."""
        brief: Json = self.so_far() | {"output": [], "tools": [], "instructions": None}
        yield self._event("in_progress", response=brief)

    def block_begins(self, index: int, block: Block) -> Iterator[Json]:
        item = self._item(block, whole=False)
        yield self._event("output_item.added", output_index=index, item=item)
        if not block.call:
            place = self._place(index, block)
            yield self._event("content_part.added", **place, part=_part(block, ""))

    def block_grows(self, index: int, block: Block, text: str) -> Iterator[Json]:
        if self._kind(block) in _STREAMS:
            delta = self._text(block) if block.call else text  # a call arrives whole
            yield self._text_event("delta", index, block, {"delta": delta})

    def block_ends(self, index: int, block: Block) -> Iterator[Json]:
        kind, item = self._kind(block), self._item(block, whole=True)
        if kind in _STREAMS:
            _, field = _STREAMS[kind]
            named = {"name": item["name"]} if kind == "function_call" else {}
            yield self._text_event("done", index, block, {field: self._text(block)} | named)
        if not block.call:
            part = _part(block, block.text)
            yield self._event("content_part.done", **self._place(index, block), part=part)
        yield self._event("output_item.done", output_index=index, item=item)

    def closing(self) -> Iterator[Json]:
        response = self.so_far()
        yield self._event(response["status"], response=response)

    def failure(self, error: Exception) -> Json:
        details = {"code": "server_error", "message": describe(error)[1]["error"]["message"]}
        response = self.so_far() | {"status": "failed", "error": details}
        return self._event("failed", response=response)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, stage: str, index: int, block: Block, fields: Json) -> Json:
        if block.kind == "text":
            fields = fields | {"logprobs": []}
        stream, _ = _STREAMS[self._kind(block)]
        return self._event(f"{stream}.{stage}", **self._place(index, block), **fields)

    def _kind(self, block: Block) -> str:
        """Its own, or the type of its call."""
        if block.call:
            return self._fields.known_tools.origin(block.call.name).call_type
        return block.kind

    def _text(self, block: Block) -> str:
        if block.call and self._kind(block) == "custom_tool_call":
            return block.call.free_text
        return block.text

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._kind(block)]}_{block.id}"

    def _place(self, index: int, block: Block) -> Json:
        place: Json = {"item_id": self._id(block), "output_index": index}
        return place if block.call else place | {"content_index": 0}

    def _item(self, block: Block, whole: bool) -> Json:
        """Unless `whole`, as it is before its first delta."""
        item: Json = {"id": self._id(block), "status": "completed" if whole else "in_progress"}
        if block.call:
            return item | self._call_fields(block.call, self._text(block) if whole else "")
        if whole and self.finish_reason == "length" and block is self.blocks[-1]:
            item["status"] = "incomplete"
        item["content"] = [_part(block, block.text)] if whole else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _call_fields(self, call: ToolCall, text: str) -> Json:
        origin = self._fields.known_tools.origin(call.name)
        fields: Json = {"type": origin.call_type, "call_id": call.id}
        if origin.call_type == "tool_search_call":
            return fields | {"execution": "client", "arguments": call.arguments}
        if origin.namespace:
            fields["namespace"] = origin.namespace
        _, field = _STREAMS[origin.call_type]
        return fields | {"name": origin.name, field: text}

    def _usage(self) -> Json:
        choice = self.choice
        cached = {"cached_tokens": choice.usage.cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": len(choice.prompt),
            "input_tokens_details": cached,
            "output_tokens": len(choice.tokens),
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": len(choice.prompt) + len(choice.tokens),
        }


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
