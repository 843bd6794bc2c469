"""Arguments that were once lost or changed on their way through the grammar and the parser."""

from itertools import permutations

import pytest
from chat_templates import STYLES, tool
from replies import THOUGHTS, Reply
from written_calls import as_json, tokens_of, written_call

from hotcold.grammar import masks as grammar_module

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
NULLABLE = {"anyOf": [TEXT, {"type": "null"}]}
NOTATIONS = ["hermes", "qwen-xml", "glm", "gemma-4"]
TAGGED = ["qwen-xml", "glm"]


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    monkeypatch.setattr(grammar_module, "survives", lambda source: True)


def having(**properties):
    return tool("", **properties)["function"]["parameters"]


def begun(style, schema):
    reply = Reply(style, [{"type": "function", "function": {"name": "f", "parameters": schema}}])
    assert reply.takes(THOUGHTS.get(style, ""))
    return reply


def read(style, schema, written):
    """The arguments that arrive, or None if the grammar does not let the reply end so."""
    reply = begun(style, schema)
    if not (reply.takes_tokens(tokens_of(reply.tokenizer, written)) and reply.can_end()):
        return None
    ((_, arguments),) = reply.finish().calls
    return arguments


def arriving(style, schema, arguments, **spacing):
    return read(style, schema, written_call(style, "f", arguments, **spacing))


def arrives(style, schema, arguments, **spacing):
    return as_json(arriving(style, schema, arguments, **spacing)) == as_json(arguments)


def is_refused(style, schema, arguments):
    return arriving(style, schema, arguments) is None


@pytest.mark.parametrize("style", STYLES)
def test_keys_come_in_any_order_at_every_depth(style):
    inner = having(name=TEXT, first_=NUMBER, count_=NUMBER)
    schema = inner | {"$defs": {"Range": inner}}
    schema["properties"] = inner["properties"] | {"more": {"items": {"$ref": "#/$defs/Range"}}}
    for order in permutations([("name", "pump"), ("first", 80), ("count", 5)]):
        assert arrives(style, schema, {"more": [dict(order)]} | dict(order))


@pytest.mark.parametrize("style", NOTATIONS)
def test_required_keys_types_and_limits_still_hold(style):
    schema = having(n=NUMBER | {"maximum": 9}, o_=having(a=NUMBER, b_={"enum": ["x", "y"]}))
    assert arrives(style, schema, {"o": {"b": "x", "a": 1}, "n": 9})
    for wrong in ({"o": {"a": 1}}, {"n": 10}, {"n": "x"}, {"n": 1, "other": 1}):
        assert is_refused(style, schema, wrong)
    for inner in ({"b": "x"}, {"b": "z", "a": 1}, {"a": 1, "c": 1}):
        assert is_refused(style, schema, {"n": 1, "o": inner})


@pytest.mark.parametrize("style", NOTATIONS)
@pytest.mark.parametrize("others", [False, NUMBER])
def test_a_listed_key_cannot_come_twice(style, others):
    schema = having(one_=NUMBER, two_=NUMBER) | {"additionalProperties": others}
    written = written_call(style, "f", {"one": 1, "two": 2})
    assert read(style, schema, written) and not read(style, schema, written.replace("two", "one"))


@pytest.mark.parametrize("style", NOTATIONS)
@pytest.mark.parametrize("required", [3, 64, 70])
def test_an_object_may_list_more_keys_than_a_rule_has_bits(style, required):
    keys = [f"k{index}" for index in range(80)]
    schema = {"properties": dict.fromkeys(keys, NUMBER), "required": keys[-required:]}
    assert arrives(style, schema, dict.fromkeys(reversed(keys), 1))
    assert arrives(style, schema, dict.fromkeys(keys[-required:], 1))
    assert is_refused(style, schema, dict.fromkeys(keys[:-1], 1))
    assert is_refused(style, schema, dict.fromkeys([*keys, "k80"], 1))


@pytest.mark.parametrize("style", NOTATIONS)
def test_further_keys_follow_their_own_schemas_among_the_listed(style):
    schema = having(a=NUMBER, b_=NUMBER) | {"additionalProperties": {"type": "boolean"}}
    assert arrives(style, schema, {"x": True, "b": 1, "y": False, "a": 2, "z": True})
    assert is_refused(style, schema, {"a": 1, "x": 1}) and is_refused(style, schema, {"x": True})
    patterned = having(a_=NUMBER) | {"patternProperties": {"^x-|_id$": {"type": "boolean"}}}
    assert arrives(style, patterned, {"x-1": True, "a": 1, "my_id": False})
    assert is_refused(style, patterned, {"ax-1": True}) and is_refused(style, patterned, {"x-": 1})
    few = having(a=NUMBER) | {"additionalProperties": NUMBER, "minProperties": 2}
    many = dict.fromkeys("xayz", 1)
    assert arrives(style, few, many) and is_refused(style, few, {"a": 1})
    assert arrives(style, few | {"maxProperties": 4}, many)
    assert is_refused(style, few | {"maxProperties": 3}, many)


