"""A model's Jinja chat template, run in a sandbox in the dialect that transformers defines."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from hotcold.chat.allowance import Exceeded
from hotcold.chat.loops import shorten_loops
from hotcold.chat.sandbox import Sandbox, allowing
from hotcold.errors import InputError, ModelError
from hotcold.text.settings import one_line

_LONGEST_SOURCE = 200_000  # characters: ten times the longest that we know, and seconds to compile
_LONGEST_DATE = 1000  # characters of a pattern, which can ask for 256 times as many
_UNPADDED = re.compile(r"%%|%-([deHIjmMSUVWyY])")  # as in %-d, which Windows refuses
# A GGUF file may give only the name of one of llama.cpp's built-in formats.
_NAME = re.compile(r"[a-z][a-z0-9_.-]*")
_NAMED = {
    "chatml": (
        "{% for m in messages %}"
        "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
    "mistral-v7-tekken": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ '[SYSTEM_PROMPT]' + m.content + '[/SYSTEM_PROMPT]' }}"
        "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
        "{% else %}{{ '[INST]' + m.content + '[/INST]' }}{% endif %}"
        "{% endfor %}"
    ),
}


class RunawayTemplate(ModelError):
    """One that takes too much time or memory. Trying it on other messages would take as long."""


class ChatTemplate:
    """A compiled template. `origin` names its file, and `tokens` holds `bos_token` and the like."""

    def __init__(self, source: str | bytes, origin: str, tokens: Mapping[str, str]) -> None:
        self._origin = origin
        sandbox = Sandbox(
            {"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
        )
        sandbox.globals.update(tokens, raise_exception=_refuse, strftime_now=_format_now)
        try:
            text = (
                source.decode(json.detect_encoding(source)) if isinstance(source, bytes) else source
            )
            if source and not text:
                raise ValueError("it has only a byte order mark")
            if len(text) > _LONGEST_SOURCE:
                raise ValueError(f"it has more than {_LONGEST_SOURCE:,} characters")
            self.source = self._resolve(re.sub(r"\r\n?", "\n", text))  # as Jinja reads it
            self._template = sandbox.metered(shorten_loops(sandbox.parse(self.source), sandbox))
        except ModelError:
            raise
        except Exception as error:
            raise self._broken(error) from None

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        given = {"documents": None, **variables, "messages": messages}
        try:
            with allowing(given):
                return self._template.render(given)
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise self._broken(error) from None

    def _resolve(self, text: str) -> str:
        name = text.strip()
        if not _NAME.fullmatch(name):
            return text
        if name not in _NAMED:
            raise ModelError(
                f"the chat template in {self._origin} is only the name {name[:100]}, and the names "
                f"that hotcold knows are {' and '.join(_NAMED)}; use a file with a whole template"
            )
        return _NAMED[name]

    def _broken(self, error: Exception) -> ModelError:
        kind = RunawayTemplate if isinstance(error, Exceeded) else ModelError
        return kind(f"the chat template in {self._origin} is broken: {one_line(error)}")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training; here it only renders them."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: object) -> NoReturn:
    raise InputError(one_line(message))


def _format_now(pattern: str) -> str:
    now = datetime.now()

    def unpadded(found: re.Match[str]) -> str:
        return str(int(now.strftime(f"%{found[1]}"))) if found[1] else found[0]

    return now.strftime(_UNPADDED.sub(unpadded, pattern[:_LONGEST_DATE]))
