"""A model's Markdown as HTML for the chat page. It can run no script and load nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import nh3
from markdown_it import MarkdownIt
from markdown_it.token import Token

_OPEN_BLOCKS = 2  # "1. a\n\n2" is a list and a paragraph, until a full stop joins them

# HTML in the text stays text, and an image becomes a link.
_PARSER = MarkdownIt("commonmark", {"html": False, "breaks": True})
_PARSER.enable(["table", "strikethrough"]).disable("image")
_CLEANER = nh3.Cleaner(
    tags={
        *("p", "br", "hr", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "pre", "code"),
        *("a", "em", "strong", "s", "ul", "ol", "li", "table", "thead", "tbody", "tr", "th", "td"),
    },
    attributes={
        "a": {"href"},
        "code": {"class"},  # "language-" and the word after a fence
        "ol": {"start"},
        "th": {"align"},
        "td": {"align"},
    },
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes={"http", "https", "mailto"},
)


class Rendered(NamedTuple):
    """In two parts, so that the page sends only the end of a growing reply again."""

    settled: str  # the HTML of the blocks that more text cannot change
    lines: int  # of the text, that those blocks take
    open: str  # the HTML of the rest


def render(text: str) -> Rendered:
    tokens = _PARSER.parse(text)
    starts = []  # of top-level blocks: the index of the token, and its line
    for index, token in enumerate(tokens):
        if token.level == 0 and token.map:
            starts.append((index, token.map[0]))
        if style := token.attrGet("style"):  # of a table's cell; the page's policy forbids styles
            token.attrs = {"align": str(style).removeprefix("text-align:")}
    cut, lines = starts[-_OPEN_BLOCKS] if len(starts) > _OPEN_BLOCKS else (0, 0)
    return Rendered(_html(tokens[:cut]), lines, _html(tokens[cut:]))


def _html(tokens: Sequence[Token]) -> str:
    return _CLEANER.clean(_PARSER.renderer.render(tokens, _PARSER.options, {}))
