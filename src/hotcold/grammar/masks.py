"""JSON and JSON Schema as masks of the tokens that may come next, through llguidance."""

import re
from collections.abc import Collection, Mapping
from copy import copy
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from hotcold.errors import InputError
from hotcold.grammar.schema import json_rule
from hotcold.grammar.trial import TOO_LARGE, reason_of, survives
from hotcold.text.tokenizer import Tokenizer

# Bytes of a compiled grammar, and more for each character of its source. Objects of 12 and of 300
# properties took 83 KB and 1.3 MB, and following one through 40 tokens took up to 175 KB more.
_GRAMMAR, _CHARACTER = 256 << 10, 128
_CHARACTER_OF_RULES = 56  # outside `%json`, which says more in less. 512 tools took 41
# In a string whose characters are counted, the lexer grows by so many bytes with each token's mask.
# So each copy of such a grammar is compiled anew, for itself, after so many tokens.
_COUNTING, _GROWTH, _RENEWAL = re.compile(r'"maxLength": (\d{1,9})|"pattern":'), 12 << 10, 256
# That goes through all its tokens again. To keep the time linear, a long reply waits until it has
# grown by this part of itself.
_RENEWAL_PART = 64
_TOKENS_ON_ONE_FUELLING = 128  # the lexer gets new fuel only with each mask
# Ten times the defaults, since every key that an object can still take is an item of a row.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)


class Grammar:
    """Where one sequence stands in a schema.

    Copies share a lexer, which grows with every reply, so each request compiles its own.
    """

    def __init__(self, vocabulary: LLTokenizer, source: str, size: int) -> None:
        self._vocabulary, self._source, self._size = vocabulary, source, size
        counts = {int(count or _RENEWAL) for count in _COUNTING.findall(source)}
        self._counted = sum(counts)  # characters, beyond which the lexer has nothing new to learn
        self._next_renewal = _RENEWAL
        schemas = sum(len(line) for line in source.split("\n") if "%json" in line)
        rules = len(source) - schemas
        self._bytes = _GRAMMAR + _CHARACTER * schemas + _CHARACTER_OF_RULES * rules
        self._tokens: list[int] = []
        self._matcher: LLMatcher | None = None
        self._compiled()

    def most_bytes(self, copies: int, tokens: int) -> int:
        """An estimate, for it and so many copies that run at once, each for so many tokens."""
        if not self._counted:
            return self._bytes
        renewed = copies if tokens >= _RENEWAL else 0
        growing = min(tokens, max(_RENEWAL, min(tokens // _RENEWAL_PART, self._counted)))
        return self._bytes * (1 + renewed) + _GROWTH * growing * max(renewed, 1)

    def copy(self) -> "Grammar":
        twin = copy(self)
        twin._matcher, twin._tokens = self._compiled().deep_copy(), self._tokens[:]
        return twin

    def allowed(self) -> np.ndarray:
        """(vocabulary,) bool: the tokens that may come next."""
        matcher = self._compiled()
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _check(matcher)
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        matcher = self._compiled()
        matcher.consume_token(token)
        _check(matcher)
        self._tokens.append(token)
        if self._counted and len(self._tokens) == self._next_renewal:
            self._next_renewal += max(_RENEWAL, len(self._tokens) // _RENEWAL_PART)
            self.shed()

    def shed(self) -> None:
        """Frees its memory. The next call works out again where it stands."""
        self._matcher = None

    def _compiled(self) -> LLMatcher:
        if self._matcher is None:
            self._matcher = LLMatcher(self._vocabulary, self._source, log_level=0, limits=_LIMITS)
            for start in range(0, len(self._tokens), _TOKENS_ON_ONE_FUELLING):
                self._matcher.compute_bitmask()
                self._matcher.consume_tokens(self._tokens[start : start + _TOKENS_ON_ONE_FUELLING])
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
            raise InputError(f"this tokenizer cannot be held to JSON: {reason_of(error)}") from None

    def compile(self, schema: Mapping[str, Any]) -> Grammar:
        return self.compile_lark(f"start: {json_rule(schema)}")

    def compile_lark(self, rules: str) -> Grammar:
        """A grammar in llguidance's Lark syntax, which `json_rule` writes for each schema in it."""
        # To work out all the text that a grammar forces can take a step seconds.
        source = '%llguidance {"no_forcing": true}\n' + rules
        if not survives(source):
            raise InputError(TOO_LARGE)
        return Grammar(self._vocabulary, source, self._size)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise InputError(f"the schema cannot be followed: {reason_of(matcher.get_error())}")
