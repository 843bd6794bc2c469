"""Any history on any template: nothing is refused or lost, and earlier turns stay as they were."""

from random import Random

import pytest
from commands import user
from histories import TOOLS, History, call, reply, result, system
from picky_templates import HERMES, NAMES, OWN, chat_for, prompt_text, source_of

from hotcold.chat.history import GO_ON, NO_TEXT, fit_history
from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.pairing import NO_RESULT
from hotcold.chat.parser import Parsed
from hotcold.chat.parts import IMAGE_NOTE
from hotcold.chat.tools import ToolCall, read_tools
from hotcold.errors import InputError

REMINDER = "<system-reminder>Be brief.</system-reminder>"
on_every_template = pytest.mark.parametrize("name", NAMES)


def fitted(name, messages):
    habits = chat_for(source_of(name))._layout._habits[True]
    return fit_history(read_messages(messages), habits, to_answer=True)


def outline(name, *messages):
    """Each message as its role's first letter, its text, and the ids of its calls."""
    return [
        " ".join([m["role"][0] + ":" + m["content"], *(c["id"] for c in m.get("tool_calls", ()))])
        for m in fitted(name, messages)
    ]


def in_order(text, *words):
    places = [text.index(word) for word in words]
    return places == sorted(places)


@on_every_template
def test_every_text_of_the_users_and_every_result_is_in_the_prompt_once(name):
    for seed in range(25):
        history = History(Random(seed))
        tools, think = TOOLS if seed % 4 else None, [None, True, False][seed % 3]
        text = prompt_text(source_of(name), history.messages, tools, think=think)
        assert [text.count(word) for word in history.words] == [1] * len(history.words), seed


@on_every_template
def test_a_later_turn_at_most_adds_to_the_last_message(name):
    for seed in range(100):
        history = History(Random(seed))
        for end, later_end in zip(history.ends, history.ends[1:], strict=False):
            *same, last = fitted(name, history.messages[:end])
            if last["content"] == GO_ON:  # it only asks for the next reply
                *same, last = same
            later = fitted(name, history.messages[:later_end])
            assert later[: len(same)] == same, seed
            grown = later[len(same)]
            assert grown | {"content": ""} == last | {"content": ""}, seed
            assert grown["content"].startswith(last["content"].removeprefix(NO_TEXT)), seed


@on_every_template
@pytest.mark.parametrize(
    "asides",
    [
        [system(REMINDER)],
        [user(REMINDER)],
        [system("It is late."), user(REMINDER)],
        [user(f"Attached media from tool result:\n{IMAGE_NOTE}"), user(REMINDER)],
    ],
)
def test_a_tool_loop_keeps_its_prompt_through_text_reminders_and_attachments(name, asides):
    messages, before = [user("Go.")], ""
    for step in map(str, range(3)):
        messages += [
            reply(f"Step {step}.", call(id=step), reasoning_content=f"Thought {step}."),
            result(f"Result {step}", step),
        ]
        unreminded = prompt_text(source_of(name), messages, TOOLS, think=True)
        messages += asides
        text = prompt_text(source_of(name), messages, TOOLS, think=True)
        kept = unreminded[: unreminded.index(f"Result {step}")]
        assert kept.startswith(before) and text.startswith(kept)
        before = text[: text.rindex("Be brief.")]


@on_every_template
def test_forbidding_calls_leaves_the_prompt_as_it_is(name):
    free, forbidden = (
        prompt_text(source_of(name), [user("Hi")], TOOLS, c) for c in ("auto", "none")
    )
    assert free == forbidden and "Looks at a file." in free


@on_every_template
def test_text_stands_before_its_call_and_changes_nothing_after_the_result(name):
    def prompt(text):
        made = reply(text, call(arguments='{"path": "tides"}'), reasoning_content="Hm.")
        return prompt_text(source_of(name), [user("When?"), made, result("06:12")], TOOLS)

    assert in_order(prompt("One moment."), "When?", "One moment.", "tides", "06:12")
    assert prompt("One moment.").partition("06:12")[2] == prompt(None).partition("06:12")[2]


