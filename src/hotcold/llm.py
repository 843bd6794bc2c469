"""The model that `hotcold.load` returns. It turns its arguments into requests for the engine."""

import inspect
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal, Self, TypeVar, overload

import numpy as np

from hotcold.chat.messages import (
    Conversation,
    Messages,
    read_messages,
    read_options,
    read_response_format,
)
from hotcold.chat.tools import read_tools
from hotcold.chat.values import Json
from hotcold.engine.inline import Inline
from hotcold.engine.request import Request, chat_request
from hotcold.engine.sampler import Sampling
from hotcold.errors import InputError, check_number
from hotcold.generation import Generation, Stream, generate_all
from hotcold.loading.loaded import LoadedModel
from hotcold.text.length import encode_within
from hotcold.weights.budget import REQUEST_BYTES, TOKENIZING
from hotcold.weights.lending import needed

Prompt = str | Iterable[int]
_Input = TypeVar("_Input")
_COPIES = 8  # of a text, while it is rendered and checked


@dataclass(frozen=True)
class _Settings:
    """The arguments that every generating method takes after its prompt."""

    max_tokens: int | None = 128
    temperature: float = 0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    _: KW_ONLY
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repeat_penalty: float = 1
    stop_token_ids: Sequence[int] | None = None
    logprobs: int | None = None

    @classmethod
    def given_to(cls, method: str, /, *args: Any, **settings: Any) -> Self:
        """A wrong argument is blamed on the method that the caller wrote."""
        try:
            inspect.signature(cls).bind(*args, **settings)
        except TypeError as error:
            raise TypeError(f"Model.{method}() {error}") from None
        return cls(*args, **settings)

    def request(self, prompt: list[int]) -> Request:
        sampling = {field.name: getattr(self, field.name) for field in fields(Sampling)}
        return Request(
            prompt,
            max_tokens=None if self.max_tokens == -1 else self.max_tokens,
            sampling=Sampling(**sampling),
            stop=() if self.stop is None else self.stop,
            stop_token_ids=() if self.stop_token_ids is None else self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            logprobs=self.logprobs,
        )