@pytest.mark.parametrize("style", NOTATIONS)
def test_the_branches_of_a_union_stay_apart_unless_they_add_to_a_base(style):
    branches = [
        having(v=NUMBER, kind={"const": "n"}),
        having(v=TEXT, w_=NUMBER, kind={"const": "t"}),
    ]
    assert arrives(style, having(u={"oneOf": branches}), {"u": {"v": 1, "kind": "n"}})
    assert is_refused(style, having(u={"oneOf": branches}), {"u": {"w": 1, "v": 1, "kind": "n"}})
    assert arrives(style, {"oneOf": branches}, {"w": 1, "v": "text", "kind": "t"})
    either = having(x=NUMBER) | {"anyOf": [having(a=NUMBER), having(b=NUMBER)]}
    assert arrives(style, either, {"b": 1, "x": 1, "a": 1}) and is_refused(style, either, {"x": 1})


def test_json_keeps_the_models_own_spacing_and_escapes_within_bounds():
    schema, arguments = having(a={"items": NUMBER}, b=TEXT), {"b": "é/🙂\x7f", "a": [1, 2]}
    for spacing in ({"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}):
        assert arrives("harmony", schema, arguments, **spacing)
    assert not arrives("harmony", schema, arguments, indent=40)
    written = written_call("harmony", "f", arguments).replace("é/🙂", r"\u00E9\/\ud83d\ude42")
    assert read("harmony", schema, written) == arguments
    assert read("harmony", schema, written.replace(r"\ude42", "")) is None


def test_a_response_format_keeps_the_order_of_its_schema():
    schema = having(reason=TEXT, answer=NUMBER)
    assert Reply("none", [], schema=schema).takes('{"reason": "", "answer": 1}')
    assert not Reply("none", [], schema=schema).takes('{"answer": 1')


@pytest.mark.parametrize("style", NOTATIONS)
def test_an_inner_object_that_lists_nothing_takes_any_keys(style):
    keys = ["two words", "dc:title", "http://host:80/a", "größe", "a,b", "x[0]", "a>b", " a ", "1"]
    anything = dict(zip(keys, [1, "a", True, None, [], {}, 2.5, {"a:b": "c"}, 0], strict=True))
    assert arrives(style, having(env=having()), {"env": anything})
    assert arrives(style, {"type": "object"}, anything)
    assert arrives(style, {"properties": dict.fromkeys(keys, {})}, anything)
    assert arrives(style, having(), {}) and is_refused(style, having(), {"a": 1})


@pytest.mark.parametrize("style", TAGGED)
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((TEXT, text, text) for text in ("none", "null", "true", "12", '{"a": 1}', " 1 ")),
        *((NULLABLE, text, text) for text in ("none", "NULL", "true", "12", " null", "")),
        (NULLABLE, "null", None),
        ({"enum": ["none", "null", "1", 2]}, "null", "null"),
        ({"enum": ["none", "null", "1", 2]}, "2", 2),
        ({"anyOf": [{"enum": ["none", "None"]}, {"type": "null"}]}, "None", "None"),
        ({"anyOf": [{"enum": ["none", "None"]}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "integer", "boolean"]}, "12", 12),
        ({"type": ["string", "integer", "boolean"]}, "012", "012"),
        ({"type": ["string", "integer", "boolean"]}, "true", True),
        ({"type": ["string", "integer"], "pattern": "^[a-z]+$"}, "12", 12),
        ({"type": ["string", "integer"], "format": "date"}, "12", 12),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({}, "12", 12),
        *(({}, text, text) for text in ("none", "1.10", "007", "TRUE", '"quoted"')),
    ],
)
def test_a_word_stays_text_unless_its_schema_says_otherwise(style, schema, text, value):
    assert as_json(arriving(style, having(v=schema), {"v": text})) == as_json({"v": value})


def test_null_is_read_as_each_template_prints_it():
    assert arriving("qwen-xml", having(v=NULLABLE), {"v": "None"}) == {"v": None}
    assert arriving("glm", having(v=NULLABLE), {"v": "None"}) == {"v": "None"}
    assert arrives("qwen-xml", having(v={"type": ["integer", "null"]}), {"v": None})


@pytest.mark.parametrize("style", NOTATIONS)
@pytest.mark.parametrize(
    "text",
    [
        "",
        "\n",
        "\n\nbetween\n\n",
        "<job>\n  <parameter>3</parameter>\n  <retry/>\n</job>",
        "<function>\n  <parameter>x</parameter>\n</function>\n<next/>",
        "a\n</parameter>\n</function>",
        "a\n</parameter>\n</job>\n</arg_value>\nb",
        "\n</parameter>",
        "</parameter>\n",
        "</arg_value>",
        "<parameter=a>1</parameter><parameter=b>2</parameter></function>",
        "a\n<parameter=after>\nb\n<arg_key>after</arg_key>\n<arg_value>c",
        '<|"|>}<tool_call|>',
    ],
)
def test_a_value_holds_any_text(style, text):
    schema = having(text=TEXT, after_=TEXT)
    assert arrives(style, schema, {"text": text})
    assert arrives(style, schema, {"text": text, "after": text})


