"""Jinja's sandbox, in which every loop, call and new value draws on an `Allowance`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import BuiltinMethodType
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from hotcold.chat.allowance import Allowance, size_of

# There is none while Jinja compiles, so it cannot work out a huge constant then.
_allowance: ContextVar[Allowance] = ContextVar("allowance")

_FOR_WEB_PAGES = ("urlize", "striptags", "wordwrap")  # filters whose time can be quadratic
_BUILD_NOTHING = ("length", "count", "first", "last", "default", "d")
_ONLY_READING = frozenset({"get", "items", "keys", "values", "startswith", "endswith"})
# Filters and methods whose work is up to their subject's size, times a number or another size.
_MULTIPLYING = frozenset(
    {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "translate", "batch"}
    | {"slice", "to_bytes", "trim", "strip", "lstrip", "rstrip"}
)
_FORMATTING = frozenset({"format", "format_map"})
_FORESEEN = _MULTIPLYING | _FORMATTING | {"replace", "join", "sum", "round"}
_SEQUENCES = str, bytes, list, tuple
_NUMBER = re.compile(r"\d+")


@contextmanager
def allowing(conversation: object) -> Iterator[None]:
    """A template renders only in this, and raises `Exceeded` if it takes too much."""
    earlier = _allowance.set(Allowance(conversation))
    try:
        yield
    finally:
        _allowance.reset(earlier)


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's own also spends most of a long history's time on its checks of attributes."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(finalize=_made, **options)
        self._safe: set[tuple[type, str]] = set()
        self.filters = {
            name: function if name in _BUILD_NOTHING else _metered(name, function)
            for name, function in {**self.filters, **filters}.items()
            if name not in _FOR_WEB_PAGES
        } | {"hotcold_made": _made, "hotcold_copied": _copied}
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def metered(self, parsed: nodes.Template) -> Template:
        return self.from_string(_Metering().visit(parsed).set_environment(self))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja decides by the type and the name alone. Some codecs take quadratic time."""
        key = type(obj), attr
        if key not in self._safe and super().is_safe_attribute(obj, attr, value):
            if attr == "encode" and isinstance(obj, str):
                return False
            self._safe.add(key)
        return key in self._safe

    def call(self, context: Context, function: Any, /, *args: Any, **named: Any) -> Any:
        allowance = _allowance.get()
        allowance.tick()
        if type(function) is BuiltinMethodType and function.__name__ in _ONLY_READING:
            return function(*args, **_own(named))
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `format`
        if (name := getattr(method, "__name__", None)) in _FORESEEN:
            subject = getattr(function, "__self__", None) or getattr(method, "__self__", "")
            if name == "join":
                args = tuple(map(list, args))
                allowance.foresee(size_of(subject) * sum(map(len, args)))
            else:
                allowance.foresee(_work(name, subject, [*args, *_own(named).values()]))
        return allowance.made(super().call(context, function, *args, **named))

    def call_test(self, *args: Any, **named: Any) -> Any:
        """`select` and its kin call this for each item."""
        _allowance.get().tick()
        return super().call_test(*args, **named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        allowance = _allowance.get()
        if operator == "+":
            total = left + right
            if isinstance(total, str):
                allowance.charge(len(total))
            elif isinstance(total, _SEQUENCES):  # a list that grows is not measured again and again
                allowance.charge(len(total) + size_of(min(left, right, key=len), allowance.tick))
            return total
        if operator == "%" and isinstance(left, str | bytes):
            allowance.foresee(_work("format", left, right if isinstance(right, tuple) else [right]))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            allowance.foresee((left.bit_length() * right) ** 2 // 256)
        elif operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, _SEQUENCES) and isinstance(times, int):
                    allowance.require(size_of(items) * times)
        return allowance.made(super().call_binop(context, operator, left, right))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Of a macro, a block or the whole template."""
        pieces, allowance = list(pieces), _allowance.get()
        allowance.charge(sum(map(len, pieces)))
        return "".join(pieces)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Without its values, which can grow after it has been measured."""
        return "<Namespace>"


def _own(named: dict[str, Any]) -> dict[str, Any]:
    """Jinja passes the variables of a loop or a block along with a call's arguments."""
    named = named.copy()
    named.pop("_loop_vars", None)
    named.pop("_block_vars", None)
    return named


def _made(value: Any) -> Any:
    return _allowance.get().made(value)


def _copied(value: Any) -> Any:
    """A slice, whose items are not new."""
    _allowance.get().charge(len(value) if isinstance(value, _SEQUENCES) else 0)
    return value


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # after a context or an environment

    @wraps(function)
    def metered(*args: Any, **named: Any) -> Any:
        allowance = _allowance.get()
        if name in _FORESEEN and (len(args) > first + 1 or named or name == "join"):
            subject, *others = args[first:]
            if isinstance(subject, Iterator):
                subject = allowance.made(list(subject))
            allowance.foresee(_work(name, subject, [*others, *named.values()]))
            args = (*args[:first], subject, *others)
        return allowance.made(function(*args, **named))

    return metered


def _work(name: str, subject: Any, arguments: Sequence[Any]) -> int:
    """A rough bound on what a filter or a method of `_FORESEEN` makes, or compares."""
    if not arguments:
        return 0
    size = 1 + (len(subject) if isinstance(subject, range) else size_of(subject))
    widest = max((abs(a) if isinstance(a, int) else size_of(a) for a in arguments), default=0)
    if name in _FORMATTING:
        text = str(subject)
        # A width can also come from an argument, after `*` or in nested braces.
        nested = "*" in text or re.search(r"\{[^{}]*\{", text)
        widths = _NUMBER.findall(text + str(arguments) if nested else text)
        fields = text.count("%") + text.count("{")
        return fields * (size_of(arguments) + max(map(int, widths), default=0))
    if name == "replace":
        old = arguments[0]
        found = subject.count(old) if type(subject) is type(old) is str else size
        return found * widest
    if name == "join":
        return widest * (len(subject) if isinstance(subject, _SEQUENCES) else size)
    if name == "sum":  # of lists, each of which copies those before it
        return size * size if any(isinstance(a, _SEQUENCES) for a in arguments) else 0
    return widest * widest if name == "round" else size * widest


class _Metering(NodeTransformer):
    """Sends through a filter what Jinja would do without asking its environment."""

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        loop.body.insert(0, nodes.ExprStmt(_through(nodes.Const("")), lineno=loop.lineno))
        if loop.test:
            loop.test = _through(loop.test, "hotcold_copied")
        return loop

    def visit_Concat(self, joined: nodes.Concat) -> nodes.Node:
        joined.nodes = [_through(self.visit(part)) for part in joined.nodes]
        return joined

    def visit_Getitem(self, item: nodes.Getitem) -> nodes.Node:
        self.generic_visit(item)
        return _through(item, "hotcold_copied") if isinstance(item.arg, nodes.Slice) else item

    def visit_Name(self, name: nodes.Name) -> nodes.Node:
        gathered = name.ctx == "load" and name.name in ("varargs", "kwargs")
        return _through(name) if gathered else name

    def _visit_literal(self, literal: nodes.List | nodes.Tuple | nodes.Dict) -> nodes.Node:
        self.generic_visit(literal)
        constant = all(isinstance(item, nodes.Const) for item in literal.items)
        is_target = isinstance(literal, nodes.Tuple) and literal.ctx != "load"
        return literal if constant or is_target else _through(literal)

    visit_List = visit_Tuple = visit_Dict = _visit_literal


def _through(value: nodes.Node, name: str = "hotcold_made") -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)
