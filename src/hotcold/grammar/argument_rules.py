"""Lark rules for a tool's arguments, in each notation that models write them in."""

import math

from hotcold.chat.schemas import Shapes
from hotcold.chat.tagged import GLM_TAGS, XML_TAGS
from hotcold.chat.tools import Tool
from hotcold.errors import InputError
from hotcold.grammar.lark import Lark
from hotcold.grammar.tagged_rules import TaggedRules
from hotcold.grammar.value_rules import GemmaRules, JsonRules

TAGS = {"xml": XML_TAGS, "glm": GLM_TAGS}

# Each character that the lexer counts takes a kilobyte, and at 250,000 of them it gives up.
_MOST_COUNTED = 32_768


def arguments_rule(lark: Lark, tool: Tool, notation: str) -> str:
    try:
        shapes = Shapes(tool.parameters, math.inf if tool.strict else _MOST_COUNTED)
        if not shapes.arguments:
            raise InputError(shapes.fault or "no arguments fit the schema")
        if notation in TAGS:
            rule = TaggedRules(lark, shapes, TAGS[notation]).arguments()
        else:
            rule = (GemmaRules if notation == "gemma" else JsonRules)(lark, shapes).arguments()
    except RecursionError:
        raise InputError("the schema is too deeply nested to be compiled") from None
    if shapes.fault:
        raise InputError(shapes.fault)
    return rule
