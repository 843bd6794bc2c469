"""What to generate: the one request type, for the Python API and for every route."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

from hotcold.chat.prompt import ChatPrompt
from hotcold.engine.sampler import Sampling, Steering
from hotcold.errors import InputError, check_number
from hotcold.grammar.reply import needs_grammar, reply_grammar
from hotcold.loading.loaded import LoadedModel

if TYPE_CHECKING:
    from hotcold.grammar.masks import Grammar

MOST_LOGPROBS = 20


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
    grammar: "Grammar | None" = None  # at its start: each sequence takes a copy
    logprobs: int | None = None  # alternatives in each token's score; None for no scores
    score_prompt: bool = False  # with `logprobs`, score the prompt's tokens too
    chat: ChatPrompt | None = None  # says how to read the reply; by default it continues the text

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_number("max_tokens", self.max_tokens, 0, whole=True)
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, 0, MOST_LOGPROBS, whole=True)


def chat_request(model: LoadedModel, prompt: ChatPrompt, plain: Request) -> Request:
    """Adds the chat and its reply's grammar to `plain`, a request for the prompt's tokens."""
    if not needs_grammar(prompt):
        return replace(plain, chat=prompt)
    is_only_text = prompt.conversation.schema is None and not prompt.conversation.tools.allowed
    if plain.ignore_eos and not is_only_text:
        raise InputError("JSON and tool calls must be able to end, so ignore_eos cannot be set")
    return replace(plain, chat=prompt, grammar=reply_grammar(model.grammars, prompt))
