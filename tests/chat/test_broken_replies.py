"""Replies that no grammar held, and schemas that make no sense: neither may end in a crash."""

from random import Random

import pytest

from benchmarks.serving.long_calls import NOTATIONS, PARAMETERS
from hotcold.chat.parser import Parsed, ReplyParser
from hotcold.chat.patterns import holds
from hotcold.chat.response_template import read_response_template
from hotcold.chat.tools import Tool
from hotcold.errors import InputError
from hotcold.grammar.argument_rules import arguments_rule
from hotcold.grammar.lark import Lark

ARGUMENTS = {"text": 'a "b" <c>\n', "numbers": [1, 2.5], "rows": [{"id": 1, "name": "}]"}]}


def read(rules, pieces, ended=True):
    parser, reply = ReplyParser(rules, {"save": PARAMETERS}), Parsed()
    for piece in pieces:
        reply.extend(parser.push(piece))
    reply.extend(parser.finish(ended))
    return reply.text, reply.reasoning, [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_damaged_call_reads_the_same_wherever_it_is_cut(name):
    notation, random = NOTATIONS[name], Random(name)
    for _ in range(150):
        text = notation.write(ARGUMENTS) * 2
        for _ in range(random.randint(1, 3)):
            at, source = random.randrange(len(text)), random.randrange(len(text))
            inserted = text[source : source + random.choice([0, 1, 12])]
            text = text[:at] + inserted + text[at + random.choice([0, 1, 5, 12]) :]
        ended = random.random() < 0.7
        assert read(notation.rules, text, ended) == read(notation.rules, [text], ended), text


def test_a_malformed_call_is_text_and_the_next_is_still_read():
    notation = NOTATIONS["JSON"]
    reply = '<tool_call>{"name": "save", </tool_call>' + notation.write({})
    assert read(notation.rules, reply) == ('{"name": "save", </tool_call>', "", [("save", {})])


@pytest.mark.parametrize(
    ("content", "options", "written"),
    [
        ("json", {}, '{"name": "save", "arguments": {"text": "a</call>"}}'),
        ("json", {"unquoted_keys": True}, ' {name : "save", arguments: {text: "a</call>"}}'),
        ("json", {"string_delims": [["«", "»"]]}, "{name:«save»,arguments:{text:«a</call>»}}"),
        ("python-call-list", {}, "[save(text='''a</call>''')]"),
    ],
)
def test_a_response_templates_closer_may_stand_in_a_string(content, options, written):
    region = {"open": "<call>", "close": "</call>", "content": content, "content_args": options}
    rules = read_response_template({"fields": {"tool_calls": region}}).calls
    for closing in ("</call>", ""):
        assert read(rules, f"<call>{written}{closing}") == (
            "",
            "",
            [("save", {"text": "a</call>"})],
        )


def test_any_json_in_place_of_a_schema_gives_rules_or_a_refusal():
    random = Random(0)
    keywords = [
        "type", "properties", "required", "items", "prefixItems", "enum", "const", "$ref", "allOf",
        "anyOf", "oneOf", "additionalProperties", "patternProperties", "minItems", "maxItems",
        "minProperties", "maxProperties", "maxLength", "pattern", "format", "a",
    ]  # fmt: skip
    leaves = [
        "object",
        "array",
        "string",
        "a",
        "(",
        "#",
        "#/items",
        -1,
        0,
        2,
        1.5,
        True,
        False,
        None,
    ]

    def value(depth):
        kind = random.random() if depth else 1
        if kind < 0.55:
            return {key: value(depth - 1) for key in random.sample(keywords, random.randint(0, 3))}
        if kind < 0.7:
            return [value(depth - 1) for _ in range(random.randint(0, 2))]
        return random.choice(leaves)

    refusals = 0
    for notation in ["json", "xml", "glm", "gemma"] * 250:
        schema = {"properties": {"a": value(4)}, random.choice(keywords[1:]): value(3)}
        try:
            arguments_rule(Lark({}), Tool("f", "", schema), notation)
        except InputError:
            refusals += 1
    assert 0 < refusals < 500


def test_a_costly_schema_is_given_up():
    product = {"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 1}]} for _ in range(40)]}
    with pytest.raises(InputError, match="merges too many"):
        arguments_rule(Lark({}), Tool("f", "", {"properties": {"a": product}}), "json")
    assert not holds("12", "^[a-z]{2}$") and holds("12", "^((a{1000}){1000}){1000}$")
