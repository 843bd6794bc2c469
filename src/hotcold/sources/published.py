"""The packed files that a repository on the Hub offers, as their headers describe them."""

from dataclasses import dataclass

from hotcold import store
from hotcold.errors import ModelError, ReadError
from hotcold.formats.manifest import Manifest
from hotcold.formats.packed import read_manifest, read_version
from hotcold.sources.hub import File
from hotcold.sources.safetensors_file import SafetensorsFile
from hotcold.sources.source import Source


@dataclass(frozen=True)
class Published:
    name: str  # a path within the repository
    size: int  # bytes
    manifest: Manifest  # a stranger's word, above all for its source and its quality

    @property
    def bits(self) -> float | None:
        """The mean over its block weights. None for a model that was imported as it is."""
        return None if store.is_imported(self.manifest) else round(self.manifest.recipe.bits, 2)


def choices(source: Source) -> list[Published]:
    """Those that this release can run, the smallest first.

    If there are only others, and no weights to prepare instead, it raises what is wrong with one.
    """
    found, errors = [], []
    for name in source.packed:
        try:
            found.append(_read(name, source.folder / name))
        except ReadError:  # a bad connection must not change the choice
            raise
        except ModelError as error:
            errors.append(error)
    if errors and not (found or source.has_weights):
        raise errors[0]
    return sorted(found, key=lambda each: each.size)


def _read(name: str, file: File) -> Published:
    header = SafetensorsFile(file)
    read_version(file, header.metadata)
    manifest = read_manifest(file, header.metadata, set(header.names), header.size)
    return Published(name, header.size, manifest)
