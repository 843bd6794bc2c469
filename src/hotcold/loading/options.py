"""How to load a model: one value, from the Python API, the commands and Ray alike."""

import os
from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, dataclass, fields
from difflib import get_close_matches
from typing import Literal

from hotcold.backends.cpu import thread_count
from hotcold.backends.host import checked_kv_cache
from hotcold.errors import InputError, check_number
from hotcold.parts.common.weights import SETTINGS

DEVICES = ("auto", "cpu", "cuda", "emulated")
SPECULATE = ("auto", "off")


@dataclass(frozen=True)
class LoadOptions:
    """Checked when made, so that a slip does not surface only after minutes of preparing."""

    threads: int | None = None
    context: int | None = None
    sparsity: float | Literal["auto"] = "auto"
    _: KW_ONLY
    bits: float | None = None  # which of the model's packed files, prepared if there is none
    sparse_prefill: bool = False
    device: str = "auto"
    vram_budget: float | None = None  # GiB
    ram_budget: float | None = None  # GiB, for the whole process; by default what is free
    reset_gpu_index: bool = False
    disable_gpu_index: bool = False
    profile: str | os.PathLike[str] | None = None  # firing counts to place neurons by
    kv_tokens: int | None = None  # the most that all sequences hold together
    kv_cache: str = "f16"  # or "q8": about half the bytes, on the CPU only
    speculate: str = "auto"  # changes only the speed
    quiet: bool = False

    # The rest are set by the program that loads the model, and never by its user.
    serving: bool = False  # whether a server's requests need a part of the RAM budget
    replicas: int = 1  # processes that load this model here, and share the default RAM budget
    allotment: int | None = None  # bytes of the RAM budget, if the model has only a part of it
    # Sparse decoding writes other keys and values than prefill would. Keeping them saves reading a
    # reply again in the next turn, but makes a result depend on what ran before.
    keep_replies: bool = False

    def __post_init__(self) -> None:
        check_sparsity(self.sparsity)
        if self.bits is not None:
            checked_bits(self.bits)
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


_INTERNAL = ("serving", "replicas", "allotment", "keep_replies")
USER_OPTIONS = [field.name for field in fields(LoadOptions) if field.name not in _INTERNAL]


def check_names(given: Iterable[str], known: Collection[str], taker: str) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(known)}"
            raise TypeError(f"{taker} has no option {name!r}: {hint}")


def checked_bits(bits: float) -> float:
    """In hundredths, so that one size is always the same number."""
    check_number("bits", bits, 2, 8)
    return round(float(bits), 2)


def check_pool(kv_tokens: int, context: int) -> None:
    if kv_tokens < context:
        raise InputError(f"{kv_tokens} KV tokens cannot hold a context of {context}")


def check_sparsity(sparsity: object) -> None:
    if sparsity != "auto":
        check_number('sparsity, if not "auto",', sparsity, 0, float(SETTINGS[-1]))
