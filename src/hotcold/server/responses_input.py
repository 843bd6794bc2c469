"""A request to OpenAI's responses, translated to a conversation. Nothing is ever stored."""

from functools import cached_property
from typing import Any

from pydantic import Field

from hotcold.chat.messages import MOST_MESSAGES, Conversation, read_response_format
from hotcold.server.chatting import Chatting
from hotcold.server.fields import Fields, Generating
from hotcold.server.refusal import Refusal
from hotcold.server.responses_history import STATELESS, ResponseHistory
from hotcold.server.responses_tools import ResponseTools


class Text(Fields):
    format: dict[str, Any] | None = None


class ResponseFields(Chatting):
    unsupported = {
        **Generating.unsupported,
        "background": (False,),
        "prompt": (),
        "top_logprobs": (0,),
    }

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    previous_response_id: Any = None
    stored_conversation: Any = Field(None, alias="conversation")

    @cached_property
    def known_tools(self) -> ResponseTools:
        """After `conversation`, also those that the history adds."""
        return ResponseTools(self.tools)

    def conversation(self, think: bool | None = None) -> Conversation:
        if self.previous_response_id or self.stored_conversation:
            name = "previous_response_id" if self.previous_response_id else "conversation"
            raise Refusal(f"{name}: {STATELESS}", name, code="unsupported_parameter")
        items = self.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list) or len(items) > MOST_MESSAGES:
            raise Refusal(f"input must be text or a list of up to {MOST_MESSAGES:,} items", "input")
        history = ResponseHistory(self.instructions, self.known_tools)
        messages = history.read(items, "input")
        return Conversation(
            messages,
            tools=self.known_tools.choose(self.tool_choice, self.parallel_tool_calls),
            schema=read_response_format(history.format or self.text.format, "text.format"),
            thinking_budget=self.budget(),
            options=self.template_options(think, history.effort),
        )
