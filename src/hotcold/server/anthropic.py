"""Anthropic's messages, translated to and from a conversation in OpenAI's shapes."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import Field
from starlette.responses import JSONResponse

from hotcold.chat.messages import (
    MOST_MESSAGES,
    MOST_PARTS,
    Conversation,
    read_messages,
    read_options,
    text_of,
)
from hotcold.chat.tools import MOST_TOOLS, Tools, read_tools
from hotcold.server.blocks import Block, BlockReply
from hotcold.server.fields import Fields, Generating
from hotcold.server.refusal import Refusal, describe_for_anthropic
from hotcold.server.reply import Json
from hotcold.server.service import Service

# Claude Code begins its system prompt with this line. It changes with every request, and nothing
# after it could be found in the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Thinking(Fields):
    type: str = "disabled"


class OutputFormat(Fields):
    body: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    format: OutputFormat | None = None
    effort: str | None = Field(default=None, max_length=32)


class MessageFields(Generating):
    unsupported = {**Generating.unsupported, "mcp_servers": ([],), "container": ()}

    messages: list[Any] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Any = ""
    max_tokens: int | None = Field(None, ge=0)
    stop: Any = Field((), alias="stop_sequences")
    tools: list[Any] = Field([], max_length=MOST_TOOLS)
    tool_choice: dict[str, Any] = {"type": "auto"}
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        system = _BILLING_LINE.sub("", text_of(self.system, "system"))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            messages += _translate(message, f"messages[{index}]")
            if len(messages) > MOST_MESSAGES:
                break  # to be refused below
        checked = read_messages(messages)
        options: Json = {"enable_thinking": self.thinking.type != "disabled"}
        if self.output_config.effort and options["enable_thinking"]:
            options["reasoning_effort"] = self.output_config.effort
        wanted = self.output_config.format or self.output_format
        return Conversation(
            checked,
            tools=self._tools(),
            schema=wanted.body if wanted else None,
            options=read_options(options | self.chat_template_kwargs),
            continues=checked[-1]["role"] == "assistant" and "tool_calls" not in checked[-1],
        )

    def _tools(self) -> Tools:
        choice: object
        match self.tool_choice:
            case {"type": "auto" | "none" as choice}:
                pass
            case {"type": "any"}:
                choice = "required"
            case {"type": "tool", "name": name}:
                choice = {"type": "function", "function": {"name": name}}
            case _:
                raise Refusal("tool_choice.type must be auto, any, none, or tool with a name")
        if not all(isinstance(tool, dict) for tool in self.tools):
            raise Refusal(
                "each of tools must be an object with a name and an input_schema", "tools"
            )
        functions = [
            {"function": tool | {"parameters": tool.get("input_schema")}}
            for tool in self.tools
            if tool.get("type") in (None, "custom")  # the others are run or defined by Anthropic
        ]
        return read_tools(functions, choice, not self.tool_choice.get("disable_parallel_tool_use"))


def _translate(message: object, place: str) -> list[Json]:
    """Each tool result becomes a message of its own, before the text that came with it."""
    match message:
        case {"role": role, "content": str(text)}:
            return [{"role": role, "content": text}]
        case {"role": role, "content": list(blocks)} if len(blocks) <= MOST_PARTS:
            pass
        case _:
            raise Refusal(
                f"{place} needs a role, and text or up to {MOST_PARTS:,} blocks as content"
            )
    results, parts, thoughts, calls = [], [], [], []
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": call_id}:
                text = text_of(block.get("content") or "", f"a result in {place}")
                text = f"Error: {text}" if block.get("is_error") else text
                results.append({"role": "tool", "tool_call_id": call_id, "content": text})
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass
            case _:
                parts.append(block)
    rest = {"role": role, "content": text_of(parts, place), "tool_calls": calls}
    if thoughts:
        rest["reasoning_content"] = "\n".join(thoughts)
    return [*results, rest] if parts or calls or not results else results


class Message(BlockReply):
    path = "/v1/messages"

    def __init__(self, service: Service, body: bytes) -> None:
        fields = MessageFields.parse(body)
        super().__init__(service, fields, fields.conversation(), fields.max_tokens)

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
        yield {"type": "message_start", "message": self.so_far()}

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

    def failure(self, error: Exception) -> Json:
        return describe_for_anthropic(error)[1]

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
    chat = service.chat_prompt(MessageFields.parse(body).conversation(), service.most_tokenized)
    return JSONResponse({"input_tokens": len(chat.tokens)})
