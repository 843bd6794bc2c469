"""The time, tokens and reads that a reply took."""

from dataclasses import dataclass

from hotcold.loading.loaded import Reads
from hotcold.weights.tiered import Traffic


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
    disk_bytes: int = 0  # of weights, read for its prompt and its reply; a batch shares them out
    # Of the experts or layers that decoding needed, the share found in RAM. None if all lie there.
    hit_rate: float | None = None


class ReadMeter:
    """Keeps a usage's figures on reads up to date. Means are of the steps that were counted."""

    def __init__(self, usage: Usage) -> None:
        self._usage, self._samples = usage, 0
        self._hits = self._misses = 0

    def add(self, reads: Reads) -> None:
        usage = self._usage
        self._samples += 1
        usage.skipped += (reads.skipped - usage.skipped) / self._samples
        usage.bytes_per_step += (reads.bytes - usage.bytes_per_step) / self._samples

    def add_traffic(self, step: Traffic, decoding: bool, sharers: int = 1) -> None:
        """`sharers` is the number of sequences in the step."""
        self._usage.disk_bytes += step.bytes // sharers
        if decoding:
            self._hits, self._misses = self._hits + step.hits, self._misses + step.misses
            self._usage.hit_rate = Traffic(0, self._hits, self._misses).hit_rate
