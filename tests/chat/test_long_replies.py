"""The work on a reply grows as its length does. `benchmarks long-calls` has the times."""

import sys

import pytest
from chat_templates import tool
from replies import Reply

from benchmarks.serving.long_calls import NOTATIONS, parse, pieces_of, replies
from hotcold.chat.body import Body
from hotcold.chat.parser import ReplyParser
from hotcold.grammar import masks as grammar_module


def work_on(notation, pieces, calls):
    """Calls of functions, and the characters that the parser and its reader have in hand."""
    work = 0

    def count(frame, event, argument):
        nonlocal work
        work += 1
        if event == "return" and frame.f_code is Body.text.__code__:
            work += len(argument)
        elif event == "return" and frame.f_code is Body.add.__code__:
            work += len(frame.f_locals["self"]._window)
        elif event == "call" and frame.f_code is ReplyParser._find.__code__:
            work += len(frame.f_locals["self"]._held)

    sys.setprofile(count)
    try:
        assert parse(notation, pieces) == calls
    finally:
        sys.setprofile(None)
    return work


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("cut", [pieces_of, lambda text: [(text, False)]], ids=["tokens", "whole"])
def test_four_times_the_reply_is_four_times_the_work(name, cut):
    notation = NOTATIONS[name]
    for short, long in zip(replies(notation, 1500), replies(notation, 6000), strict=True):
        works = [
            work_on(notation, cut(text), calls) / len(text) for _, text, calls in (short, long)
        ]
        assert works[1] < 1.25 * works[0], short[0]


def test_a_call_may_hold_more_values_than_a_request():
    numbers = {"numbers": [1] * 150_000}
    assert parse(NOTATIONS["JSON"], [(NOTATIONS["JSON"].write(numbers), False)]) == [numbers]


@pytest.fixture
def no_trial(monkeypatch):
    monkeypatch.setattr(grammar_module, "survives", lambda source: True)


def grammar_after(schema, opening):
    reply = Reply("mistral", [tool("f", v=schema)])
    assert reply.takes('[TOOL_CALLS]f[ARGS]{"v": ' + opening)
    return reply.grammar, reply.tokenizer.encode


def test_a_renewed_grammar_goes_over_each_token_a_bounded_number_of_times(no_trial, monkeypatch):
    monkeypatch.setattr(grammar_module, "_RENEWAL_PART", 4)
    grammar, encode = grammar_after({"type": "string", "pattern": "a"}, '"')
    replayed = 0
    for token in encode("a" * 20_000):
        grammar.advance(token)
        replayed += len(grammar._tokens) if grammar._matcher is None else 0
    assert 20_000 < replayed <= 5 * 20_000


def test_a_long_counted_string_is_followed_again_after_shedding(no_trial):
    grammar, encode = grammar_after({"type": "string", "maxLength": 30_000}, '"')
    (letter,), (quote,) = encode("a"), encode('"')
    grammar._tokens += [letter] * 30_000
    grammar.shed()
    assert grammar.allowed()[quote] and not grammar.allowed()[letter]


@pytest.mark.parametrize(
    ("schema", "opening", "unit", "closing"),
    [
        ({"type": "string", "maxLength": 10**6}, '"', "abc" * 25, '"}'),
        ({"items": {"properties": {"a": {}, "b": {}}}}, "[", '{"b": 1, "a": 2}, ', "{}]}"),
        ({"properties": {"a": {}}, "additionalProperties": True}, "{", '"k": 1, ', '"a": 1}}'),
    ],
)
def test_a_long_value_stays_within_the_grammars_limits(no_trial, schema, opening, unit, closing):
    grammar, encode = grammar_after(schema, opening)
    grammar._tokens += encode(unit) * 4000
    grammar.shed()
    for token in encode(closing):
        assert grammar.allowed()[token]
        grammar.advance(token)
