"""Sound requests for every route, and random changes to them, for the fuzzer and the tests."""

import json
from collections.abc import Iterator
from copy import deepcopy
from random import Random

from benchmarks.serving.served import CHAT, MESSAGES, RESPONSES, TEXT

SCHEMA = {
    "type": "object",
    "properties": {"seat": {"$ref": "#/$defs/seat"}, "bags": {"type": ["integer", "null"]}},
    "required": ["seat"],
    "$defs": {"seat": {"type": "string", "pattern": "^[0-9]{1,2}[A-F]$"}},
}
FUNCTION = {"name": "book", "description": "Books a seat.", "parameters": SCHEMA}
_CALL = {"name": "book", "arguments": '{"seat": "12A"}'}
_TEXT_PARTS = [{"type": "text", "text": "Hi"}]
_SAMPLING = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "seed": 1, "stream": True}
_CHAT = _SAMPLING | {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": _TEXT_PARTS, "name": "ann"},
        {
            "role": "assistant",
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "1", "type": "function", "function": _CALL}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "book"}},
    "parallel_tool_calls": False,
    "chat_template_kwargs": {"enable_thinking": False},
    "stream_options": {"include_usage": True},
}
_PLAIN_CHAT = {
    "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}],
    "continue_final_message": True,
    "logprobs": True,
    "top_logprobs": 2,
    "stop": ["."],
    "stop_token_ids": [7],
    "logit_bias": {"5": 2},
    "reasoning_effort": "low",
    "n": 2,
}
_RESPONSE = _SAMPLING | {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "1", "namespace": "air", **_CALL},
        {"type": "function_call_output", "call_id": "1", "output": "Done."},
    ],
    "tools": [
        {"type": "namespace", "name": "air", "tools": [{"type": "function", **FUNCTION}]},
        {"type": "web_search"},
    ],
    "tool_choice": {"type": "function", "name": "book", "namespace": "air"},
    "reasoning": {"effort": "none"},
}
_USE = {"type": "tool_use", "id": "1", "name": "book", "input": {"seat": "12A"}}
_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": _TEXT_PARTS, "is_error": True}
_MESSAGE = _SAMPLING | {
    "system": _TEXT_PARTS,
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, _USE]},
        {"role": "user", "content": [_RESULT, *_TEXT_PARTS]},
    ],
    "tools": [{"name": "book", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "book"},
    "thinking": {"type": "enabled"},
    "stop_sequences": ["."],
}
_FORMAT = {"type": "json_schema", "schema": SCHEMA}
_GRAMMAR = {"syntax": "regex", "definition": "a+"}
_CUSTOM = {"type": "custom", "name": "draw", "format": {"type": "grammar", **_GRAMMAR}}
_AGENT_CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "file", "file": {"file_data": "SGk="}}]},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": _TEXT_PARTS}],
            "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}],
            "tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "draw", "input": "a"}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url"}]},
    ],
    "tools": [{"type": "custom", "custom": {"name": "draw", "format": {"grammar": _GRAMMAR}}}],
    "reasoning": {"effort": "max", "max_tokens": 2},
    "repetition_penalty": 1.1,
}
_AGENT_RESPONSE = {
    "input": [
        {"type": "additional_tools", "role": "developer", "tools": [_CUSTOM]},
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]},
        {"type": "web_search_call", "action": {"query": "a"}, "results": [{"title": "b"}]},
        {"type": "custom_tool_call", "call_id": "1", "name": "draw", "input": "a"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "Done."},
        {"type": "tool_search_call", "call_id": "2", "arguments": {}},
        {"type": "tool_search_output", "call_id": "2", "tools": [{"type": "custom", "name": "b"}]},
        {"type": "shell_call_output", "call_id": "3", "output": [{"stdout": "a"}]},
        {"type": "configuration_update", "tools": {"remove": [{"type": "custom", "name": "b"}]}},
    ],
    "tools": [{"type": "tool_search", "execution": "client"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [_CUSTOM]},
}
_DOCUMENT = {"type": "document", "title": "a", "source": {"type": "text", "data": "Hi"}}
_REFERENCE = {"type": "tool_reference", "tool_name": "book"}
_AGENT_MESSAGE = {
    "messages": [
        {"role": "user", "content": [_DOCUMENT, {"type": "image"}]},
        {
            "role": "assistant",
            "content": [
                {"type": "server_tool_use", "id": "2", "name": "web_fetch", "input": {}},
                {"type": "web_fetch_tool_result", "tool_use_id": "2", "content": {"a": _DOCUMENT}},
                {"type": "compaction", "content": "So far."},
                _USE | {"name": "find"},
            ],
        },
        {"role": "user", "content": [_RESULT | {"content": [_REFERENCE]}]},
    ],
    "tools": [{"name": "find"}, {"name": "book", "input_schema": SCHEMA, "defer_loading": True}],
    "thinking": {"type": "enabled", "budget_tokens": 2},
}
EXAMPLES = [
    (CHAT, _CHAT),
    (CHAT, _PLAIN_CHAT),
    (TEXT, _SAMPLING | {"prompt": ["Hi", [5, 6]], "echo": True, "logprobs": 1, "min_p": 0.1}),
    (TEXT, {"prompt": "Hi", "response_format": _FORMAT, "frequency_penalty": 1}),
    (RESPONSES, _RESPONSE),
    (RESPONSES, {"input": "Hi", "text": {"format": _FORMAT}}),
    (MESSAGES, _MESSAGE),
    (MESSAGES, {"messages": _MESSAGE["messages"][:1], "output_config": {"format": _FORMAT}}),
    (MESSAGES + "/count_tokens", _MESSAGE),
    ("/completion", _SAMPLING | {"prompt": [5, 6], "repeat_penalty": 1.1, "ignore_eos": True}),
    ("/tokenize", {"content": "Hi", "add_special": True}),
    ("/detokenize", {"tokens": [5, 6]}),
    ("/markdown", {"text": "# a\n\n| b |\n|-:|\n| [c](d) |\n\n```\ne"}),
    (CHAT, _AGENT_CHAT),
    (RESPONSES, _AGENT_RESPONSE),
    (MESSAGES, _AGENT_MESSAGE),
]

