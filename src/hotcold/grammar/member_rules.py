"""Lark rules for an object's members in any order: each at most once, and all that are required.

llguidance's own `%json` takes keys only in the schema's order. A model that writes a later key
first could then no longer write the optional ones before it. Here a rule's parameter, of 64 bits,
remembers which keys have been written.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from hotcold.chat.schemas import Object, Schemas
from hotcold.errors import InputError
from hotcold.grammar.lark import Lark, pattern, quoted

_BITS = 64
# Where members must also be counted, the count takes the last bits.
_BITS_BESIDE_A_COUNT, _COUNT, _HIGHEST_COUNT = 52, "[52:64]", 4095
_PATTERN_PART = re.compile(r"(?s)\\.|\[(?:\\.|[^]\\])*\]|.")


class Ending(NamedTuple):
    """What may follow a member."""

    more: str  # leads to the next member
    last: str  # ends the object
    # Free text cannot refuse either of them, so these follow one that came at the wrong time.
    after_needless_more: str = ""
    after_early_last: str = ""


class Member(NamedTuple):
    rule: str  # a sequence, for its key and its value
    ending: Ending


class _Plan(NamedTuple):
    tracked: tuple[Member, ...]  # each has a bit
    required: int  # the first so many of those
    counted: tuple[Member, ...] = ()
    least: int = 0  # of the counted
    most: int = 0
    free: tuple[Member, ...] = ()  # any number of times
    free_from: int = 0  # the count


def any_order(
    lark: Lark, shape: Object, listed: Mapping[str, Member], others: Sequence[Member]
) -> str | None:
    """One member or more, with the object's end. None if it can have no member."""
    plan = _plan(shape, listed, tuple(others))
    if not (plan.tracked or plan.counted or plan.free):
        return None
    return lark.once(plan, partial(_write if plan.tracked or plan.counted else _loop, lark, plan))


def may_be_empty(shape: Object) -> bool:
    return not shape.required and (shape.least == 0 or _has_no_keys(shape))


def other_keys(
    shape: Object, names: str, spelling: Callable[[str], str] = str
) -> list[tuple[str, Schemas]]:
    """For the keys that `shape` does not list: terminal expressions within `names`, and values."""
    if listed := " | ".join(quoted(spelling(key)) for key in shape.properties if key):
        names += f" & ~({listed})"
    searches = [_search(expression) for expression in shape.patterns]
    found = [
        (f"({names} & {search})", value)
        for search, value in zip(searches, shape.patterns.values(), strict=True)
    ]
    if shape.others is not None:
        found.append((f"({' & ~'.join([names, *searches])})", shape.others))
    return found


def _has_no_keys(shape: Object) -> bool:
    return not shape.properties and not shape.patterns and shape.others is None


def _search(expression: str) -> str:
    """A pattern of JSON Schema is looked for in a text, and one of Lark matches all of it."""
    options, depth = [""], 0
    for part in _PATTERN_PART.findall(expression):
        depth += {"(": 1, ")": -1}.get(part, 0)
        if part == "|" and depth == 0:
            options.append("")
        else:
            options[-1] += part
    whole = []
    for option in options:
        start = option[1:] if option.startswith("^") else f"(?s:.*){option}"
        is_anchored = _PATTERN_PART.findall(option)[-1:] == ["$"]
        whole.append(start[:-1] if is_anchored else f"{start}(?s:.*)")
    return pattern("|".join(whole))


