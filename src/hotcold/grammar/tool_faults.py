"""Finds the tools whose schemas cannot be compiled, so that the others are still enforced."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hotcold.chat.tools import Tool
from hotcold.chat.values import to_json
from hotcold.errors import InputError
from hotcold.grammar.argument_rules import arguments_rule
from hotcold.grammar.lark import Lark
from hotcold.grammar.schema import json_rule
from hotcold.grammar.trial import faults_of

# A fault's own words would quote the schema, and the log holds nothing of a request but names.
_FAULTY = "its schema cannot be compiled; with `strict`, an error says why"
_CROWDED = "the schemas are too large to be compiled together"
_MOST_REMEMBERED = 4096
_warned: set[bytes] = set()  # digests, since an agent sends the same tools with every request
_log = logging.getLogger("hotcold")


def check_strict(tools: Sequence[Tool]) -> None:
    """A strict tool may ask for nothing that `response_format` could not."""
    sources = {}
    for tool in tools:
        if tool.strict:
            try:
                sources[tool.name] = f"start: {json_rule({'type': 'object'} | tool.parameters)}"
            except InputError as error:
                raise _refusal(tool.name, str(error)) from None
    for name, fault in zip(sources, faults_of(list(sources.values())), strict=True):
        if fault:
            raise _refusal(name, fault)


def attempts(tools: Sequence[Tool], notation: str) -> Iterator[list[Tool]]:
    """`tools`, with ever more of them free to take any arguments. A strict one never is."""
    by_name = {tool.name: tool for tool in tools}
    if _warned:
        by_name |= {t.name: _freed(t) for t in tools if _digest(t, notation, _FAULTY) in _warned}
    yield list(by_name.values())

    sources, faults = _try_each(list(by_name.values()), notation)
    for name, fault in faults.items():
        if by_name[name].strict:
            raise _refusal(name, fault)
        _warn_once(by_name[name], notation, _FAULTY)
        by_name[name] = _freed(by_name[name])
    if faults:
        yield list(by_name.values())

    # Each compiles alone, so the largest give way, until half of the source is gone each time.
    held = [t for t in by_name.values() if not t.strict and t != _freed(t)]
    held.sort(key=lambda tool: len(sources[tool.name]))
    while held:
        size = sum(len(sources[tool.name]) for tool in held)
        goal = size // 2
        while size > goal:
            tool = held.pop()
            size -= len(sources[tool.name])
            _warn_once(tool, notation, _CROWDED)
            by_name[tool.name] = _freed(tool)
        yield list(by_name.values())


def _try_each(tools: Sequence[Tool], notation: str) -> tuple[dict[str, str], dict[str, str]]:
    """The grammars of those that have one, and the faults of those that fail, by name."""
    sources, faults = {}, {}
    for tool in tools:
        lark = Lark(control_tokens={})
        try:
            sources[tool.name] = lark.source(arguments_rule(lark, tool, notation))
        except InputError as error:
            faults[tool.name] = str(error)
    tried = zip(sources, faults_of(list(sources.values())), strict=True)
    return sources, faults | {name: fault for name, fault in tried if fault}


def _freed(tool: Tool) -> Tool:
    return replace(tool, parameters={"type": "object"})


def _warn_once(tool: Tool, notation: str, reason: str) -> None:
    if (digest := _digest(tool, notation, reason)) not in _warned:
        if len(_warned) >= _MOST_REMEMBERED:
            _warned.clear()
        _warned.add(digest)
        _log.warning("The tool %s may be called with any arguments: %s.", tool.name, reason)


def _digest(tool: Tool, notation: str, reason: str) -> bytes:
    described = to_json([notation, reason, tool.name, tool.strict, tool.parameters])
    return hashlib.sha256(described.encode()).digest()


def _refusal(name: str, fault: str) -> InputError:
    return InputError(f"the parameters of {name}: {fault}")
