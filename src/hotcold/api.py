"""The public functions: `prepare`, `load`, and the model that `load` returns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, overload

import numpy as np

from hotcold import store
from hotcold.backends.cpu import CpuBackend, thread_count
from hotcold.checkpoint.source import is_hub_id, locate
from hotcold.engine.devices import Devices
from hotcold.engine.engine import Engine, check_sparsity
from hotcold.engine.generation import Generation, Stream
from hotcold.engine.sampler import Sampling, check_number
from hotcold.errors import InputError, ModelError
from hotcold.formats.packed import SUFFIX, PackedFile
from hotcold.offline.recipe import make_recipe
from hotcold.text.files import read_text
from hotcold.text.tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Location = str | os.PathLike[str]
Prompt = str | Iterable[int]
Messages = Sequence[Mapping[str, str]]


def prepare(
    source: Location,
    output: Location | None = None,
    weights: str = "q4",
    effort: str = "quick",
    *,
    bits: float | None = None,
    text: Location | Sequence[Location] = (),
    selector: str = "auto",
    activation: str | None = None,
    predictors: Location | None = None,
    calibrate: bool = False,
    hot_weights: str | None = None,
    threads: int | None = None,
    quiet: bool = False,
) -> Path:
    """Packs a Hugging Face id, a folder or a GGUF file, by default into the cache.

    Returns the packed file's path. `text` names files to calibrate on. A sound file of the same
    source and settings is kept.
    """
    from hotcold.offline.prepare import Preparation  # a start that prepares nothing need not wait

    files = [text] if isinstance(text, str | os.PathLike) else text or ()
    texts, threads = {str(file): read_text(file) for file in files}, thread_count(threads)
    choices = selector, activation, calibrate, hot_weights
    recipe = make_recipe(weights, bits, effort, list(texts.values()), *choices)
    brought = None if predictors is None else os.fspath(_checked(predictors))
    found = locate(_checked(source))
    work = Preparation(found, recipe, texts, brought, threads, quiet)
    recipe = work.recipe
    path = store.path_for(found.name, found.revision, recipe) if output is None else Path(output)
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)
    work.write(path)
    return path


def load(
    model: Location = DEFAULT_MODEL,
    threads: int | None = None,
    context: int | None = None,
    sparsity: float | str = "auto",
    sparse_prefill: bool = False,
    device: str = "auto",
    vram_budget: float | None = None,
    *,
    reset_gpu_index: bool = False,
    disable_gpu_index: bool = False,
    profile: Location | None = None,
    kv_tokens: int | None = None,
    quiet: bool = False,
    kv_cache: str = "f16",
) -> "Model":
    """Opens a packed file, or a Hugging Face id or folder, which is prepared on first use.

    `vram_budget` is in GiB. It counts a KV cache of `kv_tokens`, by default the context, which all
    sequences share. `profile` is a file of firing counts to place neurons by. `kv_cache` is "f16",
    or "q8" for about half the bytes, on the CPU only.
    """
    # Checked first, so that a slip does not surface only after minutes of preparing.
    check_sparsity(sparsity)
    if context is not None:
        check_number("context", context, 2, whole=True)
    index = reset_gpu_index, disable_gpu_index
    devices = Devices(device, vram_budget, *index, profile, kv_tokens, quiet)
    devices.check_cache(kv_cache)
    backend = CpuBackend(threads, kv_cache=kv_cache)
    packed = open_packed(model, threads, quiet)
    engine = Engine(packed, backend, context, sparsity, sparse_prefill, devices)
    return Model(packed.path, engine, Tokenizer(packed.tokenizer_files()))


def open_packed(model: Location, threads: int | None, quiet: bool) -> PackedFile:
    """The packed file for MODEL. One that is in the cache is found without the network."""
    name, recipe = os.fspath(_checked(model)), make_recipe()
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if not os.path.isdir(path) and (name.endswith(SUFFIX) or _other_file(path)):  # noqa: PTH112
        return PackedFile(path)
    if isinstance(model, str) and is_hub_id(model):
        cached = store.newest(model, recipe)
    elif not (cached := None if os.path.lexists(path) else store.named(name)):
        source = locate(model)
        cached = store.path_for(source.name, source.revision, recipe)
    if cached is None or not cached.exists():
        cached = prepare(model, threads=threads, quiet=quiet)
    return PackedFile(cached)


def _other_file(path: Path) -> bool:
    """Whether `path` is a file, but not a GGUF one."""
    try:
        if not path.is_file() or path.suffix.lower() == ".gguf":
            return False
        with path.open("rb") as file:
            return file.read(4) not in (b"GGUF", b"PWRI")
    except OSError:
        return os.path.lexists(path)  # opening it as a packed file names the cause


def _checked(model: Location) -> Location:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model) or "\0" in str(model):
        raise ModelError(f"{model!r} is not a Hugging Face id, a folder or a packed file")
    return model


class Model:
    """A loaded model, and a context manager. Several threads may use it at once."""

    def __init__(self, path: Path, engine: Engine, tokenizer: Tokenizer) -> None:
        self.path, self.sparsity, self.context = path, engine.sparsity, engine.context
        self.device = engine.device  # "cpu", unless some layer is elsewhere
        self.has_chat_template = tokenizer.has_chat_template
        self._tokenizer = tokenizer
        self._open: Engine | None = engine

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = 128,
        temperature: float = 0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        **filters: float,
    ) -> Generation:
        """Continues text, or token ids taken as they are. `filters` are those of `stream`."""
        settings: dict[str, Any] = filters
        return self.stream(
            prompt, max_tokens, temperature, seed, stop, ignore_eos, **settings
        ).finish()

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = 128,
        temperature: float = 0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        *,
        top_k: int = 0,
        top_p: float = 1,
        min_p: float = 0,
        repeat_penalty: float = 1,
    ) -> Stream:
        """Like `generate`, a piece of text at a time. Bad input raises before the first."""
        engine = self._engine
        ids = self.tokenize(prompt) if isinstance(prompt, str) else prompt
        return Stream(
            engine,
            self._tokenizer,
            engine.check_tokens(ids, room=1),
            Sampling(temperature, top_k, top_p, min_p, repeat_penalty, seed),
            max_tokens,
            () if stop is None else stop,
            ignore_eos,
            continues=not isinstance(prompt, _Conversation),
        )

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
        """The assistant's next message. The other arguments are those of `generate`."""
        pieces = self.stream(
            _Conversation(self._tokenizer.encode_chat(messages)), *args, **settings
        )
        return pieces if stream else pieces.finish()

    def logits(self, token_ids: Iterable[int], prompt_length: int) -> np.ndarray:
        """Float32 (tokens, vocabulary). Tokens after the prompt are treated as generated."""
        ids = self._engine.check_tokens(token_ids, room=0)
        check_number("prompt_length", prompt_length, 0, len(ids), whole=True)
        return self._engine.logits(ids, prompt_length)

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` makes of a text prompt."""
        return self._tokenizer.encode(text)

    def close(self) -> None:
        """Releases the threads, the cache and the file, once no stream is using them."""
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._open is None:
            raise InputError("the model is closed")
        return self._open


class _Conversation(list[int]):
    """Token ids from the chat template: what follows them starts a message of its own."""
