"""A schema that cannot be compiled costs only its own tool its grammar."""

import pytest
from chat_templates import tool
from replies import Reply

from hotcold.errors import InputError
from hotcold.grammar import masks as grammar_module
from hotcold.grammar import tool_faults
from hotcold.grammar import trial as grammar_trial

NUMBER = {"type": "integer"}
CALL = '<tool_call>\n{"name": "%s", "arguments": {"unlisted": 1}}'


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(tool_faults, "_warned", set())
    monkeypatch.setattr(grammar_trial, "_verdicts", {})


@pytest.fixture
def trials(monkeypatch):
    started, original = [], grammar_trial._try_in_a_process
    monkeypatch.setattr(
        grammar_trial, "_try_in_a_process", lambda g: started.append(g) or original(g)
    )
    return started


def sound(count):
    return [tool(f"t{i}", **{f"p{i}_{j}_": NUMBER for j in range(6)}) for i in range(count)]


def unchecked(tools, *names):
    reply = Reply("hermes", tools)
    start, found = reply.grammar, []
    for name in names:
        reply.grammar = start.copy()
        found += [name] if reply.takes(CALL % name) else []
    return found


def test_faulty_tools_among_many_are_named_once_and_the_rest_are_held(caplog, trials):
    slow = {"allOf": [{"pattern": f"^(.{{{n}}})*$"} for n in (101, 103, 107, 109)], "minLength": 1}
    faulty = [
        tool("lost", x={"$ref": "#/secret"}),
        tool("unclosed", x={"type": "string", "pattern": "(secret"}),
        tool("slow", x={"type": "string"} | slow),
    ]
    tools = [*sound(100)[:50], *faulty, *sound(100)[50:]]
    names = ["lost", "unclosed", "slow"]
    assert unchecked(tools, "t0", "t50", "t99", *names) == names
    assert len(trials) <= 5
    trials.clear()
    assert unchecked(tools, "t0", *names) == names and not trials
    assert [record.name for record in caplog.records] == ["hotcold"] * 3
    assert {record.args[0] for record in caplog.records} == set(names)
    assert "secret" not in caplog.text


def test_the_most_tools_that_a_request_may_offer_are_all_held(caplog):
    tools = sound(512)
    assert not unchecked(tools, "t0", "t511") and not caplog.records
    assert Reply("hermes", tools).grammar.most_bytes(1, 4096) < 16 << 20


def test_of_tools_that_are_too_large_together_the_largest_give_way(monkeypatch, caplog):
    monkeypatch.setattr(grammar_module, "survives", lambda source: len(source) < 8000)
    large = tool("large", **{f"key{index}_": NUMBER for index in range(300)})
    assert unchecked([*sound(5), large], "t0", "t4", "large") == ["large"]
    assert [record.args[0] for record in caplog.records] == ["large"]


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "colour"}, "colour"),
    ],
)
def test_a_strict_tool_is_refused_with_its_fault(schema, named):
    strict = tool("odd", x=schema)
    strict["function"]["strict"] = True
    with pytest.raises(InputError, match=f"the parameters of odd: .*{named}"):
        Reply("hermes", [*sound(40), strict])


def test_a_faulty_response_format_is_not_blamed_on_the_tools(caplog):
    with pytest.raises(InputError, match="colour"):
        Reply("hermes", sound(2), schema={"type": "colour"})
    assert not caplog.records
