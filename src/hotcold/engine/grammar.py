"""JSON and JSON Schema as masks of the tokens that may come next, through llguidance."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hotcold.engine.grammar_trial import survives
from hotcold.engine.schema import json_rule
from hotcold.errors import InputError
from hotcold.text.settings import one_line
from hotcold.text.tokenizer import Tokenizer

_SOURCE_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| (?s:.*)")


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
        self._size, self.control_tokens = size, tokenizer.control_tokens
        try:
            self._vocabulary = LLTokenizer(
                tokenizer.to_json(), max(size, tokenizer.vocab_size), sorted(ends)
            )
        except ValueError as error:
            raise InputError(f"this tokenizer cannot be held to JSON: {_reason(error)}") from None

    def compile(self, schema: Mapping[str, Any]) -> Grammar:
        return self.compile_lark(f"start: {json_rule(schema)}")

    def compile_lark(self, rules: str) -> Grammar:
        """A grammar in llguidance's Lark syntax, which `json_rule` writes for each schema in it."""
        # To work out all the text that a grammar forces can take a step seconds.
        source = '%llguidance {"no_forcing": true}\n' + rules
        if not survives(source):
            raise InputError("the schema is too large or too deeply nested to be compiled")
        limits = LLParserLimits(verbose_errors=False)
        return Grammar(LLMatcher(self._vocabulary, source, log_level=0, limits=limits), self._size)


def _reason(error: object) -> str:
    """Without the place in the Lark source, which the user never saw."""
    return one_line(_SOURCE_PLACE.sub("", str(error)))[:300]
