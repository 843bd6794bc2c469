"""Picks the reader for a source."""

from hotcold.sources.protocol import SourceModel
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import Source


def open_model(source: Source, activation: str | None = None) -> SourceModel:
    """`activation` overrides the one that the files name or imply."""
    if not source.gguf:
        return Checkpoint(source, activation)
    # Deferred, because the gguf package takes a third of a second to import.
    from hotcold.sources.gguf.file import GgufFile
    from hotcold.sources.gguf.model import GgufModel
    from hotcold.sources.gguf.powerinfer import PowerInferModel

    file = GgufFile([source.folder / name for name in source.gguf])
    return (PowerInferModel if file.is_powerinfer else GgufModel)(source, file, activation)
