"""Schemas as users write them, and those that once ended the process."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from toy_tokenizers import STYLES, toy

from hotcold.errors import InputError
from hotcold.grammar.masks import Grammars
from hotcold.grammar.schema import json_rule

TOKENIZER = toy(STYLES[0])
GRAMMARS = Grammars(TOKENIZER, TOKENIZER.vocab_size, [TOKENIZER.eos_token_id])
NUMBER = {"type": "integer"}


def accepts(grammar, value):
    grammar = grammar.copy()
    for token in [*TOKENIZER.encode_plain(json.dumps(value)), TOKENIZER.eos_token_id]:
        if not grammar.allowed()[token]:
            return False
        grammar.advance(token)
    return True


def having(**properties):
    return {"type": "object", "properties": properties}


def chain(length, link=lambda following: having(a=following)):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": links | {f"d{length}": NUMBER}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (having(a=having(b=NUMBER)), {"a": {"b": 1}}, {"a": {"b": 1, "c": 1}}),
        (having(a=NUMBER) | {"required": ["b"]}, {"a": 1, "b": []}, {"a": 1, "b": 1, "c": 1}),
        (having(a={"type": "object"}), {"a": {"any": 1}}, {"any": 1}),
        (having(a=having()), {"a": {"any": 1}}, {"any": 1}),
        (having(), {}, {"any": 1}),
        (having(a=NUMBER) | {"additionalProperties": NUMBER}, {"a": 1, "b": 2}, {"b": ""}),
        ({"anyOf": [having(a=NUMBER), having(b=NUMBER)]}, {"b": 1}, {"a": 1, "b": 1}),
        (
            {"$defs": {"A": having(a=NUMBER)}, "allOf": [{"$ref": "#/$defs/A"}, having(b=NUMBER)]},
            {"a": 1, "b": 2},
            {"a": 1, "b": 2, "c": 3},
        ),
        (
            {"allOf": [having(p=having(a=NUMBER)), having(p=having(b=NUMBER))]},
            {"p": {"a": 1, "b": 2}},
            {"q": 1},
        ),
        # A property may be named like a keyword, and a constant may look like a schema.
        (having(format=NUMBER, uniqueItems={"const": having()}), {"uniqueItems": having()}, [1]),
    ],
)
def test_an_object_has_only_its_listed_keys_unless_it_allows_others(schema, good, bad):
    before = json.dumps(schema)
    grammar = GRAMMARS.compile(schema)
    assert accepts(grammar, good) and not accepts(grammar, bad)
    assert json.dumps(schema) == before


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    place: Path
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    neighbours: list["Home"]


class Post(BaseModel):
    tags: set[str]


def test_pydantics_paths_unions_and_recursion_work():
    home = {"place": "/a", "pet": {"kind": "dog"}, "neighbours": []}
    grammar = GRAMMARS.compile(Home.model_json_schema())
    assert accepts(grammar, home | {"neighbours": [home]})
    assert not accepts(grammar, home | {"pet": {"kind": "cow"}})


@pytest.mark.parametrize(
    ("schema", "named", "good"),
    [
        (Post.model_json_schema(), "uniqueItems of properties.tags", {"tags": ["a"]}),
        (having(code={"pattern": "(?!0)\\d"}), "pattern of properties.code", {"code": "1"}),
    ],
)
def test_what_cannot_be_enforced_is_named_or_else_left_to_the_model(schema, named, good):
    with pytest.raises(InputError, match=named):
        GRAMMARS.compile(schema)
    grammar = GRAMMARS.compile_lark(f"start: {json_rule(schema, lenient=True)}")
    assert accepts(grammar, good) and not accepts(grammar, {"other": 1})


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (chain(1000), "too deeply nested"),
        (chain(3000, lambda following: {"allOf": [following, having()]}), "merges too many"),
        ({"anyOf": [NUMBER] * 10_001}, "10,000 subschemas"),
        ({"const": Decimal(1)}, "not JSON"),
        ({"type": "colour"}, "followed: Invalid type: colour$"),
    ],
)
def test_a_schema_that_cannot_be_compiled_is_refused(schema, named):
    with pytest.raises(InputError, match=named):
        GRAMMARS.compile(schema)


def test_a_deep_schema_and_a_long_forced_text_within_the_limits_work():
    assert accepts(GRAMMARS.compile(chain(100)), {"a": {"a": {}}})
    billion = GRAMMARS.compile({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"})
    assert not accepts(billion, "aaa")
