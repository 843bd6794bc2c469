"""One loaded model behind the routes: it turns checked requests into sequences for the engine."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np

from hotcold.api import Model
from hotcold.engine.batcher import Batcher
from hotcold.engine.choice import Choice
from hotcold.engine.generation import Transcript, end_tokens
from hotcold.engine.grammar import Grammars
from hotcold.engine.sampler import Sampler
from hotcold.engine.step_cost import StepCost, firing_rates
from hotcold.errors import InputError
from hotcold.formats.packed import PackedFile
from hotcold.server.fields import Generating
from hotcold.server.live_profile import LiveProfile
from hotcold.server.metrics import Metrics
from hotcold.server.refusal import Refusal
from hotcold.server.settings import MOST_SEQUENCES, Settings
from hotcold.text.stream import StreamDecoder

_CONTEXTS = 2  # in the pool by default, so that even the longest conversation survives another


class Service:
    """Starts the engine's thread, which from then on is the model's only user.

    The model must have been loaded with the settings' `kv_tokens`.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self.settings, self.engine, self.tokenizer = settings, model._engine, model._tokenizer
        packed = PackedFile(model.path, check=False)
        source = packed.manifest.source
        # A folder's path is not for clients to see.
        self.name = settings.name or (PurePath(source).name if os.path.isabs(source) else source)  # noqa: PTH117
        self.created = int(model.path.stat().st_mtime)
        # On a GPU, `load` has set aside this much, and more would displace neurons.
        contexts = _CONTEXTS if self.engine.device == "cpu" else 1
        kv_tokens = settings.kv_tokens or contexts * model.context
        if kv_tokens < model.context:
            raise InputError(f"{kv_tokens} KV tokens cannot hold a context of {model.context}")
        self._ends = end_tokens(self.engine, self.tokenizer)
        self.profile = LiveProfile(settings.profile, packed) if settings.profile else None
        estimate = self._step_cost(packed).estimate if settings.batching == "look-ahead" else None
        counting = self.profile is not None
        self.batcher = Batcher(self.engine, settings.parallel, kv_tokens, estimate, counting)
        self.metrics = Metrics(self.batcher)

    def check_room(self, sequences: int = 1) -> None:
        room = self.settings.parallel + self.settings.queue
        if sequences > (most := min(room, MOST_SEQUENCES)):
            raise Refusal(f"a request may ask for {most} sequences, not {sequences}", "n")
        if self.batcher.load + sequences > room:
            message = f"the server is full: {room} sequences may run or wait at once"
            raise Refusal(message, None, 429, "queue_full")

    def prompt(self, prompt: Any) -> list[int]:
        """The ids of text, or ids as they are."""
        if not isinstance(prompt, str | list):
            raise Refusal("a prompt must be a string or a list of token ids", "prompt")
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        try:
            return self.engine.check_tokens(ids, room=1)
        except InputError as error:
            code = "context_length_exceeded" if len(ids) >= self.engine.context else None
            raise Refusal(str(error), code=code) from None

    def choices(
        self,
        fields: Generating,
        prompts: Sequence[list[int]],
        max_tokens: int | None,
        top: int | None = None,
        echo: bool = False,
        follow_up: Callable[[str], Sequence[int]] | None = None,
    ) -> list[Choice]:
        """`n` for each prompt. With `follow_up` they are messages, and continue no text."""
        steering, stops = fields.steering(self.engine.config.vocab_size), fields.stops()
        schema = fields.json_schema_wanted()
        grammar = None if schema is None else self._grammars.compile(schema)
        banned = self._ends if fields.ignore_eos else ()
        most = self.engine.context if max_tokens is None else max_tokens
        return [
            Choice(
                prompt,
                min(most, self.engine.context - len(prompt)),
                Sampler(fields.sampling(index), banned, steering),
                Transcript(self.tokenizer, [] if follow_up else prompt, self._ends, stops),
                grammar.copy() if grammar else None,
                top,
                StreamDecoder(self.tokenizer, []) if echo and top is not None else None,
                follow_up,
            )
            for prompt in prompts
            for index in range(fields.n)
        ]

    def save_profile(self) -> None:
        if self.profile and (firings := self.batcher.activity.firings):
            self.profile.save(firings.profile)

    def close(self) -> None:
        self.batcher.close()
        self.save_profile()

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.engine.config.vocab_size, self._ends)

    def _step_cost(self, packed: PackedFile) -> StepCost:
        layers, fired = list(packed.layers()), None
        if layers[0].neurons:
            counts: list[np.ndarray] = [w.counts for w in layers if w.counts is not None]
            tokens = packed.manifest.profiled_tokens
            if self.profile and self.profile.earlier.tokens:
                counts, tokens = list(self.profile.earlier.counts), self.profile.earlier.tokens
            fired = firing_rates(counts, tokens)
        return StepCost(self.engine.config, self.engine.sparsity, fired)
