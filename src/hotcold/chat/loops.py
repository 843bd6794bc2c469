"""Rewrites two kinds of loop in a parsed chat template, to the same output in linear time.

Jinja once had no `break`, so templates search the rest of the history anew for each message.
Those of Gemma 4 and gpt-oss then take a time that grows with the square of an agent's day.
"""

from jinja2 import Environment, nodes
from jinja2.visitor import NodeTransformer

_MEMORY = "hotcold_searches"
# In place of a search through `ITEMS[START:]`. The last match is found once for each list.
_SEARCH = """\
{%- if MEMORY.searched_N is not sameas ITEMS %}
  {%- set MEMORY.searched_N = ITEMS %}
  {%- set MEMORY.last_N = -1 %}
  {%- for ITEM in ITEMS %}
    {%- if TEST %}{% set MEMORY.last_N = loop.index0 %}{% endif %}
  {%- endfor %}
{%- endif %}
{%- if MEMORY.last_N >= START %}{% endif %}"""


def shorten_loops(template: nodes.Template, environment: Environment) -> nodes.Template:
    """The environment needs the extension for loop controls."""
    rewriter = _Rewriter(environment)
    rewriter.visit(template)
    if rewriter.searches:
        template.body[:0] = environment.parse(f"{{% set {_MEMORY} = namespace() %}}").body
    template.set_lineno(1)
    template.set_environment(environment)
    return template


class _Rewriter(NodeTransformer):
    def __init__(self, environment: Environment) -> None:
        self._environment, self.searches = environment, 0

    def visit_For(self, loop: nodes.For) -> nodes.Node | list[nodes.Node]:
        self.generic_visit(loop)
        match loop:
            case nodes.For(body=[nodes.If() as only], else_=[], test=None, recursive=False):
                _end_when_done(only)
                if _only_looks_for_one(loop, only):
                    return self._search_once(loop, only)
        return loop

    def _search_once(self, loop: nodes.For, only: nodes.If) -> list[nodes.Node]:
        assert isinstance(loop.target, nodes.Name) and isinstance(loop.iter, nodes.Getitem)
        assert isinstance(loop.iter.arg, nodes.Slice) and loop.iter.arg.start
        self.searches += 1
        source = _SEARCH.replace("MEMORY", _MEMORY).replace("_N", f"_{self.searches}")
        search = self._environment.parse(source.replace("for ITEM ", f"for {loop.target.name} "))
        _Filler(ITEMS=loop.iter.node, START=loop.iter.arg.start, TEST=only.test).visit(search)
        found = search.body[-1]
        assert isinstance(found, nodes.If)
        found.body = only.body
        return search.body


class _Filler(NodeTransformer):
    def __init__(self, **expressions: nodes.Node) -> None:
        self._expressions = expressions

    def visit_Name(self, name: nodes.Name) -> nodes.Node:
        return self._expressions.get(name.name, name)


def _end_when_done(only: nodes.If) -> None:
    """A loop whose whole body waits on a flag does nothing more once that is set."""
    match only:
        case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]) if _is_flag(flag, only):
            only.else_ = [nodes.Break()]
        case nodes.If(test=flag, body=[]) if _is_flag(flag, only):
            only.body = [nodes.Break()]


def _is_flag(expression: nodes.Node, only: nodes.If) -> bool:
    """Whether it reads an attribute of a namespace, which the loop sets."""
    match expression:
        case nodes.Getattr(node=nodes.Name(name=name), attr=attribute):
            return any((r.name, r.attr) == (name, attribute) for r in only.find_all(nodes.NSRef))
    return False


def _only_looks_for_one(loop: nodes.For, only: nodes.If) -> bool:
    """Whether it sets a flag if any of `items[loop.index:]` passes a test of that item alone."""
    match loop.target, loop.iter, only:
        case (
            nodes.Name(name=item),
            nodes.Getitem(
                node=nodes.Name(),
                arg=nodes.Slice(
                    start=nodes.Getattr(node=nodes.Name(name="loop"), attr="index" | "index0"),
                    stop=None,
                    step=None,
                ),
            ),
            nodes.If(
                body=[nodes.Assign(target=nodes.NSRef(), node=nodes.Const())], elif_=[], else_=[]
            ),
        ):
            return {name.name for name in only.find_all(nodes.Name)} == {item}
    return False
