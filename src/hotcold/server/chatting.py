"""What the three chat routes' requests have in common: how much the model is to think.

Each server and provider has its own fields for that, and proxies pass them on to any route.
"""

from abc import abstractmethod
from typing import Any, TypeVar

from pydantic import AliasChoices, Field, model_validator

from hotcold.chat.messages import Conversation, read_options
from hotcold.chat.values import Json
from hotcold.server.fields import Fields, Generating

T = TypeVar("T")

LONGEST_EFFORT = 32  # characters
_NO_EFFORT = ("none", "minimal", "off", "disabled")
_BUDGET_NAMES = AliasChoices(
    "thinking_budget",  # DashScope's
    "thinking_token_budget",  # vLLM's
    "reasoning_budget_tokens",  # llama.cpp's two
    "thinking_budget_tokens",
)


class Thinking(Fields):
    """Anthropic's."""

    type: str | None = None
    budget_tokens: int | None = Field(default=None, ge=-1)

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, data: Any) -> Any:
        if isinstance(data, bool):
            return {"type": "enabled" if data else "disabled"}
        return {"type": data} if isinstance(data, str) else data

    @property
    def enabled(self) -> bool | None:
        return None if self.type is None else self.type not in _NO_EFFORT


class Reasoning(Fields):
    """OpenAI's, with what OpenRouter adds."""

    effort: str | None = Field(default=None, max_length=LONGEST_EFFORT)
    enabled: bool | None = None
    max_tokens: int | None = Field(default=None, ge=-1)

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, data: Any) -> Any:
        if isinstance(data, bool):
            return {"enabled": data}
        return {"effort": data} if isinstance(data, str) else data


class Chatting(Generating):
    mends_text = True

    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None
    thinking: Thinking = Thinking()
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = Field(None, max_length=LONGEST_EFFORT)
    thinking_budget: int | None = Field(None, ge=-1, validation_alias=_BUDGET_NAMES)

    @abstractmethod
    def conversation(self, think: bool | None = None) -> Conversation:
        """`think` is the server's default, for a request that is silent."""

    def template_options(
        self, default: bool | None, effort: str | None = None, needs_switch: bool = False
    ) -> Json:
        """`effort` comes before the fields' own. If no switch says whether to think, an effort or
        a budget does, and then the `default`. With `needs_switch`, only a switch or the default
        can turn thinking on."""
        effort = effort or self.reasoning_effort or self.reasoning.effort
        think = _first(self.enable_thinking, self.thinking.enabled, self.reasoning.enabled)
        if think is None and needs_switch and not default:
            think = False
        elif think is None and effort:
            think = effort not in _NO_EFFORT
        elif think is None:
            think = True if self.budget() else default
        options: Json = {} if think is None else {"enable_thinking": think}
        if think and effort:
            options["reasoning_effort"] = effort
        return read_options(options | self.chat_template_kwargs)

    def budget(self) -> int | None:
        """Tokens of thinking. Clients write -1 for no limit."""
        given = _first(self.thinking_budget, self.thinking.budget_tokens, self.reasoning.max_tokens)
        return None if given == -1 else given


def _first(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)
