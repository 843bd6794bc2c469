"""Whatever a chat protocol allows becomes a conversation, and what none allows names its place."""

import base64
import json
import types
from collections.abc import Iterable, Sequence
from random import Random
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

import pytest
from anthropic.types import beta
from commands import user
from openai.types import chat, responses
from typing_extensions import get_type_hints, is_typeddict

from benchmarks.serving.mutations import EXAMPLES, mutated
from benchmarks.serving.served import CHAT, MESSAGES, RESPONSES
from hotcold.chat.parts import AUDIO_NOTE, IMAGE_NOTE, text_of
from hotcold.errors import InputError
from hotcold.formats.manifest import SamplingDefaults
from hotcold.server.anthropic_input import MessageFields
from hotcold.server.chat_input import ChatFields
from hotcold.server.responses_input import ResponseFields

READERS = {
    CHAT: lambda body: ChatFields.parse(body).conversation(),
    RESPONSES: lambda body: ResponseFields.parse(body).conversation(),
    MESSAGES: lambda body: MessageFields.parse(body).conversation(),
}
every_route = pytest.mark.parametrize("path", READERS)
HI = user("Hi")


def read(path, history=(HI,), **fields):
    body = {"input" if path == RESPONSES else "messages": list(history)} | fields
    return READERS[path](json.dumps(body).encode())


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def names(tools):
    return [tool.name for tool in tools]


def samples(kind, depth=0):
    """Values of an SDK's type, in which each member of each union occurs."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        return samples(arguments[0], depth)
    if origin in (Union, types.UnionType):
        return [value for member in arguments for value in samples(member, depth)]
    if origin is Literal:
        return list(arguments[:4])
    if is_typeddict(kind):
        return _objects(get_type_hints(kind, include_extras=True), depth)
    if origin in (list, Iterable, Sequence) or "Sequence" in str(origin):
        return [[value] for value in samples(arguments[0], depth)]
    if origin is dict or kind is object:
        return [{}]
    plain = {str: "text", int: 1, float: 1.0, bool: True, type(None): None}
    return [plain[kind]] if kind in plain else []  # files, and the classes of replies


def _objects(hints, depth):
    """One with only the required fields, and then each value of each field in turn."""
    required = {name for name, hint in hints.items() if "Required[" in str(hint)[:40]}
    wanted = hints if depth < 5 else required
    values = {name: samples(hints[name], depth + 1) for name in wanted}
    least = {name: values[name][0] for name in required}
    return [least, *(least | {name: value} for name in values for value in values[name])]


def test_every_block_of_anthropic_s_sdk():
    blocks = samples(beta.BetaContentBlockParam)
    assert {"mcp_tool_result", "compaction"} < {block["type"] for block in blocks}
    for block in blocks:
        read(MESSAGES, [HI, assistant([block]), HI])
        if not block["type"].endswith("tool_use"):
            read(MESSAGES, [user([block])])
    for message in samples(beta.BetaMessageParam, depth=4):
        if "tool_use'" not in str(message):
            read(MESSAGES, [HI, message])


def test_every_item_of_openai_s_sdk():
    items = samples(responses.ResponseInputItemParam)
    assert {"shell_call", "additional_tools"} < {item.get("type") for item in items}
    for item in items:
        if item.get("type") in (None, "item_reference") and "role" not in item:
            with pytest.raises(InputError, match=r"input\[1\] .* stores nothing"):
                read(RESPONSES, [HI, item])
        else:
            read(RESPONSES, [HI, item])
    for message in samples(chat.ChatCompletionMessageParam):
        read(CHAT, [HI, message])


@pytest.mark.parametrize(
    ("path", "field", "kind"),
    [
        (CHAT, "tools", list[chat.ChatCompletionToolUnionParam]),
        (RESPONSES, "tools", list[responses.ToolParam]),
        (MESSAGES, "tools", list[beta.BetaToolUnionParam]),
        (MESSAGES, "thinking", beta.BetaThinkingConfigParam),
    ],
    ids=["chat", "responses", "messages", "thinking"],
)
def test_every_tool_and_way_to_think_of_the_sdks(path, field, kind):
    for value in samples(kind):
        read(path, **{field: value})


@every_route
def test_a_changed_request_is_read_or_refused(path):
    draw = Random(0)
    for body in [body for route, body in EXAMPLES if route == path]:
        for _ in range(300):
            try:
                READERS[path](json.dumps(mutated(body, draw)).encode())
            except InputError:
                continue


def inline(data, kind="text/plain"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def document(**source):
    return {"type": "document", "title": "Plan", "source": source}


def unread(name):
    return f"[The file {name} was here, which this model cannot read.]"


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "image_url", "image_url": {"url": "data:,"}}, IMAGE_NOTE),
        ({"type": "input_audio", "input_audio": {"data": ""}}, AUDIO_NOTE),
        ({"type": "file", "file": {"filename": "a", "file_data": inline("é".encode())}}, "a\né"),
        ({"type": "input_file", "file_data": "SGk="}, "Hi"),
        ({"type": "input_file", "filename": "a", "file_data": inline(b"\xff")}, unread("a")),
        ({"type": "input_file", "filename": "a", "file_data": inline(b"%PDF-1")}, unread("a")),
        ({"type": "input_file", "file_id": "file_1"}, unread("file_1")),
        (document(type="text", data="Go."), "Plan\nGo."),
        (document(type="content", content=[{"type": "image"}]), f"Plan\n{IMAGE_NOTE}"),
        (document(type="base64", media_type="application/pdf", data="SGk="), unread("Plan")),
        ({"type": "search_result", "title": "a", "source": "b", "content": "c"}, "a\nb\nc"),
        ({"type": "tool_reference", "tool_name": "f"}, "[A reference to the tool f.]"),
    ],
)
def test_a_part_gives_its_text_or_a_note(part, text):
    assert text_of([part], "content") == text


def outline(conversation):
    """Each message's role, text and calls."""
    return [
        (m["role"], m["content"], *(tuple(c["function"].values()) for c in m.get("tool_calls", ())))
        for m in conversation.messages[1:]
    ]


