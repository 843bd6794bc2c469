"""Picks the reader for a source."""

from hotcold.errors import ModelError
from hotcold.sources.protocol import SourceModel
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import Source


def open_model(source: Source, activation: str | None = None, untied: bool = False) -> SourceModel:
    """`activation` overrides the one that the files name or imply. `Checkpoint` has the other."""
    if not source.has_weights:
        raise ModelError(f"{source.name} has only packed files, and no weights to prepare")
    if not source.gguf:
        return Checkpoint(source, activation, untied)
    # Deferred, because the gguf package takes a third of a second to import.
    from hotcold.sources.gguf.file import GgufFile
    from hotcold.sources.gguf.model import GgufModel
    from hotcold.sources.gguf.powerinfer import PowerInferModel

    file = GgufFile([source.folder / name for name in source.gguf])
    return (PowerInferModel if file.is_powerinfer else GgufModel)(source, file, activation)
