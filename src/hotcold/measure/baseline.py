"""llama.cpp, through llama-cpp-python, with the settings that its own tools default to."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotcold.errors import InputError, ModelError
from hotcold.system.paths import long_path


class LlamaCpp:
    def __init__(
        self,
        path: Path,
        vocab_size: int,
        threads: int,
        context: int,
        all_logits: bool = False,
        q8_cache: bool = False,
        flash_attention: bool = True,
    ) -> None:
        if not (path := long_path(path)).is_file():
            raise ModelError(f"{path} does not exist")
        try:
            import llama_cpp
        except ImportError as error:
            raise InputError(
                "--against needs llama.cpp: install hotcold's `bench` extra (llama-cpp-python)"
            ) from error
        types = ("type_k", "type_v") if q8_cache else ()
        cache: dict[str, Any] = dict.fromkeys(types, llama_cpp.GGML_TYPE_Q8_0)
        try:
            self.llama: Any = llama_cpp.Llama(
                os.fspath(path),
                n_threads=threads,
                n_threads_batch=threads,
                n_ctx=context,
                flash_attn=flash_attention,
                logits_all=all_logits,
                verbose=False,
                **cache,
            )
        except ValueError as error:
            raise ModelError(f"llama.cpp cannot load {path}: is it a whole GGUF file?") from error
        if (size := self.llama.n_vocab()) != vocab_size:
            raise ModelError(f"{path} is another model: it has {size} tokens, not {vocab_size}")
        # A build without this processor's instructions is many times slower, and no baseline.
        self.build = llama_cpp.llama_print_system_info().decode().strip(" |")
        self.version = f"llama-cpp-python {llama_cpp.__version__}"
        self._library, self._depth = llama_cpp, 0
        self._snapshot: Any = None  # a recurrent model's state at that depth

    def fill(self, tokens: Sequence[int]) -> None:
        """Runs, once, the tokens with which every later sequence begins."""
        self._depth, self._snapshot = 0, None
        self.prefill(tokens)
        self._depth = len(tokens)
        library, llama = self._library, self.llama
        # Such a state cannot be cut back to a position, so `reset` would clear all of it.
        if library.llama_model_is_hybrid(llama.model):
            part = 0, library.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY  # the sequence, without its cache
            size = library.llama_state_seq_get_size_ext(llama.ctx, *part)
            self._snapshot = np.ctypeslib.as_ctypes(np.empty(size, np.uint8)), size, *part
            library.llama_state_seq_get_data_ext(llama.ctx, *self._snapshot)

    def prefill(self, tokens: Sequence[int]) -> None:
        """Starts a new sequence, after what was filled."""
        if self._snapshot:
            self._library.llama_state_seq_set_data_ext(self.llama.ctx, *self._snapshot)
        else:
            self.llama.reset()
        self.llama.n_tokens = self._depth  # `eval` drops the positions from here on
        self.llama.eval(tokens)

    def decode(self, token: int) -> None:
        self.llama.eval([token])

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        self.prefill(tokens)
        return np.asarray(self.llama.scores[: len(tokens)])
