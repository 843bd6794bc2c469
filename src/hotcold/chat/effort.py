"""Tells a chat template whether and how hard to think, in the words that it knows."""

import re
from functools import cached_property

from hotcold.chat import probes
from hotcold.chat.template import ChatTemplate
from hotcold.chat.values import Json

_VARIABLE = "reasoning_effort"
_SCALE = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")
# A template may print any word that it is given, as gpt-oss's does, though its model knows these.
_USUAL = ("low", "medium", "high")
# For off and on, where a template looks for its switch in the system message, as Nemotron's do.
_PHRASES = (("/no_think", "/think"), ("{'reasoning': False}", "{'reasoning': True}"))
_OWN_SWITCH = re.compile(r"(?<![\w.])thinking is (?:not |un)?defined")


class Efforts:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def fit(self, options: Json, think: bool | None) -> Json:
        """The template's variables. An effort that means nothing to it is left to its default."""
        effort = options.get(_VARIABLE)
        if _VARIABLE not in self._template.source:
            if isinstance(effort, str) and think is not False:
                return self._flag(effort) | options
            return options
        if effort is None and "enable_thinking" not in self._template.source:
            if think is False:  # the effort is its only switch
                effort = "none"
            elif think and "none" in self._known:
                effort = "medium"
        if isinstance(effort, str):
            effort = self._nearest(effort)
        elif effort is not None and not self._takes(effort):  # a few take a number
            effort = None
        others = {name: value for name, value in options.items() if name != _VARIABLE}
        return others if effort is None else others | {_VARIABLE: effort}

    def with_switch(self, messages: list[Json], think: bool | None) -> list[Json]:
        """Adds the phrase for `think` to the system message, if the template has no other way."""
        if think is None or self._phrases is None:
            return messages
        off, on = self._phrases
        phrase, (first, *rest) = on if think else off, messages
        if first["role"] != "system":
            return [{"role": "system", "content": phrase}, *messages]
        return [first | {"content": f"{first['content']}\n\n{phrase}"}, *rest]

    def own_switch(self, think: bool) -> Json:
        """The variable that DeepSeek V3.1's template reads in place of `enable_thinking`."""
        return {"thinking": think} if self._reads_thinking else {}

    @cached_property
    def has_switch(self) -> bool:
        return self._heeds("enable_thinking")

    @cached_property
    def _reads_thinking(self) -> bool:
        is_named = _OWN_SWITCH.search(self._template.source) is not None
        return is_named and not self.has_switch and self._heeds("thinking")

    def _heeds(self, switch: str) -> bool:
        def prompt(think: bool) -> str:
            variables = {switch: think, "add_generation_prompt": True}
            return probes.attempt(self._template.render, [probes.user()], variables)

        return prompt(think=True) != prompt(think=False)

    @cached_property
    def _phrases(self) -> tuple[str, str] | None:
        for off, on in _PHRASES:
            if re.search(f"{re.escape(off)}['\"] in ", self._template.source):
                # Its source may name `enable_thinking` only as a variable of its own.
                return None if self.has_switch else (off, on)
        return None

    def _flag(self, effort: str) -> Json:
        """Nemotron 3 tries hard unless a flag such as `low_effort` is set."""
        flagged = [w for w in _USUAL if f"{w}_effort is defined" in self._template.source]
        word = _as_word(effort)
        nearest = _nearest_among([*flagged, "high"], word) if word in _SCALE else None
        return {f"{nearest}_effort": True} if nearest in flagged else {}

    def _nearest(self, effort: str) -> str | None:
        if (word := _as_word(effort)) in _SCALE:
            return _nearest_among(self._known, word)
        return effort if self._names(effort) and self._takes(effort) else None

    @cached_property
    def _known(self) -> list[str]:
        return [w for w in _SCALE if (w in _USUAL or self._names(w)) and self._takes(w)]

    def _names(self, word: str) -> bool:
        return any(quote + word + quote in self._template.source for quote in "'\"")

    def _takes(self, effort: object) -> bool:
        variables = {_VARIABLE: effort, "enable_thinking": True, "add_generation_prompt": True}
        return bool(probes.attempt(self._template.render, [probes.user()], variables))


def _as_word(effort: str) -> str:
    return re.sub(r"[\s_-]", "", effort.lower())


def _nearest_among(known: list[str], word: str) -> str | None:
    """All are words of the scale, and `known` is in its order."""
    wanted = _SCALE.index(word)
    # From the top, so that the greater of two wins a tie. Little thinking is still some.
    others = [other for other in reversed(known) if other != "none" or word == "none"]
    return min(others, key=lambda other: abs(_SCALE.index(other) - wanted), default=None)
