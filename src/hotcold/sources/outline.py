"""A checkpoint as its config describes it, while its weights are still to be downloaded whole."""

from hotcold.sources import families, files
from hotcold.sources.settings import Settings
from hotcold.sources.source import Source


class Outline:
    def __init__(self, source: Source, activation: str | None) -> None:
        self.source = source
        layout = families.describe(Settings.read(source.folder / files.CONFIG))
        self.config = layout.activated(activation).config
