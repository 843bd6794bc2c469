"""What to generate: the one request type, for the Python API and for every route."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import numpy as np

from hotcold.engine.sampler import Sampling, Steering
from hotcold.errors import check_number

MOST_LOGPROBS = 20


class Constraint(Protocol):
    """Where one sequence stands in a grammar. It sees only the tokens that are really picked."""

    def most_bytes(self, copies: int, tokens: int) -> int:
        """An estimate, for it and so many copies that run at once, each for so many tokens."""

    def copy(self) -> "Constraint": ...

    def allowed(self) -> np.ndarray | None:
        """(vocabulary,) bool: the tokens that may come next. None allows all."""

    def advance(self, token: int) -> None: ...

    def shed(self) -> None:
        """Frees its memory. The next call works out again where it stands."""


class Parser(Protocol):
    """Reads one reply's tokens, control tokens among them, but not the one that ends it."""

    def dictated(self) -> int | None:
        """The token that must come next whatever the model wants, if there is one."""

    def push(self, token: int) -> str:
        """The text of the answer that this token completes. Stop strings apply to it."""

    def flush(self, ended: bool) -> str:
        """The rest of it. `ended` says that the model ended the reply, and nothing cut it."""

    def take(self) -> Sequence[Any]:
        """What else it has found since the last call, such as reasoning and tool calls."""


@dataclass(frozen=True)
class Request:
    """Whatever is slow to make, such as the grammar, is made before, on the caller's thread."""

    prompt: list[int]  # from `LoadedModel.check_tokens`, with room for one more
    _: KW_ONLY
    max_tokens: int | None = None  # None: until the context is full
    sampling: Sampling = Sampling()
    steering: Steering | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()  # they end the reply as end tokens do
    ignore_eos: bool = False  # never pick an end token
    grammar: Constraint | None = None  # at its start: each sequence takes a copy
    logprobs: int | None = None  # alternatives in each token's score; None for no scores
    score_prompt: bool = False  # with `logprobs`, score the prompt's tokens too
    continues: bool = True  # whether the text follows the prompt's, and does not start a message
    parser: Callable[[], Parser] | None = None  # by default, all of the reply's text is the answer

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_number("max_tokens", self.max_tokens, 0, whole=True)
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, 0, MOST_LOGPROBS, whole=True)
