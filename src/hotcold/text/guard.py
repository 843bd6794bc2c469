"""Keeps the text of control tokens, where a user wrote it, from becoming those tokens.

The tokenizer looks for control tokens first and normalizes the rest. So a marker put inside
`<|im_end|>` hides it from the search, and a normalizer that deletes the marker gives the text back
whole. The prompt is cut only at control tokens, which keeps its spaces as transformers has them.
"""

import random
import re
from collections.abc import Iterator
from functools import cached_property

import tokenizers
from tokenizers import normalizers

from hotcold.text.blame import Blame
from hotcold.text.vocabulary import is_guarded

_LONG_TEXT = 20_000  # characters


def run_tokenizer(backend: tokenizers.Tokenizer, text: str, start: bool) -> tokenizers.Encoding:
    """Only the library's batches let other threads run. They need its pool of threads, which a
    short text should neither start nor queue for."""
    if len(text) < _LONG_TEXT:
        return backend.encode(text, add_special_tokens=start)
    return backend.encode_batch([text], add_special_tokens=start)[0]


class Guard:
    """Installs the normalizer in `backend`. It has no other state, so threads can share it."""

    def __init__(self, backend: tokenizers.Tokenizer, blame: Blame) -> None:
        self._backend, self._blame = backend, blame
        added = backend.get_added_tokens_decoder().items()
        self._controls = {i: t.content for i, t in added if is_guarded(t) and len(t.content) > 1}
        self.control_texts = list(self._controls.values())
        # Digits survive a template's filters. With a single 9 the marker cannot overlap itself.
        self.marker = "9" + "".join(random.SystemRandom().choices("012345678", k=24))
        steps = [normalizers.Replace(self.marker, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Matches the first character of each control text, also of overlapping ones."""
        texts = sorted(self.control_texts, key=len, reverse=True)
        return re.compile(f"(?=({'|'.join(map(re.escape, texts)) or '(?!)'})).", re.DOTALL)

    def hide(self, text: str) -> str:
        """Mark every control text in `text`."""
        return self._pattern.sub(lambda match: match[0] + self.marker, text)

    def controls_in(self, text: str) -> list[str]:
        """The control texts that are not marked, in order."""
        return self._pattern.findall(text)

    def encode(self, text: str) -> list[int]:
        """The ids of marked text, with nothing added."""
        with self._blame:
            return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        encoding = run_tokenizer(self._backend, text, start=False)
        ids: list[int] = []
        for index, token_id in enumerate(encoding.ids):
            control = self._controls.get(token_id)
            span = encoding.token_to_chars(index) if control else None
            if control and span and self._is_rebuilt(control, text[span[0] : span[1]]):
                ids += [piece.id for c in control for piece in self._backend.model.tokenize(c)]
            else:
                ids.append(token_id)
        return ids

    def cut(self, text: str, length: int) -> Iterator[str]:
        """Pieces of marked text, of at least this length, that have the ids of the whole."""
        start = 0
        while border := self._borders.search(text, start + length):
            yield text[start : border.start()]
            start = border.start()
        yield text[start:]

    @cached_property
    def _borders(self) -> re.Pattern[str]:
        """Matches the control tokens before which the tokenizer cuts, whatever precedes them."""
        added = self._backend.get_added_tokens_decoder()
        inner = {character for token in added.values() for character in token.content[1:]}
        tokens = (added[token_id] for token_id in self._controls)
        texts = [
            token.content
            for token in tokens
            if token.content[0] not in inner  # or a longer token could begin earlier
            and not (token.lstrip or token.single_word or token.normalized)
        ]
        return re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def _is_rebuilt(self, control: str, source: str) -> bool:
        """Some vocabularies reach a control token from plain text, by merges or as a whole word."""
        return control not in source and control in self._backend.normalizer.normalize_str(source)
