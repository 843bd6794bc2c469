"""Sources that lie whole on this machine, for other programs and for reading more than once."""

from pathlib import Path

from huggingface_hub import snapshot_download

from hotcold.sources import files
from hotcold.sources.source import Source, locate


def on_disk(model: str) -> Path:
    """Its folder. A model on the Hub is brought into the Hub's cache, where hotcold finds it."""
    source = locate(model)
    if isinstance(source.folder, Path):
        return source.folder
    repository = source.folder
    names = [*files.small_files(repository.present), *source.shards, *source.gguf]
    names += repository.present.intersection([files.PIECES])  # llama.cpp's converter prefers it
    return Path(snapshot_download(repository.name, allow_patterns=names))


def cached(model: str) -> Source:
    on_disk(model)
    return locate(model)
