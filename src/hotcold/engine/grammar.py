"""JSON and JSON Schema as masks of the tokens that may come next, through llguidance."""

import re
from collections.abc import Collection, Mapping
from copy import copy
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hotcold.engine.grammar_trial import survives
from hotcold.engine.schema import json_rule
from hotcold.errors import InputError
from hotcold.text.settings import one_line
from hotcold.text.tokenizer import Tokenizer

_SOURCE_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| (?s:.*)")
# Bytes of a compiled grammar, and more for each character of its source. Objects of 12 and of 300
# properties took 83 KB and 1.3 MB, and following one through 40 tokens took up to 175 KB more.
_GRAMMAR, _CHARACTER = 256 << 10, 128
# In a string whose characters are counted, the lexer grows by so many bytes with each token's mask.
# So each copy of such a grammar is compiled anew, for itself, after so many tokens.
_COUNTING, _GROWTH, _RENEWAL = re.compile(r'"(maxLength|pattern)":'), 12 << 10, 256


class Grammar:
    """Where one sequence stands in a schema.

    Copies share a lexer, which grows with every reply, so each request compiles its own.
    """

    def __init__(self, vocabulary: LLTokenizer, source: str, size: int) -> None:
        self._vocabulary, self._source, self._size = vocabulary, source, size
        self._counts = _COUNTING.search(source) is not None
        self._tokens: list[int] = []
        self._matcher: LLMatcher | None = None
        self._compiled()

    def most_bytes(self, copies: int, tokens: int) -> int:
        compiled = _GRAMMAR + _CHARACTER * len(self._source)
        if not self._counts:
            return compiled
        renewed = copies if tokens >= _RENEWAL else 0
        return compiled * (1 + renewed) + _GROWTH * min(tokens, _RENEWAL) * max(renewed, 1)

    def copy(self) -> "Grammar":
        twin = copy(self)
        twin._matcher, twin._tokens = self._compiled().deep_copy(), self._tokens[:]
        return twin

    def allowed(self) -> np.ndarray:
        """(vocabulary,) bool."""
        matcher = self._compiled()
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _check(matcher)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        matcher = self._compiled()
        matcher.consume_token(token)
        _check(matcher)
        self._tokens.append(token)
        if self._counts and len(self._tokens) % _RENEWAL == 0:
            self.shed()

    def shed(self) -> None:
        self._matcher = None

    def _compiled(self) -> LLMatcher:
        if self._matcher is None:
            limits = LLParserLimits(verbose_errors=False)
            self._matcher = LLMatcher(self._vocabulary, self._source, log_level=0, limits=limits)
            self._matcher.consume_tokens(self._tokens)
            _check(self._matcher)
        return self._matcher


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
        return Grammar(self._vocabulary, source, self._size)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise InputError(f"the schema cannot be followed: {_reason(matcher.get_error())}")


def _reason(error: object) -> str:
    """Without the place in the Lark source, which the user never saw."""
    return one_line(_SOURCE_PLACE.sub("", str(error)))[:300]
