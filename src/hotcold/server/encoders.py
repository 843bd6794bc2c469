"""A loaded embedding model. It runs in a process of its own, since PyTorch never gives memory back.

Requests take turns at that process, a batch each, so a large one holds up no other for long.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from hotcold.errors import Error, ModelError
from hotcold.server.encoder_files import (
    BATCH_TOKENS,
    FOR_REQUESTS,
    EncoderFiles,
    find_encoder,
    most_characters,
)
from hotcold.server.refusal import Refusal
from hotcold.server.settings import Settings
from hotcold.system.remote import CallFailed, ProcessLost, RemoteObject

__all__ = ["Encoder", "EncoderFiles", "find_encoder"]

_LIBRARY = "hotcold.server.encoder_child:Library"
_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",  # no pickle may run code
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_WAIT_POLICY": "PASSIVE",  # threads that spin are ruinous while a language model runs too
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's, which would only take memory
    # PyTorch would keep a kernel for each shape of batch, and these grow by hundreds of MB.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0",
    "LRU_CACHE_CAPACITY": "1",
}
_COUNTED_TEXTS, _COUNTED_CHARACTERS = 128, 32_768  # in one turn
_SMALL = 64 << 10  # bytes; such a request is never refused for the memory of larger ones


class Encoder:
    """Only the event loop's thread may use `holding` and `vectors`."""

    def __init__(self, files: EncoderFiles, name: str, threads: int, settings: Settings) -> None:
        """Waits until the model has loaded."""
        self.name = name
        self.load = 0  # requests that run or wait
        self._room = settings.parallel + settings.queue
        self._held = 0  # bytes, of large requests
        self._failure: Error | None = None
        try:
            self._library = RemoteObject(_LIBRARY, (str(files.folder), threads), _VARIABLES)
            try:
                longest, dimensions = self._library.call("limits")
            except BaseException:
                self._library.close()
                raise
        except (CallFailed, ProcessLost, OSError) as error:
            cause = f"its process ended with {error}" if isinstance(error, ProcessLost) else error
            # Clients see this, and a folder's path is not for them.
            raise ModelError(str(cause).replace(str(files.folder), files.name)) from None
        self.longest: int = min(longest or files.longest, files.longest)  # tokens of a text
        self.dimensions: int = dimensions
        self._turns = ThreadPoolExecutor(1, "hotcold-encoder")

    @property
    def failure(self) -> Error | None:
        """Why it will never answer again."""
        if not self._failure and (ending := self._library.ending):
            message = f"the process that ran {self.name} ended with {ending}: try again"
            self._failure = Refusal(message, status=503, code="model_lost")
        return self._failure

    def abort(self, error: Error) -> None:
        """Ends every request with this error, without waiting."""
        self._failure = error
        self._library.kill()

    def close(self) -> None:
        """Ends the process, and waits for it."""
        self.abort(self._failure or Refusal(f"{self.name} was unloaded: try again", status=503))
        self._turns.shutdown()
        self._library.close()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """A place for a request, whose texts and vectors take `size` bytes."""
        size = size if size > _SMALL else 0
        if self.load >= self._room:
            message = f"the server is full: {self._room} requests may run or wait at once"
            raise Refusal(message, status=429, code="queue_full")
        if size and self._held and self._held + size > FOR_REQUESTS:
            message = "the server is full: too many large requests are being embedded"
            raise Refusal(message, status=429, code="queue_full")
        self.load, self._held = self.load + 1, self._held + size
        try:
            yield
        finally:
            self.load, self._held = self.load - 1, self._held - size

    async def vectors(self, texts: list[str]) -> tuple[np.ndarray, int]:
        """Float32 of shape (texts, dimensions), and the tokens of all the texts."""
        lengths = await self._lengths(texts)
        vectors = np.empty((len(texts), self.dimensions), np.float32)
        for batch in _batches(lengths):
            vectors[batch] = await self._take_turn("encode", [texts[index] for index in batch])
        if not np.isfinite(vectors).all():
            raise ModelError(f"{self.name} gave values that are not finite")
        return vectors, sum(lengths)

    async def _lengths(self, texts: list[str]) -> list[int]:
        """In tokens. A text that is too long is refused before any is embedded."""
        most = most_characters(self.longest)
        for index, text in enumerate(texts):
            if len(text) > most:
                raise self._too_long(index, f"{len(text)} characters", f" and {most} characters")
        lengths: list[int] = []
        for group in _groups(texts):
            for length in await self._take_turn("count", group):
                if length > self.longest:
                    raise self._too_long(len(lengths), f"{length} tokens")
                lengths.append(length)
        return lengths

    def _too_long(self, index: int, length: str, other_limit: str = "") -> Refusal:
        message = (
            f"input[{index}] has {length}, and {self.name} takes at most {self.longest} tokens"
            f"{other_limit}. Split it into shorter texts, since none is ever cut"
        )
        return Refusal(message, "input", code="context_length_exceeded")

    async def _take_turn(self, method: str, texts: list[str]) -> Any:
        """If the caller is cancelled before its turn, the call is never made."""
        if failure := self.failure:
            raise failure
        try:
            return await asyncio.wrap_future(self._turns.submit(self._library.call, method, texts))
        except ProcessLost as lost:
            raise self.failure or lost from None
        except CallFailed as error:
            raise ModelError(f"{self.name} failed: {error}") from None


def _groups(texts: list[str]) -> Iterator[list[str]]:
    """In order, as many as one turn may count."""
    group: list[str] = []
    for text in texts:
        group.append(text)
        if len(group) == _COUNTED_TEXTS or sum(map(len, group)) >= _COUNTED_CHARACTERS:
            yield group
            group = []
    if group:
        yield group


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """Indices of texts of like length, since a batch is padded to its longest."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        count = max(BATCH_TOKENS // max(lengths[order[0]], 1), 1)
        yield order[:count]
        del order[:count]
