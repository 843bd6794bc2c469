"""One reply with speculation and without. The two take turns, so that drift hits both alike."""

import time
from dataclasses import dataclass, replace
from itertools import islice

from hotcold.engine.choice import Choice
from hotcold.engine.inline import Inline
from hotcold.engine.request import Request
from hotcold.errors import ModelError
from hotcold.loading.loaded import LoadedModel

_TURN = 16  # tokens


@dataclass(frozen=True)
class Comparison:
    tokens: int  # timed: all but the first, which comes from prefill
    plain_seconds: float
    speculated_seconds: float
    drafted_tokens: int
    accepted_tokens: int

    @property
    def ratio(self) -> float:
        return self.plain_seconds / self.speculated_seconds


class Rivals:
    """Two engines on the same weights and threads, each with a KV cache of its own."""

    def __init__(self, model: LoadedModel, context: int) -> None:
        options = replace(model.options, context=context, device="cpu")
        self._engines = [
            Inline(LoadedModel(model.packed, replace(options, speculate=mode), model.backend))
            for mode in ("off", "auto")
        ]

    def compare(self, request: Request) -> Comparison:
        """The request must be greedy or have a seed."""
        plain, speculated = choices = [Choice(request, each.model) for each in self._engines]
        replies = [each.run([choice]) for each, choice in zip(self._engines, choices, strict=True)]
        for reply in replies:
            next(reply)
        seconds, unfinished = [0.0, 0.0], True
        while unfinished:
            for index, reply in enumerate(replies):
                start = time.perf_counter()
                unfinished = len(list(islice(reply, _TURN))) == _TURN
                seconds[index] += time.perf_counter() - start
        if plain.tokens != speculated.tokens:
            raise ModelError("speculation changed the reply, which is a bug in hotcold")
        return Comparison(
            tokens=len(plain.tokens) - 1,
            plain_seconds=seconds[0],
            speculated_seconds=seconds[1],
            drafted_tokens=speculated.usage.drafted_tokens,
            accepted_tokens=speculated.usage.accepted_tokens,
        )
