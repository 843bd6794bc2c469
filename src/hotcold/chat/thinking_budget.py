"""Closes a reply's thinking once it has had its tokens, so that an answer follows."""

from hotcold.chat.formats import THINK
from hotcold.chat.prompt import ChatPrompt
from hotcold.text.tokenizer import Tokenizer

_GRACE = 32  # tokens, in which any marker can be spelled


class ThinkingBudget:
    """For one reply. The model sees the closing marker as if it had written it."""

    def __init__(self, tokens: int, tokenizer: Tokenizer, prompt: ChatPrompt) -> None:
        self._left, self._closing = tokens, tokenizer.guard.encode(_closing_text(prompt))
        self._pending: list[int] = []  # of `_closing`, once it has begun

    def next_token(self, may_close: bool, in_marker: bool) -> int | None:
        """None leaves it to the model, which may finish a marker that ends its thinking."""
        if may_close and self._left <= (-_GRACE if in_marker else 0) and not self._pending:
            self._pending = self._closing[:]
        return self._pending[0] if self._pending else None

    def spend(self, token: int, is_thinking: bool) -> None:
        if is_thinking:
            self._left -= 1
        if self._pending:  # a grammar may have refused the token, and then it begins again
            self._pending = self._pending[1:] if token == self._pending[0] else []


def _closing_text(prompt: ChatPrompt) -> str:
    thinking, format = prompt.thinking, prompt.format
    if thinking is None:
        return ""
    text = f"\n{thinking.closer}" if thinking == THINK else thinking.closer
    if format and not prompt.conversation.tools.allowed:
        text += format.answer_opener  # or gpt-oss could begin another message of thinking
    return text
