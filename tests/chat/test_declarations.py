"""The model is shown all of a tool's schema, whatever its template prints."""

import json

import pytest
from chat_templates import tool
from commands import user
from picky_templates import HERMES, NAMES, ONE_TURN, prompt_text, source_of

from hotcold.chat.plain_schema import plain_schema

TEXT, NULL = {"type": "string"}, {"type": "null"}


def thing(**properties):
    return tool("", **properties)["function"]["parameters"]


def with_schema(schema):
    return {"type": "function", "function": {"name": "ship", "parameters": schema}}


PLACE = thing(town=TEXT | {"description": "Where it goes"}, near_={"$ref": "#/$defs/Place"})
HARD = {
    "a reference": (thing(to={"$ref": "#/$defs/Place"}) | {"$defs": {"Place": PLACE}}, "town near"),
    "a union": (thing(to={"anyOf": [thing(harbour=TEXT), thing(airport=TEXT)]}), "harbour airport"),
    "a union of arguments": ({"oneOf": [thing(harbour=TEXT), thing(airport=TEXT)]}, "airport"),
    "constants": (thing(by={"oneOf": [{"const": "barge"}, {"const": "mule"}, NULL]}), "barge mule"),
    "numbers": (thing(load={"type": "integer", "enum": [77, 99], "default": 77}), "77 99"),
    "a keyword for a name": (thing(type=TEXT | {"description": "Crate or sack"}), "Crate"),
    "limits": (thing(code=TEXT | {"pattern": "^QX"}, n={"type": "number", "minimum": 41}), "QX 41"),
    "a map": (thing(load={"type": "object", "additionalProperties": thing(kilos=TEXT)}), "kilos"),
    "items in an older draft's list": (
        thing(leg={"type": "array", "items": [{"$ref": "#/$defs/Place"}]})
        | {"$defs": {"Place": PLACE}},
        "town Where",
    ),
    "items": (thing(stops={"type": "array", "items": PLACE}), "town Where"),
    "a description that is no text": (thing(weight={"description": 5}, rush=True), "weight rush"),
}


@pytest.mark.parametrize("name", NAMES)
def test_every_name_description_and_listed_value_is_in_the_prompt(name):
    for case, (schema, words) in HARD.items():
        text = prompt_text(source_of(name), [user("Go")], [with_schema(schema)])
        assert [word for word in words.split() if word not in text] == [], case


def test_a_template_that_prints_json_gets_the_schema_as_it_is():
    for schema, _ in HARD.values():
        text = prompt_text(HERMES, [user("Go")], [with_schema(schema)])
        assert f'"description": "", "parameters": {json.dumps(schema)}' in text


def test_only_what_the_template_leaves_out_is_added():
    optional = {"anyOf": [{"$ref": "#/$defs/Mode"}, NULL], "description": "How"}
    schema = thing(by=optional, to={"anyOf": [TEXT, {"type": "integer"}]})
    schema["$defs"] = {"Mode": {"enum": ["barge", "mule"]}}
    text = prompt_text(ONE_TURN, [user("Go")], [with_schema(schema)])
    assert "by (string) How\n['barge', 'mule']" in text
    assert text.count("JSON Schema") == text.count("JSON Schema of to") == 1


def test_references_that_multiply_are_not_all_spelled_out():
    pairs = {f"{n}": thing(**dict.fromkeys("ab", {"$ref": f"#/$defs/{n + 1}"})) for n in range(60)}
    schema = {"$ref": "#/$defs/0", "$defs": pairs | {"60": TEXT}}
    plain = plain_schema(schema)
    assert len(json.dumps(plain)) < 7 * len(json.dumps(schema))
    assert plain["$defs"] == schema["$defs"] and list(plain["properties"]) == ["a", "b"]
