"""What makes a long history quick to render changes nothing in its prompt."""

from random import Random

import pytest
from commands import user
from histories import TOOLS, History, call, reply, result
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2.sandbox import ImmutableSandboxedEnvironment
from picky_templates import NAMES, chat_for, prompt_text, source_of
from toy_tokenizers import CONTROLS, STYLES, toy

from hotcold.chat import template
from hotcold.chat.history import fit_history
from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.template import ChatTemplate
from hotcold.chat.writer import Writer
from hotcold.errors import PromptTooLong
from hotcold.text import guard


class PlainSandbox(ImmutableSandboxedEnvironment):
    metered = ImmutableSandboxedEnvironment.from_string

    def __init__(self, filters, **options):
        super().__init__(**options)
        self.filters.update(filters)


def as_jinja_would(source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(template, "shorten_loops", lambda parsed, environment: parsed)
        patch.setattr(template, "Sandbox", PlainSandbox)
        return ChatTemplate(source, "a test", {"eos_token": "."})


def loop_of(steps):
    pairs = ([reply(None, call(id=str(n))), result("R", str(n))] for n in range(steps))
    return [user("Go."), *(message for pair in pairs for message in pair)]


@pytest.mark.parametrize("name", NAMES)
def test_a_template_prints_what_it_would_unchanged(name, monkeypatch):
    source = source_of(name)
    ours, plain = (
        ChatTemplate(source, "a test", {"eos_token": "."}),
        as_jinja_would(source, monkeypatch),
    )
    writers, habits = [Writer(t, False) for t in (ours, plain)], chat_for(source)._layout._habits
    for seed in range(20):
        messages = fit_history(read_messages(History(Random(seed)).messages), habits[True], True)
        first, second = (writer.render(messages, TOOLS[:1], {}) for writer in writers)
        assert first == second


@pytest.mark.parametrize(
    "body",
    [
        "{% if not n.a %}{% set n.a = x > 1 %}{% else %}{{ x }}{% endif %}",
        "{% if not n.a %}{% set n.a = x > 1 %}{% endif %}{{ x }}",
        "{% if n.a %}{{ x }}{% elif x > 1 %}{% set n.a = true %}{% endif %}",
        "{% if x.imag %}{% elif x > 1 %}{{ x }}{% endif %}",
        "{% if x == y + 1 %}{% set n.a = true %}{% endif %}",
        "{% if x > 1 %}{% set n.a = x %}{% endif %}",
        "{% if x > 1 and loop.first %}{% set n.a = true %}{% endif %}",
        "{% if x > 2 %}{% set n.a = true %}{% endif %}",
    ],
)
def test_loops_that_only_resemble_a_search_keep_their_output(body, monkeypatch):
    source = (
        "{% for xs in ([1, 3, 2, 0, 2], [2, 0], [0, 3, 3]) %}{% for y in xs %}"
        "{% set n = namespace(a=false) %}{% for x in xs[loop.index:] %}"
        + body
        + "{% endfor %}{{ n.a }} {% endfor %}{% endfor %}"
    )
    expected = as_jinja_would(source, monkeypatch).render([], {})
    assert ChatTemplate(source, "a test", {}).render([], {}) == expected


@pytest.mark.parametrize("name", NAMES)
def test_a_templates_work_grows_as_the_history_does(name, monkeypatch):
    lookups, look_up = [], template.Sandbox.getattr
    monkeypatch.setattr(template.Sandbox, "getattr", lambda *a: lookups.append(1) or look_up(*a))
    source, counts = source_of(name) + "{# compiled anew #}", []
    for steps in (1, 10, 100):  # the first also finds the template's habits
        lookups.clear()
        prompt_text(source, loop_of(steps), TOOLS)
        counts.append(len(lookups))
    assert 0 < counts[2] < 11 * counts[1]


@pytest.mark.parametrize("style", STYLES)
@settings(deadline=None, max_examples=50)
@given(parts=st.lists(st.sampled_from([*CONTROLS, "<", "s>", " ", "\n", "Good", " day", "é"])))
def test_a_prompt_has_the_same_tokens_in_pieces(style, parts):
    text, guard = "".join(parts), toy(style).guard
    assert [i for piece in guard.cut(text, 1) for i in guard.encode(piece)] == guard.encode(text)


@pytest.mark.parametrize(("messages", "length"), [(2000, 250), (1, 500_000)])
def test_a_history_far_past_the_context_is_refused_before_most_is_tokenized(
    messages, length, monkeypatch
):
    read, run = [], guard.run_tokenizer

    def counting(backend, text, start):
        read.append(len(text))
        return run(backend, text, start)

    monkeypatch.setattr(guard, "run_tokenizer", counting)
    monkeypatch.setattr("hotcold.text.tokenizer.run_tokenizer", counting)
    conversation = Conversation(read_messages([user("a" * length)] * messages))
    with pytest.raises(PromptTooLong, match="at least"):
        chat_for(source_of("anything")).prompt(conversation, context=100_000)
    assert 100_000 < sum(read) < 150_000
