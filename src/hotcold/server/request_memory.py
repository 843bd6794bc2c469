"""The part of the RAM budget that requests take, from their arrival to the end of their answers."""

from collections.abc import Sequence

from hotcold.engine.choice import Choice
from hotcold.server.refusal import Refusal
from hotcold.weights import lending
from hotcold.weights.budget import MIB, TOKENIZING

MOST_UNSENT = 256  # pieces of a stream; then its sequences wait for their reader

# Bytes, rounded up from what CPython's objects take.
_REQUEST = 64 << 10  # its connection, its tasks and its fields
_BODY_BYTE = 8  # parsed, and as a conversation
_SEQUENCE = 16 << 10  # its sampler, parser and drafter
_TOKEN = 56  # an integer, its places in lists, and its text
_TOKEN_COPY = 16  # in the scheduler's list and the drafter's text, for each of a prompt's choices
_SCORE = 600  # one log-probability, with its entry in the answer
_HANDLER = 8 * MIB  # to parse and tokenize a small body, and compile its schema


class RequestMemory:
    """Only the event loop's thread may take and give."""

    def __init__(self, total: int) -> None:
        self.for_bodies = total // 4  # that are arriving, or wait to be parsed
        self.handlers = max(total // _HANDLER, 2)  # that may run at once
        self.most_tokenized = total // 2 // TOKENIZING
        self._for_replies, self._held = total - self.for_bodies, 0
        self.most_replied = self._for_replies // 4 // _TOKEN  # tokens, in one request's replies

    def most_scored(self, top: int) -> int:
        """Tokens in one request, each with `top` alternatives."""
        return self._for_replies // 2 // _scores_bytes(1, top)

    def take(self, size: int) -> None:
        if size > self._for_replies:
            raise Refusal(
                f"this request would take {size // MIB} MiB, and the RAM budget leaves "
                f"{self._for_replies // MIB} for requests: ask for fewer sequences or tokens"
            )
        if self._held + size > self._for_replies:
            message = "the server is full: the RAM budget holds no more requests at once"
            raise Refusal(message, status=429, code="queue_full")
        self._held += size
        lending.claim(size)

    def give_back(self, size: int) -> None:
        self._held -= size
        lending.release(size)


def handler_bytes(body: int) -> int:
    """The most that it takes to parse and tokenize a body of this size."""
    return _HANDLER + (_BODY_BYTE + TOKENIZING) * body


def request_bytes(body: int, choices: Sequence[Choice], stream: bool, parallel: int) -> int:
    """The most that a request holds outside the KV pool. `body` is the size of that."""
    first = choices[0].request  # the others differ only in prompt and seed
    prompts = {id(choice.prompt): len(choice.prompt) for choice in choices}
    prompt_tokens = sum(len(choice.prompt) for choice in choices)
    reply_tokens = sum(choice.max_tokens for choice in choices)
    size = _REQUEST + _BODY_BYTE * body + _SEQUENCE * len(choices)
    size += _TOKEN * sum(prompts.values()) + _TOKEN_COPY * prompt_tokens
    if len(choices) > 1:  # a lone reply ends when it leaves the pool, but these wait for the last
        size += _TOKEN * reply_tokens
    if first.grammar:
        longest = max(choice.max_tokens for choice in choices)
        size += first.grammar.most_bytes(min(len(choices), parallel), longest)
    if first.logprobs is not None:
        scored = min(reply_tokens, MOST_UNSENT) if stream else reply_tokens
        if first.score_prompt:
            scored += prompt_tokens
        size += _scores_bytes(scored, first.logprobs)
    return size


def _scores_bytes(tokens: int, top: int) -> int:
    return tokens * (top + 2) * _SCORE  # a token's own entry is twice the size
