"""How to load a model: one value, from the Python API, the commands and Ray alike."""

import os
from dataclasses import dataclass

from hotcold.backends.cpu import thread_count
from hotcold.backends.protocol import checked_kv_cache
from hotcold.errors import InputError, check_number
from hotcold.formats.weights import SETTINGS

DEVICES = ("auto", "cpu", "cuda", "emulated")
SPECULATE = ("auto", "off")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Checked when made, so that a slip does not surface only after minutes of preparing."""

    threads: int | None = None
    context: int | None = None
    sparsity: float | str = "auto"
    sparse_prefill: bool = False
    device: str = "auto"
    vram_budget: float | None = None  # GiB
    ram_budget: float | None = None  # GiB, for the whole process; by default what is free
    serving: bool = False  # whether a server's requests need a part of the RAM budget
    replicas: int = 1  # processes that load this model here, and share the default RAM budget
    reset_gpu_index: bool = False
    disable_gpu_index: bool = False
    profile: str | os.PathLike[str] | None = None  # firing counts to place neurons by
    kv_tokens: int | None = None
    kv_cache: str = "f16"
    speculate: str = "auto"
    quiet: bool = False
    # Sparse decoding writes other keys and values than prefill would. Keeping them saves reading a
    # reply again in the next turn, but makes a result depend on what ran before.
    keep_replies: bool = False

    def __post_init__(self) -> None:
        check_sparsity(self.sparsity)
        if self.threads is not None:
            thread_count(self.threads)
        if self.context is not None:
            check_number("context", self.context, 2, whole=True)
        if self.device not in DEVICES:
            raise InputError(f"device {self.device!r} is not one of: {', '.join(DEVICES)}")
        if self.speculate not in SPECULATE:
            raise InputError(f"speculate must be {' or '.join(SPECULATE)}, not {self.speculate!r}")
        if self.vram_budget is not None:
            check_number("vram_budget", self.vram_budget, 0)
        if self.ram_budget is not None:
            check_number("ram_budget", self.ram_budget, 0, 2**30)
        if self.kv_tokens is not None:
            check_number("kv_tokens", self.kv_tokens, 2, 2**31 - 1, whole=True)
        if not isinstance(self.profile, str | os.PathLike | None):
            raise InputError(f"profile must be a file's path, not {self.profile!r}")
        if checked_kv_cache(self.kv_cache) != "f16" and self.device not in ("auto", "cpu"):
            raise InputError(
                f"the {self.kv_cache} KV cache runs only on the CPU: "
                f"with device {self.device}, use the f16 cache"
            )


def check_sparsity(sparsity: object) -> None:
    if sparsity != "auto":
        check_number('sparsity, if not "auto",', sparsity, 0, float(SETTINGS[-1]))