def test_tools_that_anthropic_ran_are_calls_and_results():
    found = [{"title": "Rain", "url": "u", "encrypted_content": "secret", "page_age": None}]
    blocks = [
        {"type": "text", "text": "Looking."},
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "sky"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": found},
        {"type": "mcp_tool_use", "id": "2", "server_name": "sea", "name": "tide", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "2", "content": "low", "is_error": True},
        {"type": "text", "text": "Wet."},
    ]
    assert outline(read(MESSAGES, [HI, assistant(blocks), HI])) == [
        ("assistant", "Looking.", ("web_search", {"query": "sky"})),
        ("tool", "title: Rain\nurl: u"),
        ("assistant", "", ("sea.tide", {})),
        ("tool", "Error: low"),
        ("assistant", "Wet."),
        ("user", "Hi"),
    ]


def test_a_final_reply_is_continued_unless_it_is_empty_or_a_grammar_begins():
    begun = [HI, assistant("It is")]
    assert read(MESSAGES, begun).continues
    for empty in ("", [], [{"type": "text", "text": ""}]):
        assert read(MESSAGES, [HI, assistant(empty)]) == read(MESSAGES)
    assert not read(MESSAGES, begun, output_config={"format": {"schema": {}}}).continues
    assert not read(MESSAGES, begun, tools=[{"name": "f"}], tool_choice={"type": "any"}).continues


FIND, BOOK = {"name": "find"}, {"name": "book", "description": "Seats", "defer_loading": True}


def test_a_deferred_tool_is_described_once_where_it_is_referred_to():
    assert names(read(MESSAGES, tools=[FIND, BOOK]).tools.allowed) == ["find"]
    reference = {"type": "tool_reference", "tool_name": "book"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [reference] * 2}
    loaded = read(MESSAGES, [HI, user([result])], tools=[FIND, BOOK])
    assert (names(loaded.tools.offered), names(loaded.tools.allowed)) == (
        ["find"],
        ["find", "book"],
    )
    assert loaded.messages[-1]["content"].count("Seats") == 1


def test_a_deferred_tool_that_nothing_could_find_is_offered():
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    function = {"type": "function"}
    for conversation in (
        read(MESSAGES, tools=[search, FIND, BOOK]),
        read(MESSAGES, tools=[BOOK]),
        read(MESSAGES, tools=[FIND, BOOK], tool_choice={"type": "tool", "name": "book"}),
        read(RESPONSES, tools=[{"type": "tool_search"}, FIND | function, BOOK | function]),
    ):
        assert "book" in names(conversation.tools.offered)


