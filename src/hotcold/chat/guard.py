"""Renders a conversation so that every control token in the prompt is the template's own."""

import re
from collections.abc import Callable
from functools import cache

from hotcold.chat.values import Json, map_strings
from hotcold.errors import InputError
from hotcold.text.guard import Guard

Template = Callable[[list[Json], list[Json]], str]  # of the messages and the data

# Templates may build a control token from one of these, as in `'<|' + role + '|>'`.
_USUAL_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
# Many vocabularies have these as tokens without calling them control tokens.
_TAGS = re.compile(r"<(?=/?(?:tool_call|tool_response|think)>)")


def render_guarded(
    guard: Guard,
    template: Template,
    messages: list[Json],
    data: list[Json],
    check: Callable[[str], None],
) -> str:
    """Marked text, for `guard.encode`. `data` holds the tools and the template's options.

    A template can assemble control text by joining, trimming or replacing. Fenced messages
    prevent that, but also hide things like `</think>` that templates look for. So they are
    used only when the two renderings disagree about the control tokens. Fences can make a text many
    times longer, so `check` may first refuse it by the plain rendering.
    """
    fence = _Fence(guard)

    def hide_data(text: str) -> str:
        return _TAGS.sub("<" + guard.marker, guard.hide(text))

    def hide_field(role: str, name: str, value: object) -> object:
        is_data = role == "tool" or name == "tool_calls"
        return map_strings(value, hide_data if is_data else guard.hide)

    def render(messages: list[Json], data: list[Json]) -> str:
        try:
            return template(messages, data)
        except InputError as error:
            raise InputError(str(error).replace(guard.marker, "")) from None

    hidden = [{k: hide_field(m["role"], k, v) for k, v in m.items()} for m in messages]
    open_text = render(hidden, map_strings(data, hide_data))
    check(open_text.replace(guard.marker, ""))
    fenced = [{k: fence.field(k, v) for k, v in m.items()} for m in messages]
    safe_text = render(fenced, map_strings(data, cache(fence.unless_word)))
    return open_text if guard.controls_in(open_text) == guard.controls_in(safe_text) else safe_text


class _Fence:
    """Marks each place where control text could start in a string, or run into it."""

    def __init__(self, guard: Guard) -> None:
        self._marker, self._controls = guard.marker, guard.control_texts
        self._starts = {ord(text[0]): text[0] + guard.marker for text in ("<", *self._controls)}
        self._cores = {re.sub(r"^\W+|\W+$", "", text).lower() for text in self._controls}

    def field(self, name: str, value: object) -> object:
        if name == "role" and self._is_harmless_role(str(value)):
            return value
        is_data = name in ("tool_calls", "tool_call_id")
        return map_strings(value, self.unless_word if is_data else self._always)

    def unless_word(self, text: str) -> str:
        """Templates branch on keys and on words such as "string", so those must stay."""
        is_word = re.fullmatch(r"\$?[\w-]+", text) and text.lower() not in self._cores
        return text if is_word else self._always(text)

    def _always(self, text: str) -> str:
        body = text.lstrip()
        if not body:
            return text
        return text.removesuffix(body) + self._marker + body.translate(self._starts)

    def _is_harmless_role(self, role: str) -> bool:
        return role in _USUAL_ROLES or (
            role.isidentifier() and not any(role.lower() in c.lower() for c in self._controls)
        )