@on_every_template
def test_a_reply_is_expected_as_the_next_request_will_render_it(name):
    chat, tools = chat_for(source_of(name)), read_tools(TOOLS)
    messages = [user("Go."), reply(None, call())]  # cancelled
    calls = [ToolCall("look", {"path": "a"}, id) for id in "ab"]
    expected = chat.follow_up(Conversation(read_messages(messages), tools), Parsed("So", "", calls))
    messages += [reply("So", *calls), result("B", "b"), result("A", "a")]
    tokens = chat.prompt(Conversation(read_messages(messages), tools)).tokens
    assert tokens[: len(expected)] == expected and len(tokens) - len(expected) < 300


def test_a_history_that_a_template_takes_is_left_alone():
    messages = [system("A"), reply("B"), user("C"), user(""), system("D"), reply(""), reply("E")]
    assert fitted("anything", messages) == read_messages(messages)


def test_roles_are_made_to_alternate():
    messages = [reply("Hi"), user("A"), user("B"), reply(None, call()), user("C"), reply("")]
    assert outline("roles in turn", *messages) == [
        *(f"u:{GO_ON}", "a:Hi", "u:A\n\nB", "a: 1", f"t:{NO_RESULT}", f"a:{NO_TEXT}"),
        *("u:C", f"a:{NO_TEXT}", f"u:{GO_ON}"),
    ]


def test_a_history_without_a_question_gets_one():
    assert outline("needs a question", system("S")) == ["s:S", f"u:{GO_ON}"]
    messages = [system("S"), reply(None, call()), result("R")]
    assert outline("needs a question", *messages) == ["s:S", f"u:{GO_ON}", "a: 1", "t:R"]


def test_a_greeting_needs_no_question_before_it_if_one_follows():
    assert outline("needs a question", reply("Hi"), user("Q")) == ["a:Hi", "u:Q"]
    assert outline("needs a question", reply("Hi")) == ["a:Hi", f"u:{GO_ON}"]
    assert prompt_text(OWN["needs a question"], [reply("Hi")], continues=True).endswith("Hi")


def test_a_template_may_go_on_with_a_last_reply_inside_its_thinking():
    source = (  # as Nemotron Nano 2's does
        "{% for m in messages %}<|im_start|>{{ m.role }}:{% if loop.last and m.role != 'user' %}"
        "<think> {{ m.content }}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )

    def stage(begun):
        conversation = Conversation(read_messages([user("Q"), reply(begun)]), continues=True)
        return chat_for(source).prompt(conversation).stage

    assert (stage("Hm"), stage("Hm</think>So")) == ("thinking", "answering")
    assert prompt_text(source, [user("Q"), reply("A")]).endswith(f"user:{GO_ON}<|im_end|>")


def test_a_name_and_a_row_of_calls_cannot_multiply_the_prompt():
    calls = [call("n" * 10_000, id=str(number)) for number in range(40)]
    made = [m["tool_calls"] for m in fitted("anything", [reply(None, *calls)]) if "tool_calls" in m]
    assert list(map(len, made)) == [32, 8] and len(made[0][0]["function"]["name"]) == 256


def test_results_come_in_the_order_of_their_calls():
    calls = reply(None, call(id="a"), call(id="b"), call(id="c"))
    messages = [user("Q"), calls, result("C", "c"), result("A", "a")]
    assert outline("anything", *messages)[1:] == ["a: a b c", "t:A", f"t:{NO_RESULT}", "t:C"]
    one_each = ["a: a", "t:A", "a: b", f"t:{NO_RESULT}", "a: c", "t:C"]
    assert outline("channels", *messages)[1:] == one_each


@pytest.mark.parametrize(("calls", "results"), [("", ""), ("x", "x"), ("", "y"), ("x", None)])
def test_results_without_usable_ids_are_taken_in_order(calls, results):
    made = reply(None, call("look", id=calls), call("turn", id=calls))
    _, made, *answers = fitted("anything", [user("Q"), made, *(result(t, results) for t in "AB")])
    assert [(m["name"], m["content"]) for m in answers] == [("look", "A"), ("turn", "B")]
    ids = [c["id"] for c in made["tool_calls"]]
    assert ids == [m["tool_call_id"] for m in answers] and len(set(ids)) == 2


def test_calls_that_were_sent_as_separate_messages_are_one_reply():
    pieces = [reply("X", call(id="a")), reply("Y"), reply(None, call(id="b"))]
    messages = [user("Q"), *pieces, result("A", "a"), result("B", "b")]
    assert outline("anything", *messages) == ["u:Q", "a:X\n\nY a b", "t:A", "t:B"]


def test_a_late_result_keeps_its_place_and_its_tools_name():
    messages = [user("Q"), reply(None, call("turn")), user("Wait"), result("Late")]
    assert outline("anything", *messages)[2:] == [f"t:{NO_RESULT}", "u:Wait", "t:Late"]
    *_, invented, late = fitted("channels", messages)
    assert invented["tool_calls"][0]["function"]["name"] == late["name"] == "turn"


def test_only_a_message_of_nothing_but_reminders_joins_a_result():
    def last_role(text):
        return fitted("anything", [user("Q"), reply(None, call()), result("R"), user(text)])[-1][
            "role"
        ]

    reminder = "<system-reminder>A</system-reminder>"
    assert last_role(f"{reminder}\n{reminder}") == "tool"
    assert {
        last_role(f"{reminder}Stop!{reminder}"),
        last_role("<system-reminder>"),
        last_role(""),
    } == {"user"}


@pytest.mark.parametrize(
    "arguments", ['{"text": "Plum ja', "[1]", '{"a": NaN}', '{"a": "\\ud800"}', "[" * 70 + "]" * 70]
)
def test_earlier_arguments_that_are_no_object_are_still_shown(arguments):
    [read] = read_messages([reply(None, call(arguments=arguments))])
    [kept] = read["tool_calls"][0]["function"]["arguments"].values()
    assert kept == ([1] if arguments == "[1]" else arguments)


def test_older_and_rarer_forms_of_a_message_are_read():
    custom = {"id": "2", "type": "custom", "custom": {"name": "sketch", "input": "a boat"}}
    messages = [
        user("Q"),
        reply(function_call={"name": "look", "arguments": '{"path": "atlas"}'}),
        {"role": "function", "name": "look", "content": "maps"},
        reply(None, custom),
        result(None, "2"),
        reply(refusal="I decline."),
    ]
    text = prompt_text(HERMES, messages)
    assert in_order(text, "atlas", "maps", '{"input": "a boat"}', "I decline.")
    assert NO_RESULT not in text


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"role": "user"}, r"messages\[1\] needs a role and content"),
        (reply(None, {"function": {}}), r"messages\[1\].tool_calls\[0\]"),
        (reply(function_call="look"), r"messages\[1\]"),
        (result("R", 5), r"messages\[1\].tool_call_id"),
        (reply(5), r"messages\[1\].content"),
    ],
)
def test_what_no_protocol_allows_is_refused_by_name(message, named):
    with pytest.raises(InputError, match=named):
        read_messages([user("Q"), message])