def _plan(shape: Object, listed: Mapping[str, Member], others: tuple[Member, ...]) -> _Plan:
    required = tuple(member for key, member in listed.items() if key in shape.required)
    optional = tuple(member for key, member in listed.items() if key not in shape.required)
    if len(listed) > _HIGHEST_COUNT:
        raise InputError(f"an object may list {_HIGHEST_COUNT:,} keys")
    if len(required) > _BITS:
        counted = required[_BITS_BESIDE_A_COUNT:]
        tracked, count = required[:_BITS_BESIDE_A_COUNT], len(counted)
        return _Plan(
            tracked, len(tracked), counted, least=count, most=count, free=optional + others
        )
    members = required + optional
    plain = _Plan(members[:_BITS], len(required), free=members[_BITS:] + others)
    if optional or len(required) > _BITS_BESIDE_A_COUNT or not others:
        return plain
    # As in llguidance, minProperties and maxProperties bind only where no listed key is optional.
    least = min(max(shape.least - len(required), 0), _HIGHEST_COUNT)
    if shape.most is not None and (most := shape.most - len(required)) <= _HIGHEST_COUNT:
        counted = others if most > 0 else ()
        return _Plan(required, len(required), counted, least=least, most=max(most, least))
    if least == 0:
        return plain
    return _Plan(
        required, len(required), others, least=least, most=least, free=others, free_from=least
    )


def _loop(lark: Lark, plan: _Plan) -> str:
    last = " | ".join(f"{member.rule} {member.ending.last}" for member in plan.free)
    return lark.add(f"{_repeated(lark, plan)}? ({last})")


def _repeated(lark: Lark, plan: _Plan) -> str:
    """A loop takes linear time, and recursion on the right, as for the tracked, quadratic."""
    more = " | ".join(f"{member.rule} {member.ending.more}" for member in plan.free)
    return lark.add(f"({more})+")


def _write(lark: Lark, plan: _Plan) -> str:
    one = lark.new_name()  # a member, and all that follows it
    start = lark.new_name() if plan.free else one
    endings = dict.fromkeys(member.ending for member in (*plan.tracked, *plan.counted))
    after = {ending: lark.new_name() for ending in endings}
    complete = _all(
        f"is_ones([0:{plan.required}])" if plan.required else "",
        f"ge({_COUNT},{plan.least})" if plan.counted and plan.least else "",
    )
    full = _all(
        f"is_ones([0:{len(plan.tracked)}])" if plan.tracked else "",
        f"ge({_COUNT},{plan.most})" if plan.counted else "",
    )
    frees = f"ge({_COUNT},{plan.free_from})" if plan.free_from else ""

    def ends(rule: str, ending: Ending, condition: str = "") -> list[str]:
        options = [_option(f"{rule} {ending.last}", _all(condition, complete))]
        if complete and ending.after_early_last:
            resumed = f"{rule} {ending.last} {ending.after_early_last} {start}::_"
            options.append(_option(resumed, _all(condition, f"not({complete})")))
        return options

    options = [
        _option(f"{member.rule} {after[member.ending]}::set_bit({bit})", f"bit_clear({bit})")
        for bit, member in enumerate(plan.tracked)
    ]
    options += [
        _option(f"{m.rule} {after[m.ending]}::incr({_COUNT})", f"lt({_COUNT},{plan.most})")
        for m in plan.counted
    ]
    for ending in dict.fromkeys(member.ending for member in plan.free):
        rules = " | ".join(member.rule for member in plan.free if member.ending == ending)
        options += ends(lark.add(rules), ending, frees)
    _define(lark, one, options)
    if plan.free:
        _define(lark, start, [f"{one}::_", _option(f"{_repeated(lark, plan)} {one}::_", frees)])
    for ending, name in after.items():
        options = [_option(f"{ending.more} {start}::_", "" if plan.free else f"not({full})")]
        if ending.after_needless_more and not plan.free:
            options.append(_option(f"{ending.more} {ending.after_needless_more}", full))
        _define(lark, name, options + ends("", ending))
    return f"{start}::0"


def _all(*conditions: str) -> str:
    given = [condition for condition in conditions if condition]
    return f"and({','.join(given)})" if len(given) == 2 else "".join(given)


def _option(sequence: str, condition: str) -> str:
    return f"{sequence.strip()} %if {condition}" if condition else sequence.strip()


def _define(lark: Lark, name: str, options: list[str]) -> None:
    lark.define(f"{name}::_", "\n|".join(options))