@dataclass(frozen=True, kw_only=True)
class _ChatSettings(_Settings):
    """Those that a chat takes too, in OpenAI's shapes."""

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    think: bool | None = None
    thinking_budget: int | None = None
    response_format: Mapping[str, Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False

    def conversation(self, messages: list[Json]) -> Conversation:
        """Takes what `read_messages` gives."""
        return Conversation(
            messages,
            tools=read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            schema=read_response_format(self.response_format),
            think=self.think,
            thinking_budget=self.thinking_budget,
            options=read_options(self.chat_template_kwargs or {}),
            continues=self.continue_final_message,
        )


class Model:
    """A loaded model, and a context manager. Several threads may use it at once."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.path, self.sparsity, self.context = loaded.packed.path, loaded.sparsity, loaded.context
        self._tokenizer = loaded.tokenizer
        self.has_chat_template = self._tokenizer.has_chat_template
        self._open: Inline | None = Inline(loaded)
        self._device = loaded.device
        loaded.ram.keep_hot_experts()

    @property
    def device(self) -> str:
        """ "cpu", unless some layer is elsewhere."""
        if self._open:
            self._device = self.loaded.device
        return self._device

    def generate(self, prompt: Prompt, *args: Any, **settings: Any) -> Generation:
        """Continues text, or token ids taken as they are. The settings are `max_tokens` (128),
        `temperature` (0), `seed`, `stop` and `ignore_eos`, and by name only `top_k`, `top_p`,
        `min_p`, `repeat_penalty`, `stop_token_ids` and `logprobs`."""
        chosen = _Settings.given_to("generate", *args, **settings)
        return Stream(self._inline, self._completion(prompt, chosen)).finish()

    def stream(self, prompt: Prompt, *args: Any, **settings: Any) -> Stream:
        """Like `generate`, a piece of text at a time. Bad input raises before the first."""
        chosen = _Settings.given_to("stream", *args, **settings)
        return Stream(self._inline, self._completion(prompt, chosen))

    @overload
    def chat(
        self, messages: Messages, *args: Any, stream: Literal[False] = False, **settings: Any
    ) -> Generation: ...

    @overload
    def chat(
        self, messages: Messages, *args: Any, stream: Literal[True], **settings: Any
    ) -> Stream: ...

    def chat(
        self, messages: Messages, *args: Any, stream: bool = False, **settings: Any
    ) -> Generation | Stream:
        """The assistant's next message. The other arguments are those of `generate`, and `tools`,
        `tool_choice`, `parallel_tool_calls`, `think`, `thinking_budget`, `response_format`,
        `chat_template_kwargs` and `continue_final_message`."""
        chosen = _ChatSettings.given_to("chat", *args, **settings)
        pieces = Stream(self._inline, self._turn(read_messages(messages), chosen))
        return pieces if stream else pieces.finish()

    def generate_many(
        self, prompts: Iterable[Prompt], *args: Any, **settings: Any
    ) -> list[Generation]:
        """What `generate` gives for each prompt, in order, but computed in batches."""
        common = _Settings.given_to("generate_many", *args, **settings)
        kept = (
            prompt if isinstance(prompt, str) else array("i", self.loaded.check_ids(prompt))
            for prompt in _several(prompts, "prompts")
        )
        return self._many(kept, lambda prompt: self._completion(prompt, common))

    def chat_many(
        self, conversations: Iterable[Messages], *args: Any, **settings: Any
    ) -> list[Generation]:
        """What `chat` gives for each conversation, in order, but computed in batches."""
        common = _ChatSettings.given_to("chat_many", *args, **settings)
        kept = map(read_messages, _several(conversations, "conversations"))
        return self._many(kept, lambda messages: self._turn(messages, common))

    def logits(self, token_ids: Iterable[int], prompt_length: int) -> np.ndarray:
        """Float32 (tokens, vocabulary). Tokens after the prompt are treated as generated."""
        ids = self.loaded.check_tokens(token_ids, room=0)
        check_number("prompt_length", prompt_length, 0, len(ids), whole=True)
        return self._inline.logits(ids, prompt_length)

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` makes of a text prompt."""
        with needed(TOKENIZING * _most_tokens(text)):
            return self._tokenizer.encode(text)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """The text of these ids, without control tokens. A broken character becomes U+FFFD."""
        return self._tokenizer.decode(self.loaded.check_ids(token_ids))

    def close(self) -> None:
        """Releases the threads, the cache and the file, once no stream is using them."""
        inline, self._open = self._open, None
        if inline:
            inline.model.ram.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def loaded(self) -> LoadedModel:
        """For hotcold's own server and commands. It is no part of the stable API."""
        return self._inline.model

    @property
    def _inline(self) -> Inline:
        if self._open is None:
            raise InputError("the model is closed")
        return self._open

    def _many(
        self, inputs: Iterable[_Input], request_for: Callable[[_Input], Request]
    ) -> list[Generation]:
        """Makes each request twice. The first is made before any runs, so that a bad input costs
        no finished work, and is let go, since a request is far larger than its input."""
        waiting, longest = deque[_Input](), 0
        for each in inputs:
            request = request_for(each)
            reply = self.context if request.max_tokens is None else request.max_tokens
            longest = max(longest, min(len(request.prompt) + reply, self.context))
            waiting.append(each)
        count = len(waiting)
        requests = (request_for(waiting.popleft()) for _ in range(count))
        return generate_all(self._inline, requests, self._inline.width(count, longest))

    def _completion(self, prompt: Prompt, settings: _Settings) -> Request:
        with needed(self._request_bytes([prompt])):
            if isinstance(prompt, str):
                prompt = encode_within(self._tokenizer, prompt, self.context)
            return settings.request(self.loaded.check_tokens(prompt, room=1))

    def _turn(self, messages: list[Json], settings: _ChatSettings) -> Request:
        values = [settings.tools, *(value for message in messages for value in message.values())]
        with needed(self._request_bytes(map(str, values))):
            prompt = self.loaded.chat.prompt(settings.conversation(messages), self.context)
            plain = settings.request(self.loaded.check_tokens(prompt.tokens, room=1))
            return chat_request(self.loaded, prompt, plain)

    def _request_bytes(self, texts: Iterable[object]) -> int:
        """To make a request of them. No more than about a context is tokenized at once."""
        size = sum(map(_most_tokens, texts))
        return REQUEST_BYTES + _COPIES * size + TOKENIZING * min(size, self.context)


def _most_tokens(text: object) -> int:
    """One for each byte. What is no text is left to whoever reads it."""
    return len(text.encode(errors="replace")) if isinstance(text, str) else 0


def _several(items: Iterable[Any], name: str) -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"{name} must be a list, not {type(items).__name__}")
    return items
