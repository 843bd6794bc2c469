"""A request to Anthropic's messages, translated to a conversation in OpenAI's shapes."""

import re
from typing import Any

from pydantic import Field

from hotcold.chat.messages import (
    MOST_MESSAGES,
    Conversation,
    read_messages,
    read_options,
)
from hotcold.chat.parts import MOST_PARTS, text_of
from hotcold.chat.tools import MOST_TOOLS, Tools, read_tools
from hotcold.server.fields import Fields, Generating
from hotcold.server.refusal import Refusal
from hotcold.server.reply import Json

# Claude Code begins its system prompt with this line. It changes with every request, and nothing
# after it could be found in the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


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