def test_a_history_adds_and_removes_tools():
    old, new = {"type": "function", "name": "old"}, {"type": "function", "name": "new"}
    changes = [
        {"type": "tool_addition", "tool": {"definition": {"name": "new"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    added = [{"definition": new}]
    updates = [{"add": added, "remove": [old]}, {"replace": added}]
    for conversation in (
        read(MESSAGES, [HI, {"role": "system", "content": changes}], tools=[{"name": "old"}]),
        *(
            read(RESPONSES, [HI, {"type": "configuration_update", "tools": update}], tools=[old])
            for update in updates
        ),
    ):
        tools = conversation.tools
        assert (names(tools.offered), names(tools.allowed)) == (["old"], ["new"])
        assert '"name": "new"' in conversation.messages[-1]["content"]


def test_additional_tools_are_offered_before_the_first_reply_and_loaded_after_it():
    first, later = (
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": n}]}
        for n in "ab"
    )
    tools = read(RESPONSES, [first, first, HI, assistant("Yes."), later, HI]).tools
    assert (names(tools.offered), names(tools.allowed)) == (["a"], ["a", "b"])


def test_a_custom_tool_shows_its_grammar_and_can_be_required():
    grammar = {"syntax": "lark", "definition": 'start: "go"'}
    flat = {"type": "custom", "name": "f", "format": {"type": "grammar", **grammar}}
    nested = {"type": "custom", "custom": {"name": "f", "format": {"grammar": grammar}}}
    tools = read(RESPONSES, tools=[flat], tool_choice=flat).tools
    assert tools == read(CHAT, tools=[nested], tool_choice=nested).tools
    (tool,) = tools.allowed
    assert tools.required and tool.parameters["required"] == ["input"]
    assert tool.description.endswith('lark grammar:\nstart: "go"')


def test_the_items_of_one_reply_gather_into_one_message():
    def thought(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    action = {"command": ["ls"]}
    items = [
        *(HI, thought("Hm."), assistant("One.")),
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        *(thought("So."), assistant("Two.")),
        {"type": "local_shell_call", "call_id": "2", "status": "completed", "action": action},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
        {"type": "local_shell_call_output", "id": "2", "output": "a.txt"},
        {"type": "image_generation_call", "id": "3", "result": "AAAA"},
        {"type": "agent_message", "content": [{"type": "input_text", "text": "Go on."}]},
    ]
    conversation = read(RESPONSES, items)
    assert outline(conversation) == [
        ("assistant", "One.\nTwo.", ("f", {}), ("local_shell", {"action": action})),
        ("tool", IMAGE_NOTE),
        ("tool", "a.txt"),
        ("assistant", "", ("image_generation", {})),
        ("tool", IMAGE_NOTE),
        ("user", "Go on."),
    ]
    assert conversation.messages[1]["reasoning_content"] == "Hm.\nSo."


SAID = {"type": "text", "text": "Yes."}


@pytest.mark.parametrize(
    "reply",
    [
        assistant("Yes.", reasoning="Hm.", reasoning_details=[{"text": "Hm."}]),
        assistant("Yes.", reasoning_details=[{"summary": "Hm."}, {"data": "encrypted"}]),
        assistant("Yes.", thinking_blocks=[{"type": "thinking", "thinking": "Hm."}]),
        assistant([{"type": "reasoning", "text": "Hm."}, SAID, {"type": "redacted_thinking"}]),
        assistant([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, SAID]),
        assistant(None, audio={"transcript": "Yes."}, reasoning_text="Hm.", annotations=[]),
    ],
)
def test_reasoning_comes_back_in_any_client_s_field(reply):
    assert read(CHAT, [HI, reply]).messages[1] == assistant("Yes.", reasoning_content="Hm.")


@every_route
@pytest.mark.parametrize(
    ("fields", "think", "budget"),
    [
        ({"enable_thinking": True, "thinking_budget": 9}, True, 9),
        ({"enable_thinking": True, "thinking_token_budget": 0}, True, 0),
        ({"thinking": True, "thinking_budget_tokens": 9}, True, 9),
        ({"reasoning": True, "reasoning_budget_tokens": -1}, True, None),
        ({"reasoning": {"enabled": True, "max_tokens": 9}}, True, 9),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, True, 9),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False, None),
        ({"enable_thinking": False}, False, None),
        ({"reasoning": {"effort": "none"}}, False, None),
        ({"thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, False, None),
    ],
)
def test_thinking_is_switched_and_limited_in_any_server_s_fields(path, fields, think, budget):
    conversation = read(path, **fields)
    assert (conversation.think, conversation.thinking_budget) == (think, budget)


def test_any_effort_is_passed_on_and_silence_is_each_route_s_default():
    wanted = {"enable_thinking": True, "reasoning_effort": "ultra"}
    effort = {"effort": "ultra"}
    assert read(CHAT, reasoning_effort="ultra").options == wanted
    assert read(RESPONSES, reasoning=effort).options == wanted
    update = {"type": "configuration_update", "reasoning": effort}
    assert read(RESPONSES, [HI, update], reasoning={"effort": "low"}).options == wanted
    assert read(MESSAGES, output_config=effort, thinking={"type": "adaptive"}).options == wanted
    assert (read(CHAT).think, read(MESSAGES, output_config=effort).think) == (None, False)


def test_repetition_penalty_comes_before_the_model_s_own():
    fields = ChatFields.parse(json.dumps({"messages": [HI], "repetition_penalty": 1.2}).encode())
    assert fields.sampling(0, SamplingDefaults(repeat_penalty=1.5)).repeat_penalty == 1.2


@pytest.mark.parametrize(
    "parameters",
    [None, {}, [], {"type": ["object", "null"], "properties": [], "required": None}],
)
def test_parameters_that_say_nothing(parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    (tool,) = read(CHAT, tools=tools).tools.offered
    assert tool.parameters == {"type": "object", "properties": {}}


@every_route
def test_half_an_emoji_becomes_a_replacement_character(path):
    conversation = read(path, [user("\ude42 \\ud83d 🙂 \\\ud83d🙂\ud83d")])
    assert conversation.messages[0]["content"] == "� \\ud83d 🙂 \\�🙂�"


USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
CALL = {"type": "function_call", "call_id": "1", "name": "f"}


@pytest.mark.parametrize(
    ("path", "entry", "named"),
    [
        (MESSAGES, {"role": "king", "content": "Hi"}, "messages[1].role"),
        (MESSAGES, {"role": "user"}, "messages[1] needs"),
        (MESSAGES, user(5), "messages[1].content "),
        (MESSAGES, user([SAID, {"type": "hologram"}]), "messages[1].content[1] "),
        (MESSAGES, user([USE]), "messages[1].content[0] "),
        (MESSAGES, user([{"type": "tool_result"}]), "messages[1].content[0] "),
        (MESSAGES, user([document(type="film")]), "messages[1].content[0].source"),
        (MESSAGES, assistant([USE | {"name": 5}]), "messages[1].content[0].name"),
        (RESPONSES, 5, "input[1] "),
        (RESPONSES, {"type": "hologram"}, "input[1] "),
        (RESPONSES, {"role": "king", "content": "Hi"}, "input[1].role"),
        (RESPONSES, CALL | {"name": None}, "input[1].name"),
        (RESPONSES, CALL | {"call_id": 5}, "the id in input[1]"),
        (RESPONSES, {"type": "function_call_output", "call_id": "1"}, "input[1] "),
        (RESPONSES, {"type": "function_call_output", "output": [5]}, "input[1].output[0]"),
        (
            RESPONSES,
            {"type": "additional_tools", "tools": [{"type": "custom"}]},
            "input[1].tools[0]",
        ),
        (CHAT, assistant([{"type": "thinking"}, 5]), "messages[1].content[1] "),
    ],
)
def test_what_no_protocol_allows_is_named_by_the_client_s_index(path, entry, named):
    with pytest.raises(InputError) as refused:
        read(path, [HI, entry], system="Be brief.", instructions="Be brief.")
    assert named in str(refused.value)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_tool_is_named_by_its_index_among_hosted_ones(path):
    bad = {"type": "custom", "name": "no spaces"}
    with pytest.raises(InputError, match=r"tools\[1\]"):
        read(path, tools=[{"type": "web_search"}, bad])


def test_a_thread_that_the_server_would_have_to_hold_is_refused():
    with pytest.raises(InputError, match="stores nothing"):
        read(MESSAGES, thread={"type": "continue", "previous_message_id": "a"})