@pytest.mark.parametrize("style", TAGGED)
def test_a_string_inside_a_list_may_hold_a_whole_call(style):
    quoted = written_call(style, "f", {"a": 1, "b": 2}).replace("\ue000", "")
    assert arrives(style, having(v={"type": "array"}), {"v": [quoted, quoted.replace("\n", "")]})


@pytest.mark.parametrize(
    ("style", "opening", "needless", "early", "last"),
    [
        (
            "qwen-xml",
            "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n",
            "<parameter=</function>\n</tool_call>",
            "</function>\n</tool_call>",
            "<parameter=b>\ny\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "glm",
            "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value>",
            "<arg_key></tool_call>",
            "</tool_call>",
            "<arg_key>b</arg_key><arg_value>y</arg_value></tool_call>",
        ),
    ],
)
def test_a_wrong_tag_after_text_is_made_good(style, opening, needless, early, last):
    assert read(style, having(a=TEXT), opening + last) is None
    assert read(style, having(a=TEXT), opening + needless) == {"a": "x"}
    assert read(style, having(a=TEXT, b=TEXT), opening + early) is None
    assert read(style, having(a=TEXT, b=TEXT), opening + early + last) == {"a": "x", "b": "y"}


@pytest.mark.parametrize(
    "ending",
    [
        "</function></tool_call>",
        "</function>\n\n</tool_call>",
        "</tool_call>",
        "</function>",
        "</function>\n",
        "</function>\n<function=</tool_call>",
        "  </function>\n</tool_call>",
    ],
)
def test_a_slip_after_the_last_text_still_ends_the_call(ending):
    opening = "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n"
    assert read("qwen-xml", having(a=TEXT), opening + ending) == {"a": "x"}


@pytest.mark.parametrize(("style", "tag"), [("qwen-xml", "<parameter=b"), ("glm", "<arg_key>b")])
def test_an_indented_key_is_no_part_of_the_text_before_it(style, tag):
    written = written_call(style, "f", {"a": "x", "b": "y"}).replace(tag, f"  {tag}")
    assert read(style, having(a=TEXT, b_=TEXT), written) == {"a": "x", "b": "y"}


@pytest.mark.parametrize("style", NOTATIONS)
def test_a_value_has_the_type_of_its_own_branch(style):
    branches = [having(op={"const": "a"}, v=TEXT), having(op={"const": "b"}, v=NUMBER)]
    assert arrives(style, {"oneOf": branches}, {"v": "1", "op": "a"})
    assert arrives(style, {"oneOf": branches}, {"v": 1, "op": "b"})


_NODE = {"$ref": "#/$defs/Node"}
_KINDS = [having(kind={"const": number}, left_=_NODE, right_=_NODE) for number in range(40)]


@pytest.mark.parametrize(
    ("rest", "schema", "right", "wrong"),
    [
        ({"$defs": {"N": NUMBER | {"$anchor": "n"}}}, {"$ref": "#n"}, 1, "x"),
        ({"$id": "urn:t", "$defs": {"N": NUMBER}}, {"$ref": "urn:t#/$defs/N"}, 1, "x"),
        ({"$defs": {"Node": {"anyOf": _KINDS}}}, _NODE, {"left": {"kind": 1}, "kind": 39}, {}),
        ({}, NUMBER | {"enum": [1.0, 2.0]}, 2, 3),
        ({}, {"type": "array", "items": NUMBER, "maxItems": 2**53 - 1}, [1], ["x"]),
        ({}, NUMBER | {"minimum": -(2**63), "maximum": 2**63 - 1}, -5, "x"),
        ({}, having(a_=NUMBER, b_=NUMBER | {"minimum": 2, "maximum": 1}), {"a": 1}, {"b": 1}),
        ({}, having(a=NUMBER) | {"unevaluatedProperties": False}, {"a": 1}, {"a": 1, "b": 1}),
        ({}, NUMBER | {"nullable": True}, None, "x"),
        ({}, TEXT | {"minLength": 1}, "caf\xe9\x7f", ""),
    ],
)
def test_rarer_schemas_are_held_too(rest, schema, right, wrong):
    whole = having(v=schema) | rest
    assert arrives("hermes", whole, {"v": right}) and is_refused("hermes", whole, {"v": wrong})


def test_gemma_may_spell_null_as_its_template_does():
    written = written_call("gemma-4", "f", {"v": None}).replace("null", "None")
    assert read("gemma-4", having(v=NULLABLE), written) == {"v": None}
