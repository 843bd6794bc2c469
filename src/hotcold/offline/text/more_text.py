"""Text that the model writes itself, where the calibration text is too short."""

from collections.abc import Sequence

import numpy as np

from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.engine.sampler import Sampler, Sampling
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Chunk, Transformer
from hotcold.offline.text.corpus import Window
from hotcold.progress import progress

LENGTH = 128  # short windows, since many beginnings vary more than a few long texts
_SEED_TOKENS = 16
BATCH = 32
_SAMPLING = Sampling(temperature=1, top_k=200, seed=0)


def tokens_wanted(config: ModelConfig, predictors: bool) -> int:
    """For training predictors, or else only to compensate for rounding."""
    if predictors:
        return min(max(64 * config.width, 8192), 32768)
    return min(32 * config.width, 16384)


def windows_missing(config: ModelConfig, windows: Sequence[Window], predictors: bool = True) -> int:
    missing = tokens_wanted(config, predictors) - sum(map(len, windows))
    return max(0, missing // min(LENGTH, config.context))


def generate(
    packed: PackedFile, seeds: Sequence[Window], count: int, threads: int, quiet: bool
) -> np.ndarray:
    """(count, length) tokens: dense continuations of passages from `seeds`."""
    model = Transformer(CpuBackend(threads), packed.config, packed.outer(), packed.layers())
    length, sampler = min(LENGTH, packed.config.context), Sampler(_SAMPLING)
    size = min(_SEED_TOKENS, length // 2, min(map(len, seeds)) - 1)
    random, texts = np.random.default_rng(0), []
    for index in range(count):
        seed = seeds[index % len(seeds)]
        first = random.integers(1, len(seed) - size + 1)
        texts.append([seed[0], *seed[first : first + size]])  # the first may be BOS

    batches = [texts[first : first + BATCH] for first in range(0, count, BATCH)]
    steps = length - size - 1
    with progress("Generating calibration text", len(batches) * steps, quiet) as advance:
        for batch in batches:
            caches = [model.new_state(length) for _ in batch]
            for _ in range(steps):
                pairs = zip(caches, batch, strict=True)
                logits = model.step([Chunk(c, text[len(c.tokens) :]) for c, text in pairs])
                for text, row in zip(batch, logits, strict=True):
                    text.append(sampler.pick(row, text))
                advance()
    return np.array(texts, np.int32)
