"""Prefill and decode for one model, with the last sequence's cache kept for the next."""

import threading
import time
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.engine.devices import Devices, build
from hotcold.engine.sampler import Sampler, check_number
from hotcold.errors import InputError, ModelError
from hotcold.formats.packed import PackedFile
from hotcold.formats.weights import SETTINGS
from hotcold.model.state import CacheFull, SequenceState
from hotcold.model.transformer import Chunk, SparseTokens

_DEFAULT_CONTEXT = 8192  # or the model's own, if that is less
_SAMPLED = 16  # on a GPU, one decode step in so many has its work counted


def default_context(config: ModelConfig) -> int:
    return min(config.short_context or config.context, _DEFAULT_CONTEXT)


@dataclass
class Usage:
    """The work behind one result."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, found in the KV cache
    prefill_seconds: float = 0
    decode_steps: int = 0  # the first generated token comes from prefill, and takes none
    decode_seconds: float = 0
    skipped: float = 0  # the share of block weights that decoding skipped
    bytes_per_step: float = 0  # of weights and KV cache, read in decoding


class Engine:
    """Steps from several threads take turns."""

    def __init__(
        self,
        packed: PackedFile,
        backend: CpuBackend,
        context: int | None = None,
        sparsity: float | str = "auto",
        sparse_prefill: bool = False,
        devices: Devices | None = None,
    ) -> None:
        self.config, self.backend = packed.config, backend
        self.context = default_context(self.config) if context is None else context
        check_number("context", self.context, 2, self.config.context, whole=True)
        self.config = self.config.for_context(self.context)
        self.sparsity = packed.auto_sparsity if sparsity == "auto" else float(sparsity)
        setting = packed.manifest.setting(self.sparsity)
        self.sparse_prefill = sparse_prefill or self.config.masked
        # Our selectors were not fitted to the first token, which every later one attends to.
        untouched = packed.manifest.own_predictors and not packed.manifest.recipe.calibrate
        first_sparse = 0 if untouched or self.config.masked else 1
        # Sparse decoding writes other keys and values than prefill would. Keeping them saves
        # reading a reply again, but makes a result depend on what ran before.
        self.keep_replies = setting == 0 or self.sparse_prefill
        try:
            self.transformer, self.device = build(
                packed, backend, self.config, self.context, self.sparsity, devices or Devices("cpu")
            )
        except InputError:
            raise
        except (ValueError, TypeError) as error:  # the native module's checks
            raise ModelError(f"{packed.path} is damaged: {str(error).splitlines()[0]}") from error
        self.transformer.sparse_tokens = SparseTokens(self.sparse_prefill, first_sparse)
        self._lock = threading.RLock()
        self._spare: SequenceState | None = None

    def check_tokens(self, tokens: Iterable[int], room: int) -> list[int]:
        """The ids as a list, if they are valid and leave `room` in the context."""
        if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
            raise InputError(f"expected token ids, not {type(tokens).__name__}")
        ids = list(tokens)
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) + room > self.context:
            raise InputError(
                f"the prompt has {len(ids)} tokens, too many for a context of {self.context}"
            )
        for token in ids:
            check_number("a token id", token, 0, self.config.vocab_size - 1, whole=True)
        return [int(token) for token in ids]

    def generate(
        self, prompt: list[int], sampler: Sampler, usage: Usage
    ) -> Generator[int, None, None]:
        """Tokens until the context is full or the caller closes the generator."""
        cache = self._take_cache(prompt)
        usage.prompt_tokens, usage.cached_tokens = len(prompt), len(cache.tokens)
        try:
            start = time.perf_counter()
            logits = self.prefill(cache, prompt[len(cache.tokens) :])
            token = sampler.pick(logits, prompt)
            usage.prefill_seconds = time.perf_counter() - start
            yield token
            while len(cache.tokens) + 1 < self.context:
                start = time.perf_counter()
                token = sampler.pick(self.decode(cache, token, usage), cache.tokens)
                usage.decode_seconds += time.perf_counter() - start
                yield token
        finally:
            if not self.keep_replies:
                cache.rewind(len(prompt))
            self._spare = cache

    def prefill(self, cache: SequenceState, tokens: Sequence[int]) -> np.ndarray:
        """The last token's logits."""
        length = len(cache.tokens) + len(tokens)
        size = self.transformer.chunk_tokens
        for first in range(0, len(tokens), size):
            last = first + size >= len(tokens)
            logits = self._step(Chunk(cache, tokens[first : first + size], length, int(last)))
        return np.asarray(logits[0])

    def decode(self, cache: SequenceState, token: int, usage: Usage) -> np.ndarray:
        """The logits after one generated token."""
        model, weights = self.transformer, self.config.block_weights
        rounds, turn = divmod(usage.decode_steps, 1 if self.device == "cpu" else _SAMPLED)
        if turn:
            logits = self._step(Chunk(cache, [token]))
            usage.decode_steps += 1
            return np.asarray(logits[0])
        with self._lock:
            skipped, read = sum(t.skipped for t in model.tallies()), model.bytes_read
            logits = self._step(Chunk(cache, [token]))
            skipped = sum(t.skipped for t in model.tallies()) - skipped
            read = model.bytes_read - read
        usage.decode_steps += 1
        usage.skipped += (skipped / weights - usage.skipped) / (rounds + 1)
        usage.bytes_per_step += (read - usage.bytes_per_step) / (rounds + 1)
        return np.asarray(logits[0])

    def logits(
        self, tokens: Sequence[int], prompt_length: int, first_output: int = 0
    ) -> np.ndarray:
        """The logits at each position from `first_output`, exactly as decoding would give them."""
        cache = self.transformer.new_state(len(tokens))
        out = np.empty((len(tokens) - first_output, self.config.vocab_size), np.float32)
        size = self.transformer.chunk_tokens
        for first in range(0, len(tokens), size):
            part = tokens[first : first + size]
            end = max(0, first + len(part) - first_output)
            outputs = min(len(part), end)
            chunk = Chunk(cache, part, prompt_length, outputs)
            out[end - outputs : end] = self._step(chunk)
        return out

    def _step(self, chunk: Chunk) -> np.ndarray:
        with self._lock:
            try:
                return self.transformer.step([chunk])
            except CacheFull:
                if self._spare is None:
                    raise
            self._spare = None  # which frees its slots
            return self.transformer.step([chunk])

    def _take_cache(self, prompt: Sequence[int]) -> SequenceState:
        """A cache that holds as much of the prompt as is known, short of its last token."""
        with self._lock:
            cache, self._spare = self._spare, None
        if cache is None:
            return self.transformer.new_state(self.context)
        pairs = enumerate(zip(cache.tokens, prompt, strict=False))
        cache.rewind(next((i for i, (old, new) in pairs if old != new), len(prompt)))
        cache.rewind(len(prompt) - 1)
        return cache


def check_sparsity(sparsity: object) -> None:
    if sparsity != "auto":
        check_number('sparsity, if not "auto",', sparsity, 0, float(SETTINGS[-1]))
