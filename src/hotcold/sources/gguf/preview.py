"""Refuses a GGUF file by its header, so that the rest need not be downloaded."""

from collections.abc import Callable

from hotcold.sources.gguf import ollama
from hotcold.sources.gguf.architectures import (
    ORDINARY,
    POWERINFER,
    architecture,
    own_keys,
    refuse_variants,
)
from hotcold.sources.gguf.header import PartialHeader
from hotcold.sources.gguf.tensors import readable_type
from hotcold.sources.gguf.tokenizer import refuse_kind
from hotcold.sources.settings import Settings

# In bytes. The few kB about the model come first. The tensors' types come after the vocabulary,
# which takes up to 16 MB.
_STARTS = (1 << 16, 1 << 22, 1 << 25)
# The architectures of files that lie beside a model: its projector, and what drafts its tokens.
_COMPANIONS = ("clip", "eagle3", "dflash", "gemma4-assistant")


def refuse_by_header(where: str, peek: Callable[[int], bytes], listed: str) -> None:
    """`peek` gives the file's first so many bytes. What they leave open is checked on opening.

    `listed` is the architecture that the Hub read from some file of the repository. It may be
    another file's, so it counts only if no header can be had.
    """
    for size in _STARTS:
        start = peek(size)
        header = PartialHeader(where, start)
        _check(header)
        if header.is_whole or len(start) < size:
            break
    if not header.metadata and listed and listed not in (*POWERINFER, *_COMPANIONS):
        architecture(where, listed, powerinfer=False)


def _check(header: PartialHeader) -> None:
    where = str(header.path)
    metadata = Settings(ollama.usual_metadata(header.metadata), where)
    refuse_variants(metadata)
    if name := metadata.text("general.architecture", ""):
        # Some of PowerInfer's files have the usual magic, and only their tensors would tell.
        powerinfer = header.magic == b"PWRI" or name in POWERINFER.keys() - ORDINARY.keys()
        own_keys(metadata, architecture(where, name, powerinfer))
    refuse_kind(metadata)
    for tensor, entry in header.entries.items():
        if ollama.usual_name(tensor, header.metadata, where):
            readable_type(f"{where}: {tensor!r}", entry.kind)