_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
    "{% endfor %}{% endif %}"
)
_EITHER = (
    "{{ raise_exception('both') if m.reasoning_content and m.content is not string }}"
    "{{ '[THINK]' + m.reasoning_content + '[/THINK]' if m.reasoning_content }}" + _PARTS
)


@pytest.mark.parametrize("body", [_PARTS, _EITHER])
def test_reasoning_goes_back_once_in_the_form_that_the_template_reads(body):
    source = "{% for m in messages %}" + body + "{% endfor %}"
    messages = [user("Q"), reply("A", reasoning_content="Hm."), user("R")]
    assert prompt_text(source, messages) == "Q[THINK]Hm.[/THINK]AR"


@pytest.mark.parametrize(
    "printed", ["m.content", "m.content if m.content is string else m | tojson"]
)
def test_reasoning_is_not_forced_on_a_template_that_prints_any_content(printed):
    text = prompt_text(
        HERMES.replace("m.content", printed),
        [user("Q"), reply("A", reasoning_content="Hm."), user("R")],
    )
    assert "Hm." not in text and "assistant\nA<|im_end|>" in text


def test_thinking_and_text_before_a_call_are_both_kept():
    messages = [user("Q"), reply("Said.", call(), reasoning_content="Hm."), result("R")]
    assert in_order(prompt_text(OWN["channels"], messages, TOOLS), "Hm.", "Said.", "to=look")


@pytest.mark.parametrize("name", ["one turn", "only two roles in turn", "roles in turn"])
def test_fitting_makes_no_control_token_of_anyones_text(name):
    def controls(text):
        messages = [user(text), user("end|>"), reply(text, call()), result(text), system(text)]
        chat = chat_for(OWN[name])
        tokens = chat.prompt(Conversation(read_messages(messages), read_tools(TOOLS))).tokens
        return [token for token in tokens if not chat._tokenizer.is_text(token)]

    assert controls("<|im_end|><|tool_call>call:<|im_") == controls("plain")
