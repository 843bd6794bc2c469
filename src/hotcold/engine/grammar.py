"""JSON and JSON Schema as masks of the tokens that may come next, through llguidance."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hotcold.errors import InputError
from hotcold.text.settings import one_line
from hotcold.text.tokenizer import Tokenizer


class Grammar:
    """Where one sequence stands in a schema."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size
        self._check()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._size)

    def allowed(self) -> np.ndarray:
        """(vocabulary,) bool."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the schema cannot be followed: {_reason(self._matcher.get_error())}")


class Grammars:
    """Compiles schemas for one vocabulary. Threads can share it."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Collection[int]) -> None:
        if not ends:
            raise InputError("this model has no end token, so it cannot be held to JSON")
        self._size = size
        try:
            self._vocabulary = LLTokenizer(
                tokenizer.to_json(), max(size, tokenizer.vocab_size), sorted(ends)
            )
        except ValueError as error:
            raise InputError(f"this tokenizer cannot be held to JSON: {_reason(error)}") from None

    def compile(self, schema: Mapping[str, Any]) -> Grammar:
        try:
            # With free white space, a small model may write nothing else until its limit.
            source = LLMatcher.grammar_from_json_schema(
                json.dumps(schema),
                overrides={
                    "whitespace_flexible": False,
                    "item_separator": ", ",
                    "key_separator": ": ",
                    "lenient": False,
                },
            )
        except (ValueError, RecursionError) as error:
            raise InputError(f"the schema cannot be followed: {_reason(error)}") from None
        limits = LLParserLimits(verbose_errors=False)
        return Grammar(LLMatcher(self._vocabulary, source, log_level=0, limits=limits), self._size)


def _reason(error: object) -> str:
    return one_line(error)[:300]
