"""The replies of Anthropic's messages, whole and as events."""

from collections.abc import Iterator
from itertools import count

from starlette.responses import JSONResponse

from hotcold.chat.values import Json
from hotcold.server.anthropic_input import MessageFields
from hotcold.server.blocks import Block, BlockReply
from hotcold.server.service import Service

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Four minutes' worth. No more often, since a client may take any message_delta for the end.
PINGS_PER_DELTA = 24


class Message(BlockReply):
    path = "/v1/messages"

    def __init__(self, service: Service, body: bytes) -> None:
        fields = MessageFields.parse(body)
        super().__init__(service, fields, fields.max_tokens)
        self._waits = count(1)

    def so_far(self) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.service.name,
            "content": [_content(block, whole=True) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def opening(self) -> Iterator[Json]:
        # The prefix cache has not been searched yet, so `closing` gives the usage again.
        yield {"type": "message_start", "message": self.so_far()}

    def sign_of_life(self) -> Iterator[Json]:
        """Claude Code gives up after ten minutes of nothing but pings, so they do not suffice."""
        if self.blocks:
            yield from self.block_grows(len(self.blocks) - 1, self.blocks[-1], "")
        elif next(self._waits) % PINGS_PER_DELTA:
            yield {"type": "ping"}
        else:
            yield {"type": "message_delta", "delta": self._ending(), "usage": {"output_tokens": 0}}

    def block_begins(self, index: int, block: Block) -> Iterator[Json]:
        empty = _content(block, whole=False)
        yield {"type": "content_block_start", "index": index, "content_block": empty}

    def block_grows(self, index: int, block: Block, text: str) -> Iterator[Json]:
        deltas = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }
        yield {"type": "content_block_delta", "index": index, "delta": deltas[block.kind]}

    def block_ends(self, index: int, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": block.id}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _ending(self) -> Json:
        found = self.choice.transcript.stop_string if self.finish_reason == "stop" else None
        reason = "stop_sequence" if found else _STOP_REASONS.get(self.finish_reason or "")
        return {"stop_reason": reason, "stop_sequence": found}

    def _usage(self) -> Json:
        cached = self.choice.usage.cached_tokens
        return {
            "input_tokens": len(self.choice.prompt) - cached,  # Anthropic counts the two apart
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.choice.tokens) if self.finish_reason else 0,
        }


def _content(block: Block, whole: bool) -> Json:
    """Unless `whole`, as it is before its first delta."""
    if call := block.call:
        arguments = call.arguments if whole else {}
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    text = block.text if whole else ""
    if block.kind == "text":
        return {"type": "text", "text": text}
    # Nothing checks the signature, but clients send back only the thinking that has one.
    return {"type": "thinking", "thinking": text, "signature": block.id if whole else ""}


def count_tokens(service: Service, body: bytes) -> JSONResponse:
    conversation = MessageFields.parse(body).conversation(service.settings.think)
    chat = service.chat_prompt(conversation, service.most_tokenized)
    return JSONResponse({"input_tokens": len(chat.tokens)})
