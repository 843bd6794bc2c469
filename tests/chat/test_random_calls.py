"""Random schemas and arguments, in any order and every notation: the call arrives equal."""

import re
from random import Random

import jsonschema
import numpy as np
import pytest
from chat_templates import GLM_TAGS, STYLES, TAGS, byte_tokenizer, styled
from replies import THOUGHTS, Reply
from written_calls import MARK, as_json, tokens_of, written_call

from hotcold.grammar import masks as grammar_module

KEYS = [
    "a", "ab", "name", "arguments", "file path", "größe", "名前", "dc", "dc:title", "host:80", "a:",
    "x[0]", "a,b", "a>b", "<b>", 'say "x"', "back\\slash", " spaced ", "true", "1", "$ref", "{k}",
]  # fmt: skip
PIECES = [
    "none", "null", "None", "true", "12", "1.50", '{"a": 1}', "[1]", "word", " ", "\n", "\n\n",
    "\t", "é", "🙂", '"', "'", "\\", "\\n", "{", "}", "[", "]", "<", ">", "</", ",", ":", "\x00",
    "\x1b", "</parameter>", "\n</parameter>\n", "<parameter=a>", "\n<parameter=ab>\n",
    "</function>", "</parameter>\n</function>\n",
    "<function=f>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>",
    "</arg_value>", '<|"|>', "<tool_call|>", "<|tool_call>", "<|end|>", "[TOOL_CALLS]", "</think>",
]  # fmt: skip
# What the manual calls ambiguous in a text parameter.
AMBIGUOUS = re.compile(
    r"</parameter>\n\s{0,8}(<parameter=|</tool_call>|</function>\s{0,4}(</tool_call>|<function=))"
    r"|</arg_value>\s{0,8}(<arg_key>|</tool_call>)"
)
SPACINGS = [{}, {}, {"separators": (",", ":")}, {"indent": 2}]
ROUNDS = 30


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    monkeypatch.setattr(grammar_module, "survives", lambda source: True)


class Maker:
    """Each kind of schema comes with a function that makes values for it."""

    def __init__(self, seed):
        self.random, self.definitions = Random(seed), {}

    def tool(self):
        schema, make = self.random.choice([self.record, self.record, self.union, self.merged])(2)
        return schema | {"$defs": self.definitions}, make

    def any_kind(self, depth):
        kinds = [self.text, self.text, self.scalar, self.choice, self.nullable]
        if depth:
            kinds += [self.record, self.array, self.dictionary, self.union, self.merged]
            kinds += [self.reference, self.tree, self.pair]
        return self.random.choice(kinds)(depth - 1)

    def string(self):
        text = "".join(self.random.choices(PIECES, k=self.random.choice([0, 1, 1, 2, 4, 8])))
        return self.string() if AMBIGUOUS.search(text) else text

    def text(self, depth):
        return {"type": "string"}, self.string

    def scalar(self, depth):
        schema, values = self.random.choice(
            [
                ({"type": "integer", "minimum": -5, "maximum": 800}, [-5, 0, 8, 80, 800]),
                ({"type": "number"}, [1, -0.25, 1e-07, 12.5]),
                ({"type": ["boolean", "null"]}, [True, False, None]),
                ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 5}, ["none", "true"]),
            ]
        )
        return schema, lambda: self.random.choice(values)

    def choice(self, depth):
        pool = ["none", "a", "a b", "a<b", "a\nb", "", "12 monkeys", 12, 1, True, None, [1, "a"]]
        values = self.random.sample([*pool, {"x": 1, "y": "z"}], 4)
        return {"enum": values}, lambda: self.random.choice(values)

    def nullable(self, depth):
        schema, make = self.random.choice([self.text, self.scalar])(depth)

        def value():
            made = make() if self.random.random() < 0.6 else None
            return None if made in ("null", "None") else made

        return {"anyOf": [schema, {"type": "null"}]}, value

    def record(self, depth, keys=None):
        keys = self.random.sample(KEYS, self.random.randint(1, 5)) if keys is None else keys
        kinds = {key: self.any_kind(max(depth, 0)) for key in keys}
        required = [key for key in keys if self.random.random() < 0.4]
        properties = {key: schema for key, (schema, _) in kinds.items()}

        def value():
            present = [key for key in keys if key in required or self.random.random() < 0.7]
            return {key: kinds[key][1]() for key in present}

        return {"type": "object", "properties": properties, "required": required}, value

    def dictionary(self, depth):
        item, make = self.any_kind(max(depth, 0))
        schema = {"type": "object", "properties": self.random.choice([{}, {"id": item}])}
        if schema["properties"] or self.random.random() < 0.5:
            schema["additionalProperties"] = item
        keys = ["id", *KEYS]
        return schema, lambda: {
            k: make() for k in self.random.sample(keys, self.random.randint(0, 3))
        }

    def array(self, depth):
        item, make = self.any_kind(max(depth, 0))
        least, most = self.random.choice([(0, None), (1, None), (0, 1), (2, 3)])
        schema = {"type": "array", "items": item, "minItems": least}
        schema |= {"maxItems": most} if most else {}
        return schema, lambda: [make() for _ in range(self.random.randint(least, most or 3))]

    def pair(self, depth):
        (first, one), (second, other) = self.any_kind(0), self.any_kind(max(depth, 0))
        schema = {"type": "array", "prefixItems": [first, second], "items": False}
        return schema, lambda: [one(), other()]

    def union(self, depth):
        branches = [self.record(depth, keys) for keys in self.two_sets_of_keys()]
        for index, (schema, _) in enumerate(branches):
            schema["properties"]["kind"] = {"const": f"kind {index}"}
            schema["required"] = [*schema["required"], "kind"]

        def value():
            index = self.random.randrange(2)
            return branches[index][1]() | {"kind": f"kind {index}"}

        return {self.random.choice(["anyOf", "oneOf"]): [s for s, _ in branches]}, value

    def merged(self, depth):
        (first, one), (second, other) = (self.record(depth, k) for k in self.two_sets_of_keys())
        return {"allOf": [self.named(first), second]}, lambda: one() | other()

    def reference(self, depth):
        schema, make = self.any_kind(max(depth, 0))
        return self.named(schema), make

    def tree(self, depth):
        node = {"type": "object"}
        reference = self.named(node)
        node["properties"] = {"label": {"type": "string"}, "below": {"items": reference}}

        def value(levels=2):
            below = [value(levels - 1) for _ in range(self.random.randint(0, levels))]
            return {"label": self.string(), "below": below}

        return reference, value

    def named(self, schema):
        name = f"d{len(self.definitions)}"
        self.definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    def two_sets_of_keys(self):
        keys = self.random.sample(KEYS, 4)
        return keys[:2], keys[2:]

    def shuffled(self, value):
        if isinstance(value, dict):
            keys = self.random.sample(list(value), len(value))
            return {key: self.shuffled(value[key]) for key in keys}
        return [*map(self.shuffled, value)] if isinstance(value, list) else value


