"""The work behind one result."""

from dataclasses import dataclass
from typing import NamedTuple


class Reads(NamedTuple):
    """What one decoded token read."""

    skipped: float  # the share of block weights
    bytes: float  # of weights and KV cache


@dataclass
class Usage:
    """The work behind one result."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, found in the KV cache
    prefill_seconds: float = 0
    decode_steps: int = 0  # the generated tokens but the first, which comes from prefill
    decode_seconds: float = 0
    skipped: float = 0  # the share of block weights that decoding skipped
    bytes_per_step: float = 0  # of weights and KV cache, read for each decoded token
    drafted_tokens: int = 0  # guesses that ran in its steps
    accepted_tokens: int = 0  # those of them that were right, each of which saved a step


class ReadMeter:
    """Keeps a usage's `skipped` and `bytes_per_step` at the mean of the steps that were counted."""

    def __init__(self, usage: Usage) -> None:
        self._usage, self._samples = usage, 0

    def add(self, reads: Reads) -> None:
        usage = self._usage
        self._samples += 1
        usage.skipped += (reads.skipped - usage.skipped) / self._samples
        usage.bytes_per_step += (reads.bytes - usage.bytes_per_step) / self._samples
