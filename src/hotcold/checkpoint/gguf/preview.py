"""Refuses a GGUF file by its header, so that the rest need not be downloaded."""

from collections.abc import Callable

from hotcold.checkpoint.gguf.architectures import (
    ORDINARY,
    POWERINFER,
    architecture,
    refuse_variants,
)
from hotcold.checkpoint.gguf.header import PartialHeader
from hotcold.checkpoint.gguf.keys import own_keys
from hotcold.checkpoint.gguf.tensors import readable_type
from hotcold.checkpoint.gguf.tokenizer import refuse_kind
from hotcold.checkpoint.settings import Settings

# In bytes. The few kB about the model come first. The tensors' types come after the vocabulary,
# which takes up to 16 MB.
_STARTS = (1 << 16, 1 << 22, 1 << 25)


def refuse_by_header(where: str, peek: Callable[[int], bytes]) -> None:
    """`peek` gives the file's first so many bytes. What they leave open is checked on opening."""
    for size in _STARTS:
        start = peek(size)
        header = PartialHeader(where, start)
        _check(header)
        if header.is_whole or len(start) < size:
            return


def _check(header: PartialHeader) -> None:
    metadata = Settings(header.metadata, str(header.path))
    refuse_variants(metadata)
    if name := metadata.text("general.architecture", ""):
        # Some of PowerInfer's files have the usual magic, and only their tensors would tell.
        powerinfer = header.magic == b"PWRI" or name in POWERINFER.keys() - ORDINARY.keys()
        own_keys(metadata, name, architecture(metadata.where, name, powerinfer))
    refuse_kind(metadata)
    for tensor, entry in header.entries.items():
        readable_type(f"{metadata.where}: {tensor!r}", entry.kind)