def random_call(seed, style):
    maker = Maker(f"{style} {seed}")
    schema, make = maker.tool()
    arguments = maker.shuffled(make())
    jsonschema.Draft202012Validator(schema).validate(arguments)
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    return tools, arguments, written_call(style, "f", arguments, **maker.random.choice(SPACINGS))


def vocabularies(style):
    """Bytes, tokens that run over the notation's signs, and the markers' other kind of token."""
    family = style.removesuffix("-4.7")
    template, controls = STYLES[family]
    # A token for `</think>` would say that the model thinks with it.
    corpus = [re.sub(f"{MARK}|think", "", random_call(-seed, style)[2]) for seed in range(1, 20)]
    found = [styled(family), byte_tokenizer(template, controls, corpus=corpus)]
    if family == "glm":
        found.append(byte_tokenizer(template, TAGS[:4] + GLM_TAGS, corpus=corpus))
    return family, found


@pytest.mark.parametrize("style", [*(style for style in STYLES if style != "none"), "glm-4.7"])
def test_a_random_call_arrives_equal(style):
    family, tokenizers = vocabularies(style)
    for seed in range(ROUNDS):
        tools, arguments, written = random_call(seed, style)
        tokenizer = tokenizers[seed % len(tokenizers)]
        choice = "required" if seed % 5 == 0 and style != "llama" else "auto"
        reply = Reply(tokenizer, tools, choice)
        assert reply.takes(THOUGHTS.get(family, ""))
        assert reply.takes_tokens(tokens_of(tokenizer, written)), (seed, written, tools)
        # As text, for the order of the keys and because True == 1.
        assert as_json(reply.finish().calls) == as_json([["f", arguments]]), (seed, tools)
        assert not reply.text


@pytest.mark.parametrize("style", ["hermes", "qwen-xml", "glm", "gemma-4"])
def test_whatever_the_grammar_allows_is_read_and_fits_the_schema(style):
    for seed in range(ROUNDS // 4):
        tools, _, _ = random_call(seed, style)
        schema = tools[0]["function"]["parameters"]
        if style != "hermes" and "pattern" in as_json(schema):
            continue  # only JSON has the limits of its strings enforced
        reply = Reply(style, tools, "required", parallel=False)
        assert reply.takes(THOUGHTS[style])
        ((_, arguments),) = reply.wander(np.random.default_rng(seed)).calls
        jsonschema.Draft202012Validator(schema).validate(arguments)