_ODD_VALUES = (
    *(None, True, False, 0, 1, -1, 2, 17, 2**31, 2**63, 2**64, -(10**40), 10**400),
    *(0.5, -0.0, 1e308, 5e-324, float("inf"), float("nan")),
    *(
        "",
        " ",
        "a",
        "é🙂",
        "\0",
        "\ud800",
        "<|im_end|>",
        "<think>",
        "</tool_call>",
        "{{",
        '"',
        "\\",
    ),
    *("#", "#/", "#/$defs/seat", "#/properties", "(", "(a*)*", "a" * 300, "²", "[]", '{"a": NaN}'),
    *([], [[]], [None], [{}], {}, {"": {}}, {"type": []}),
)
_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_NUMBER_KEYWORDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_NUMBERS = (0, 1, 2, 3, -1, 0.1, 1000, 10**9, 2**63, 1e308, 1e-300)
_PATTERNS = ("^a+$", "[", "(a|b)*a(a|b){30}", r"\d{1000}{1000}", r"\p{L}+", "(?=a)", r"\bx", "$^")
_REPLY_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict", "max_output_tokens")


def _places(value: object) -> Iterator[tuple[dict | list, str | int]]:
    """Each list or object inside `value`, once with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


_KNOWN = [(key, holder[key]) for holder, key in _places([body for _, body in EXAMPLES])]
_FIELDS = [(key, value) for key, value in _KNOWN if isinstance(key, str)]


def mutated(value: dict, draw: Random) -> dict:
    """A copy with one to three changes: odd values, parts of other requests, or parts missing."""
    value = json.loads(json.dumps(value))  # unlike deepcopy, it shares nothing within itself
    for _ in range(draw.randint(1, 3)):
        holder, key = draw.choice([*_places(value)] or [(value, "")])
        change = draw.choice(["odd", "odd", "known", "add", "remove"] if holder else ["odd"])
        if change == "remove":
            del holder[key]
        elif change == "add" and isinstance(holder, list):
            holder.insert(key, deepcopy(draw.choice(holder)))
        elif change == "add":
            holder.update([deepcopy(draw.choice(_FIELDS))])
        else:
            holder[key] = deepcopy(
                draw.choice(_ODD_VALUES) if change == "odd" else draw.choice(_KNOWN)[1]
            )
    return value


def random_schema(draw: Random, depth: int = 3) -> dict:
    """Mostly well formed, with references that may form cycles and bounds that may contradict."""

    def inner() -> dict:
        return random_schema(draw, depth - 1)

    keywords = {
        "type": lambda: draw.sample(_TYPES, 2),
        "enum": lambda: draw.sample(["a", 1, None, [], {"b": "é"}], draw.randint(0, 3)),
        "pattern": lambda: draw.choice(_PATTERNS),
        "format": lambda: draw.choice(["date-time", "email", "uuid", "path"]),
        "required": lambda: draw.sample("abc", draw.randint(0, 2)),
        "$ref": lambda: draw.choice(["#", "#/$defs/a", "#/properties/a", "#/anyOf/0"]),
    }
    if depth:
        for name in ("properties", "patternProperties", "$defs"):
            keywords[name] = lambda: {key: inner() for key in draw.sample("abc", 2)}
        for name in ("anyOf", "oneOf", "allOf", "prefixItems"):
            keywords[name] = lambda: [inner() for _ in range(draw.randint(1, 2))]
        keywords |= {"items": inner, "additionalProperties": inner}
    schema = {"type": draw.choice(_TYPES)} if draw.random() < 0.6 else {}
    schema |= {name: keywords[name]() for name in draw.sample([*keywords], draw.randint(0, 2))}
    if draw.random() < 0.3:
        schema[draw.choice(_NUMBER_KEYWORDS)] = draw.choice(_NUMBERS)
    return schema


def schema_requests(schema: dict) -> list[tuple[str, dict]]:
    """One for each place where a route takes a schema."""
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    wanted = {"type": "json_schema", "schema": schema}
    arguments = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    function = {"name": "f", "parameters": arguments, "strict": True}
    tool = {"name": "f", "input_schema": arguments}
    required = {"tool_choice": "required"}
    return [
        (CHAT, chat | {"response_format": wanted}),
        (TEXT, {"prompt": "Hi", "response_format": wanted}),
        (RESPONSES, {"input": "Hi", "text": {"format": wanted}}),
        (MESSAGES, chat | {"output_config": {"format": wanted}}),
        (CHAT, chat | required | {"tools": [{"type": "function", "function": function}]}),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "function", **function}]} | required),
        (MESSAGES, chat | {"tools": [tool], "tool_choice": {"type": "any"}}),
    ]


def shortened(body: dict, tokens: int) -> dict:
    """With a limit on the reply in every dialect. A limit of the wrong type stays."""
    limits = {name: body.get(name) for name in _REPLY_LIMITS}
    return body | {name: tokens for name, v in limits.items() if v is None or type(v) is int}
