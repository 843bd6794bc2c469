"""Small chat templates with the habits of DeepSeek's, and vocabularies of bytes for them."""

import os
from functools import cache
from pathlib import Path

import pytest
from chat_templates import byte_tokenizer

USER, ASSISTANT, END = "<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"
CALLS, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, CALL_END, SEP = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
OUTPUTS, OUTPUTS_END = "<｜tool▁outputs▁begin｜>", "<｜tool▁outputs▁end｜>"
OUTPUT, OUTPUT_END = "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"
TURN_MARKS = (USER, ASSISTANT)
MARKS = (*TURN_MARKS, CALLS, CALLS_END, CALL, CALL_END, SEP)
MARKS += (OUTPUTS, OUTPUTS_END, OUTPUT, OUTPUT_END)

# Only `+` joins the arguments, so they must be a string.
_FENCED = "function" + SEP + "{{ f.name + '\n```json\n' + f.arguments + '\n```' }}"
_BARE = "{{ f.name }}" + SEP + "{{ '' + f.arguments }}"
_WITHOUT_THOUGHT = "m.content.split('</think>')[-1]"


def _template(call, text="m.content", turn="", opening="", has_calls="m.tool_calls", opens="true"):
    """All system messages come first, no tools are printed, and only a question opens a turn."""
    return (
        "{{ messages | selectattr('role', 'eq', 'system') | join('\n\n', 'content') }}"
        "{% set seen = namespace(calls=false) %}{% for m in messages %}"
        "{% if m.role == 'user' %}" + USER + "{{ m.content }}" + ASSISTANT
        + "{% elif m.role == 'tool' %}" + OUTPUT + "{{ m.content }}" + OUTPUT_END
        + "{% elif m.role == 'assistant' %}"
        "{% if loop.previtem and loop.previtem.role == 'user' %}" + turn + "{% endif %}"
        "{{ " + text + " }}{% if " + has_calls + " %}{% if " + opens + " %}" + CALLS + "{% endif %}"
        "{% for f in m.tool_calls | map(attribute='function') %}" + CALL + call + CALL_END
        + "{% endfor %}" + CALLS_END + "{% set seen.calls = true %}{% endif %}" + END
        + "{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role == 'user' %}" + opening + "{% endif %}"
    )  # fmt: skip


_SWITCH = "{{ '<think>' if thinking is defined and thinking else '</think>' }}"
OWN = {
    "V3": _template(_FENCED, has_calls="m.content is none"),
    "V3-0324": _template(_FENCED),
    "R1": _template(_FENCED, _WITHOUT_THOUGHT, opening="<think>\n", opens="not seen.calls"),
    "R1-0528": _template(_FENCED, _WITHOUT_THOUGHT),
    "V3.1": _template(_BARE, _WITHOUT_THOUGHT, turn="</think>", opening=_SWITCH),
}
_LLAMA_CPP = os.environ.get("HOTCOLD_LLAMA_CPP")
_NEEDS_LLAMA_CPP = pytest.mark.skipif(not _LLAMA_CPP, reason="HOTCOLD_LLAMA_CPP names no checkout")
_PUBLISHED = ("deepseek-ai-DeepSeek-V3.1", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B")
NAMES = [*OWN, *(pytest.param(name, marks=_NEEDS_LLAMA_CPP) for name in _PUBLISHED)]


def source_of(name):
    return OWN.get(name) or Path(_LLAMA_CPP, "models", "templates", f"{name}.jinja").read_text(
        "utf-8"
    )


@cache
def tokenizer_of(name, special=False, marks=MARKS):
    """The marks are `special` in a GGUF file, and not in tokenizer.json."""
    controls, tags = ([END, *marks], []) if special else ([END], marks)
    return byte_tokenizer(source_of(name), controls, [*tags, "<think>", "</think>"], eos_token=END)


def written(name, *calls):
    """The calls, each a name and its JSON, as the model of that template writes them."""
    if "V3.1" in name:
        return CALLS + "".join(f"{CALL}{n}{SEP}{a}{CALL_END}" for n, a in calls) + CALLS_END
    fenced = (f"{CALL}function{SEP}{n}\n```json\n{a}\n```{CALL_END}" for n, a in calls)
    return CALLS + "\n".join(fenced) + CALLS_END
