"""llama.cpp decoding several sequences in one batch, as its own llama-batched-bench does."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import llama_cpp as llama
import numpy as np

_CONTEXT = 256  # tokens for each sequence


@llama.llama_log_callback
def _silence(level: int, text: bytes, data: object) -> None:
    pass


class BatchedLlama:
    def __init__(self, path: Path, threads: int, sequences: int) -> None:
        llama.llama_log_set(_silence, None)
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(
            os.fsencode(path), llama.llama_model_default_params()
        )
        if not model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = _CONTEXT * sequences, sequences
        settings.n_threads = settings.n_threads_batch = threads
        self._context = llama.llama_init_from_model(model, settings)
        self._batch = llama.llama_batch_init(_CONTEXT * sequences, 0, 1)
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.build = llama.llama_print_system_info().decode().strip(" |")

    def rate(self, prompts: Sequence[Sequence[int]], steps: int) -> float:
        """Greedy tokens a second, of all sequences together. The prompts are of one length."""
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)
        tokens = self._step(prompts, 0)
        start = time.perf_counter()
        for step in range(steps):
            tokens = self._step([[token] for token in tokens], len(prompts[0]) + step)
        return steps * len(prompts) / (time.perf_counter() - start)

    def _step(self, parts: Sequence[Sequence[int]], start: int) -> list[int]:
        batch, at, ends = self._batch, 0, []
        for sequence, part in enumerate(parts):
            for offset, token in enumerate(part):
                batch.token[at], batch.pos[at] = token, start + offset
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = offset == len(part) - 1
                at += 1
            ends.append(at - 1)
        batch.n_tokens = at
        if llama.llama_decode(self._context, batch):
            raise SystemExit("llama.cpp could not decode a batch")
        rows = (llama.llama_get_logits_ith(self._context, end) for end in ends)
        return [int(np.ctypeslib.as_array(row, (self.vocab_size,)).argmax()) for row in rows]
