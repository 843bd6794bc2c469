"""A packed file, loaded on its devices. It runs steps, and knows nothing of requests."""

from collections.abc import Generator, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.backends.file_watch import FileWatch
from hotcold.chat.prompt import Chat
from hotcold.errors import InputError, ModelError, WeightsLost, check_number
from hotcold.formats.packed import PackedFile
from hotcold.loading.context import default_context, fitting_context
from hotcold.loading.devices import build
from hotcold.loading.options import LoadOptions
from hotcold.loading.ram import Ram
from hotcold.model.checkpoints import CheckpointRule
from hotcold.model.state import SequenceState
from hotcold.model.transformer import Chunk, SparseTokens
from hotcold.progress import say
from hotcold.text.length import too_long
from hotcold.text.tokenizer import Tokenizer
from hotcold.weights.budget import REQUEST_BYTES, vocabulary_bytes
from hotcold.weights.lending import needed

if TYPE_CHECKING:
    from hotcold.grammar.masks import Grammars

_GPU_COUNTS_EVERY = 16  # decoding steps, since reading a GPU's counters means waiting for it


class Reads(NamedTuple):
    """What one decoded token read."""

    skipped: float  # the share of block weights
    bytes: float  # of weights and KV cache


class LoadedModel:
    """Only one thread at a time may run steps. Any may use the rest."""

    def __init__(
        self, packed: PackedFile, options: LoadOptions, backend: CpuBackend | None = None
    ) -> None:
        """Give a `backend` to share its threads with other models."""
        self.packed, self.options, manifest = packed, options, packed.manifest
        self._watch = FileWatch(packed.file)
        self.failure: WeightsLost | None = None  # once set, no step runs again
        self.backend = backend or CpuBackend(options.threads, kv_cache=options.kv_cache)
        self.ram = Ram(packed, self.backend, options)
        self.context = options.context or fitting_context(packed.config, self.ram, options)
        check_number("context", self.context, 2, packed.config.context, whole=True)
        self.config = config = packed.config.for_context(self.context)
        auto = options.sparsity == "auto"
        self.sparsity = packed.auto_sparsity if auto else float(options.sparsity)
        sparse_prefill = options.sparse_prefill or config.masked
        decodes_like_prefill = sparse_prefill or manifest.setting(self.sparsity) == 0
        self.keep_replies = decodes_like_prefill or options.keep_replies
        # Our selectors were not fitted to the first token, which every later one attends to.
        untouched = manifest.own_predictors and not manifest.recipe.calibrate
        sparse_tokens = SparseTokens(sparse_prefill, first=0 if untouched or config.masked else 1)
        try:
            self.transformer, self._device = build(
                packed,
                self.ram,
                self.backend,
                config,
                context=self.context,
                sparsity=self.sparsity,
                sparse_tokens=sparse_tokens,
                options=options,
            )
        except InputError:
            raise
        except (ValueError, TypeError) as error:  # the native module's checks
            raise packed.damaged(str(error).partition("\n")[0]) from error
        self._fit_context()
        self.speculates = options.speculate == "auto"

    @property
    def device(self) -> str:
        return "cpu" if getattr(self.transformer, "on_cpu", False) else self._device

    @cached_property
    def tokenizer(self) -> Tokenizer:
        files = (self.ram.store or self.packed).tokenizer_files()
        with needed(vocabulary_bytes(self.config)):
            tokenizer = Tokenizer(files, self.packed.path.name)
        banned = {*tokenizer.settings.suppressed, *self._ends_by(tokenizer)}  # with `ignore_eos`
        if all(token in banned for token in range(self.config.vocab_size)):
            raise self.packed.damaged("every token is suppressed or ends a reply")
        return tokenizer

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer)

    @cached_property
    def ends(self) -> list[int]:
        """The tokens that end a reply."""
        return self._ends_by(self.tokenizer)

    def _ends_by(self, tokenizer: Tokenizer) -> list[int]:
        listed = (*self.config.end_tokens, tokenizer.eos_token_id, *tokenizer.turn_end_ids)
        ids = range(self.config.vocab_size)
        return sorted({end for end in listed if end is not None and end in ids})

    @cached_property
    def grammars(self) -> "Grammars":
        with self.tokenizer.blame, needed(REQUEST_BYTES + vocabulary_bytes(self.config)):
            from hotcold.grammar.masks import Grammars  # llguidance is loaded only when needed

            return Grammars(self.tokenizer, self.config.vocab_size, self.ends)

    def check_tokens(self, tokens: Iterable[int], room: int) -> list[int]:
        """The ids as a list, if they are valid and leave `room` in the context."""
        ids = _listed(tokens)
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) + room > self.context:
            raise too_long(len(ids), self.context)
        return self.check_ids(ids)

    def check_ids(self, tokens: Iterable[int], name: str = "a token id") -> list[int]:
        """Any number of ids as a list, if each is in the vocabulary."""
        ids, size = _listed(tokens), self.config.vocab_size
        for token in ids:
            # A sound model may lack one, such as the token that stands for an image.
            if type(token) is int and token >= size and self.tokenizer.has_id(token):
                raise InputError(
                    f"{self.packed.path.name} has no embedding for its tokenizer's "
                    f"{self.tokenizer.token_name(token)!r:.60}: {name} must be below {size}"
                )
            check_number(name, token, 0, size - 1, whole=True)
        return [int(token) for token in ids]

    def step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """The logits that each chunk asks for, one after another."""
        self.check_weights()
        try:
            if not (experts := self.ram.experts):
                return self.transformer.step(chunks)
            with experts.beside(chunks):
                return self.transformer.step(chunks)
        except WeightsLost as error:
            self.failure = self.failure or WeightsLost(str(error))
            raise
        except ModelError as error:
            raise ModelError(f"{self.packed.path.name}: {error}") from error
        finally:
            # If the file changed meanwhile, that is the cause of any error, and spoils any result.
            self.check_weights()

    def check_weights(self) -> None:
        """Raises if the model can never run again, as after `cp` over its file."""
        # Checking a touched file again would pull all of it into the page cache.
        if self.failure is None and (fault := self._watch.fault(recheck=not self.ram.store)):
            self.failure = WeightsLost(f"{self.packed.path.name} {fault}: load the model again")
        if self.failure:
            raise WeightsLost(str(self.failure))  # a new one, so that no traceback is kept

    def decode(self, chunks: Sequence[Chunk], number: int) -> tuple[np.ndarray, Reads | None]:
        """A step of generated tokens, and their mean reads if those were counted. `number` is
        that of the decoding steps before it: the first is always counted."""
        if self.device != "cpu" and number % _GPU_COUNTS_EVERY:
            return self.step(chunks), None
        skipped_before, bytes_before = self._totals()
        logits = self.step(chunks)
        skipped, bytes_read = self._totals()
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        share = (skipped - skipped_before) / self.config.block_weights / tokens
        return logits, Reads(share, (bytes_read - bytes_before) / tokens)

    def prefill(self, state: SequenceState, tokens: Sequence[int]) -> None:
        """Runs a prompt, or the rest of one, as far as its last token's logits."""
        length = len(state.tokens) + len(tokens)
        for _ in self._steps(state, tokens, length, first_output=length - 1):
            pass

    def score(self, tokens: Sequence[int], prompt_length: int) -> Generator[np.ndarray, None, None]:
        """The logits at every position, exactly as decoding would give them, a step at a time."""
        state = self.transformer.new_state(len(tokens))
        state.checkpoints.rule = CheckpointRule(most=0)  # it never goes back, so windows slide on
        return self._steps(state, tokens, prompt_length, first_output=0)

    def _fit_context(self) -> None:
        """Cuts it to what the budget holds, and says if it is shorter than the user expects."""
        options, longest = self.options, self.ram.shares.longest
        if longest < self.context:
            self.context = longest
            if options.context or not options.quiet:
                advice = (
                    f"It cannot hold {options.context} even with weights on disk."
                    if options.context
                    else "A longer -c moves weights to disk."
                )
                say(
                    f"The context is {longest} tokens, since the RAM budget holds no more beside "
                    f"the weights. {advice}"
                )
        elif not (options.context or options.quiet) and self.context < default_context(self.config):
            say(f"The context is {self.context} tokens, to leave RAM for weights. -c sets another.")

    def _steps(
        self, state: SequenceState, tokens: Sequence[int], prompt_length: int, first_output: int
    ) -> Generator[np.ndarray, None, None]:
        first = 0
        while first < len(tokens):
            silent = max(0, first_output - len(state.tokens))  # tokens before the first output
            size = min(self.transformer.chunk_tokens, silent + self.ram.shares.outputs)
            part, first = tokens[first : first + size], first + size
            wanted = len(state.tokens) + len(part) - first_output
            outputs = min(len(part), max(0, wanted))
            yield self.step([Chunk(state, part, prompt_length, outputs)])

    def _totals(self) -> tuple[int, int]:
        skipped = sum(tally.skipped for tally in self.transformer.tallies())
        return skipped, self.transformer.bytes_read


def _listed(tokens: Iterable[int]) -> list[int]:
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise InputError(f"expected token ids, not {type(tokens).__name__}")
    return list(tokens)
