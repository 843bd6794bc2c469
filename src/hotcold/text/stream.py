"""Text from tokens that arrive one at a time."""

import codecs
from collections.abc import Sequence
from itertools import islice

from hotcold.text.tokenizer import Tokenizer

_LONGEST_PARTIAL_CHARACTER = 3  # bytes, so at most that many tokens


class StreamDecoder:
    """Gives the text that continues a prompt, in whole characters, at a fixed cost per token."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._first = True
        # The prompt decides whether a leading space is kept, and may end inside a character.
        backwards = filter(tokenizer.is_text, reversed(prompt_ids))
        for token_id in reversed(list(islice(backwards, _LONGEST_PARTIAL_CHARACTER))):
            self.push(token_id)

    @property
    def in_character(self) -> bool:
        """Whether the last token left one unfinished."""
        return bool(self._utf8.getstate()[0])

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        if not self._tokenizer.is_text(token_id):
            return ""
        data = self._tokenizer.token_bytes(token_id, first=self._first)
        self._first = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """U+FFFD if the output ended inside a character, else nothing."""
        return self._utf8.decode(b"", final=True)
