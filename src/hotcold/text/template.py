"""A model's Jinja chat template, run in a sandbox in the dialect that transformers defines."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hotcold.errors import InputError, ModelError
from hotcold.text.settings import one_line


class ChatTemplate:
    """A compiled template. `origin` names its file, and `tokens` holds `bos_token` and the like."""

    def __init__(self, source: str | bytes, origin: str, tokens: Mapping[str, str]) -> None:
        self._origin = origin
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(tokens, raise_exception=_refuse, strftime_now=_format_now)
        try:
            text = source.decode("utf-8-sig") if isinstance(source, bytes) else source
            self._template = sandbox.from_string(text)
        except Exception as error:
            raise self._broken(error) from None

    def render(self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool) -> str:
        try:
            return self._template.render(
                messages=messages,
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
            )
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise self._broken(error) from None

    def _broken(self, error: Exception) -> ModelError:
        return ModelError(f"the chat template in {self._origin} is broken: {one_line(error)}")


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
    return datetime.now().strftime(pattern)
