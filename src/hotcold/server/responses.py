"""The replies of OpenAI's responses, whole and as events."""

import time
from collections.abc import Iterator
from itertools import count

from hotcold.server.blocks import Block, BlockReply
from hotcold.server.refusal import describe
from hotcold.server.reply import Json
from hotcold.server.responses_input import ResponseFields
from hotcold.server.service import Service

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ModelResponse(BlockReply):
    def __init__(self, service: Service, body: bytes) -> None:
        self._fields = fields = ResponseFields.parse(body)
        super().__init__(service, fields, fields.to_conversation(), fields.max_output_tokens)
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
        brief = self.so_far() | {"output": [], "tools": [], "instructions": None}
        yield self._event("in_progress", response=brief)

    def block_begins(self, index: int, block: Block) -> Iterator[Json]:
        item = self._item(block, whole=False)
        yield self._event("output_item.added", output_index=index, item=item)
        if not block.call:
            yield self._event("content_part.added", **_place(index, block), part=_part(block, ""))

    def block_grows(self, index: int, block: Block, text: str) -> Iterator[Json]:
        yield self._text_event("delta", index, block, {"delta": text})

    def block_ends(self, index: int, block: Block) -> Iterator[Json]:
        if block.call:
            name = self._fields.names_of(block.call.name)["name"]
            yield self._text_event("done", index, block, {"arguments": block.text, "name": name})
        else:
            yield self._text_event("done", index, block, {"text": block.text})
            part = _part(block, block.text)
            yield self._event("content_part.done", **_place(index, block), part=part)
        item = self._item(block, whole=True)
        yield self._event("output_item.done", output_index=index, item=item)

    def closing(self) -> Iterator[Json]:
        response = self.so_far()
        yield self._event(response["status"], response=response)

    def failure(self, error: Exception) -> Json:
        details = {"code": "server_error", "message": describe(error)[1]["error"]["message"]}
        return self._event(
            "failed", response=self.so_far() | {"status": "failed", "error": details}
        )

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, stage: str, index: int, block: Block, fields: Json) -> Json:
        if block.kind == "text":
            fields = fields | {"logprobs": []}
        return self._event(f"{_STREAMS[block.kind]}.{stage}", **_place(index, block), **fields)

    def _item(self, block: Block, whole: bool) -> Json:
        """Unless `whole`, as it is before its first delta."""
        item: Json = {"id": _item_id(block), "status": "completed" if whole else "in_progress"}
        if call := block.call:
            item |= {"type": "function_call", "call_id": call.id}
            return (
                item | self._fields.names_of(call.name) | {"arguments": block.text if whole else ""}
            )
        if whole and self.finish_reason == "length" and block is self.blocks[-1]:
            item["status"] = "incomplete"
        item["content"] = [_part(block, block.text)] if whole else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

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


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _place(index: int, block: Block) -> Json:
    place: Json = {"item_id": _item_id(block), "output_index": index}
    return place if block.call else place | {"content_index": 0}


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
