"""Chat templates that refuse or drop what published ones do, and the published ones themselves."""

import re
from functools import cache
from pathlib import Path

import pytest
from chat_templates import HERMES_CALL, byte_tokenizer, chatml, shown

from hotcold.chat.messages import Conversation, read_messages
from hotcold.chat.prompt import Chat
from hotcold.chat.tools import read_tools

PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "data" / "published" / "templates"


def refuses(condition, among="messages"):
    check = "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"
    return "{% for m in " + among + " %}" + check + "{% endfor %}"


HERMES = chatml(HERMES_CALL)
NOT_FIRST_SYSTEM = refuses("m.role == 'system' and not loop.first")
TALK = "messages if m.role in ('user', 'assistant') and not m.tool_calls"
# One turn holds a reply, its calls and their results, which are found by searching ahead.
ONE_TURN = """\
{% for t in tools or [] %}{% set f = t.function %}<|im_start|>{{ f.name }}: {{ f.description }}
{% for name, p in f.parameters.properties.items() if name != 'type' %}
{{ name }} ({{ p.type }}{{ ' ' + p.default if p.enum and p.default }}) {{ p.description }}
{{ p.enum if p.type == 'string' }} {{ (p.properties or {}) | list }}
{% endfor %}<|im_end|>{% endfor %}
{% set turn = namespace(open=false) %}
{% for m in messages %}{% if m.role != 'tool' %}
{% if not (turn.open and m.role == 'assistant') %}<|im_start|>{{ m.role + '\n' }}{% endif %}
{% for c in m.tool_calls or [] %}
<|tool_call>call:{{ c.function.name }}{{ c.function.arguments }}<tool_call|>{% endfor %}
{% set scan = namespace(done=not m.tool_calls) %}
{% for k in range(loop.index, messages | length) %}{% if scan.done %}
{% elif messages[k].role == 'tool' %}({{ messages[k].name }}: {{ messages[k].content }})
{%- else %}{% set scan.done = true %}{% endif %}{% endfor %}
{% set turn.open = m.tool_calls and not m.content %}
{{ m.content }}{{ '' if turn.open else '<|im_end|>' }}{% endif %}{% endfor %}
{% if add_generation_prompt and not turn.open %}<|im_start|>{{ 'assistant\n' }}{% endif %}"""
# A call keeps its thinking until an answer follows, and names the result after it.
CHANNELS = """\
{{ tools | tojson if tools }}{% set last = namespace(name=none) %}
{% for m in messages %}{% if m.tool_calls %}
{{ raise_exception('both') if m.thinking and m.content }}
{% set later = namespace(answered=false) %}
{% for other in messages[loop.index:] %}
{% if other.role == 'assistant' and not other.tool_calls %}
{% set later.answered = true %}{% endif %}
{% endfor %}
{% if not later.answered %}<|channel|>analysis<|message|>{{ m.thinking or m.content }}{% endif %}
{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}
<|channel|>commentary to={{ f.name }}<|message|>{{ f.arguments | tojson }}<|end|>
{%- elif m.role == 'tool' %}<|start|>{{ last.name + ' ' }}{{ m.content }}<|end|>
{%- elif loop.first or m.role != 'system' %}{% set last.name = none %}
<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"""

OWN = {
    "anything": HERMES,
    "no tools": chatml(tools=""),
    "only two roles in turn": refuses("m.role != loop.cycle('user', 'assistant')")
    + chatml(tools=""),
    "roles in turn": NOT_FIRST_SYSTEM
    + refuses("m.role != loop.cycle('user', 'assistant')", TALK)
    + refuses("not m.content and not m.tool_calls")
    + HERMES,
    "no system after a result": refuses(
        "m.role == 'system' and not loop.first and loop.previtem.role == 'tool'"
    )
    + HERMES,
    "needs a question": NOT_FIRST_SYSTEM
    + refuses("'user' not in messages | map(attribute='role')", "[1]")
    + HERMES,
    "one call and no text": "{# ipython <|start_header_id|> #}"
    + refuses("m.tool_calls and m.tool_calls | length > 1")
    + chatml("{{ f | tojson }}").replace("m.content", "m.content if not m.tool_calls"),
    "one turn": ONE_TURN,
    "channels": CHANNELS,
}
_ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="the published templates are absent"))
NAMES = [*OWN, *(sorted(path.stem for path in PUBLISHED.glob("*.jinja")) or [_ABSENT])]
_CONTROL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]')


def source_of(name):
    return OWN.get(name) or (PUBLISHED / f"{name}.jinja").read_text()


@cache
def tokenizer_for(source):
    """Bytes, and the control tokens that the template and its format spell."""
    controls = {"<s>", *_CONTROL.findall(source)}
    if "<|tool_call>" in controls:
        controls.add('<|"|>')
    return byte_tokenizer(source, sorted(controls), bos_token="<s>")


@cache
def chat_for(source):
    return Chat(tokenizer_for(source))


def prompt_text(source, messages, tools=None, choice="auto", **fields):
    conversation = Conversation(read_messages(messages), read_tools(tools, choice), **fields)
    text = shown(tokenizer_for(source), chat_for(source).prompt(conversation).tokens)
    return text.replace("⟦", "").replace("⟧", "")
