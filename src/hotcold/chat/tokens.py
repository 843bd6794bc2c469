"""A reply's tokens, on their way through its parser."""

from hotcold.chat.parser import Parsed
from hotcold.chat.prompt import ChatPrompt
from hotcold.chat.thinking_budget import ThinkingBudget
from hotcold.chat.tools import ToolCall
from hotcold.text.stream import StreamDecoder
from hotcold.text.tokenizer import Tokenizer


class TokenParser:
    """Returns the answer's text as it comes, and keeps the reasoning and the calls for `take`."""

    def __init__(self, tokenizer: Tokenizer, prompt: ChatPrompt) -> None:
        self._tokenizer, self._parser = tokenizer, prompt.parser()
        before = prompt.tokens if prompt.conversation.continues else []
        self._decoder = StreamDecoder(tokenizer, before)
        self._parts: list[str | ToolCall] = []
        self._budget = ThinkingBudget(tokenizer, prompt)

    def dictated(self) -> int | None:
        may_close = self._parser.is_thinking and not self._decoder.in_character
        return self._budget.next_token(may_close, self._parser.in_marker)

    def push(self, token: int) -> str:
        self._budget.spend(token, self._parser.is_thinking)
        if self._tokenizer.is_text(token):
            return self._keep(self._parser.push(self._decoder.push(token)))
        name = self._tokenizer.token_name(token)
        if name not in self._tokenizer.control_tokens:  # it only pads the embedding
            return ""
        return self._keep(self._parser.push(name, control=True))

    def flush(self, ended: bool) -> str:
        text = self._keep(self._parser.push(self._decoder.flush()))
        return text + self._keep(self._parser.finish(ended))

    def take(self) -> list[str | ToolCall]:
        """Since the last call. A string is a piece of reasoning."""
        parts, self._parts = self._parts, []
        return parts

    def _keep(self, parsed: Parsed) -> str:
        if parsed.reasoning:
            self._parts.append(parsed.reasoning)
        self._parts += parsed.tool_calls
        return parsed.text
