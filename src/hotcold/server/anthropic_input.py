"""A request to Anthropic's messages, translated to a conversation in OpenAI's shapes."""

import re
from typing import Any

from pydantic import Field

from hotcold.chat.messages import MOST_MESSAGES, Conversation
from hotcold.chat.parts import text_of
from hotcold.server.anthropic_history import AnthropicHistory, read_tool
from hotcold.server.chatting import LONGEST_EFFORT, Chatting
from hotcold.server.fields import Fields, Generating
from hotcold.server.refusal import Refusal
from hotcold.server.toolbox import Toolbox

# Claude Code begins its system prompt with this line. It changes with every request, and nothing
# after it could be found in the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_EMPTY_REPLY = {"role": "assistant", "content": ""}


class OutputFormat(Fields):
    body: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    format: OutputFormat | None = None
    effort: str | None = Field(default=None, max_length=LONGEST_EFFORT)


class MessageFields(Chatting):
    unsupported = {**Generating.unsupported, "mcp_servers": ([],), "container": ()}

    messages: list[Any] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Any = ""
    max_tokens: int | None = Field(None, ge=0)
    stop: Any = Field((), alias="stop_sequences")
    tools: list[Any] = []
    tool_choice: dict[str, Any] = {"type": "auto"}
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    thread: dict[str, Any] = {}

    def conversation(self, think: bool | None = None) -> Conversation:
        if self.thread.get("type") == "continue":
            reason = "thread: this server stores nothing, so send the whole conversation"
            raise Refusal(reason, "thread", code="unsupported_parameter")
        toolbox = self._toolbox()
        system = _BILLING_LINE.sub("", text_of(self.system, "system"))
        messages = AnthropicHistory(system, toolbox).read(self.messages, "messages")
        if len(messages) > 1 and messages[-1] == _EMPTY_REPLY:
            messages.pop()
        parallel = not self.tool_choice.get("disable_parallel_tool_use")
        tools = toolbox.choose(self._choice(), parallel)
        wanted = self.output_config.format or self.output_format
        is_begun = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return Conversation(
            messages,
            tools=tools,
            schema=wanted.body if wanted else None,
            thinking_budget=self.budget(),
            options=self.template_options(think, self.output_config.effort, needs_switch=True),
            # A grammar holds a reply from its first token, so under one a new reply begins.
            continues=is_begun and not (wanted or tools.required),
        )

    def _toolbox(self) -> Toolbox:
        tools = [read_tool(entry, f"tools[{index}]") for index, entry in enumerate(self.tools)]
        own = [(tool, entry) for tool, entry in zip(tools, self.tools, strict=True) if tool]
        # Anthropic's own search is not run here.
        client_searches = not (
            all(entry.get("defer_loading") for _, entry in own)
            or any(str(entry.get("type")).startswith("tool_search_tool") for entry in self.tools)
        )
        toolbox = Toolbox()
        for tool, entry in own:
            toolbox.declare(tool, entry, client_searches)
        return toolbox

    def _choice(self) -> object:
        match self.tool_choice:
            case {"type": "auto" | "none" as choice}:
                return choice
            case {"type": "any"}:
                return "required"
            case {"type": "tool", "name": name}:
                return {"type": "function", "function": {"name": name}}
        raise Refusal("tool_choice.type must be auto, any, none, or tool with a name")
