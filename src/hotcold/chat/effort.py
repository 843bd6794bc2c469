"""Turns any word for a reasoning effort into the nearest one that a chat template knows."""

import re
from functools import cached_property

from hotcold.chat import probes
from hotcold.chat.template import ChatTemplate
from hotcold.chat.values import Json

_VARIABLE = "reasoning_effort"
_SCALE = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")
# A template may print any word that it is given, as gpt-oss's does, though its model knows these.
_USUAL = ("low", "medium", "high")


class Efforts:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def fit(self, options: Json, think: bool | None) -> Json:
        """The template's variables. An effort that means nothing to it is left to its default."""
        if _VARIABLE not in self._template.source:
            return options
        effort = options.get(_VARIABLE)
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

    def _nearest(self, effort: str) -> str | None:
        word = re.sub(r"[\s_-]", "", effort.lower())
        if word not in _SCALE:
            return effort if self._names(effort) and self._takes(effort) else None
        wanted = _SCALE.index(word)
        # From the top, so that the greater of two wins a tie. Little thinking is still some.
        known = [other for other in reversed(self._known) if other != "none" or word == "none"]
        return min(known, key=lambda other: abs(_SCALE.index(other) - wanted), default=None)

    @cached_property
    def _known(self) -> list[str]:
        return [w for w in _SCALE if (w in _USUAL or self._names(w)) and self._takes(w)]

    def _names(self, word: str) -> bool:
        return any(quote + word + quote in self._template.source for quote in "'\"")

    def _takes(self, effort: object) -> bool:
        variables = {_VARIABLE: effort, "enable_thinking": True, "add_generation_prompt": True}
        return bool(probes.attempt(self._template.render, [probes.user()], variables))
