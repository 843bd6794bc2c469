"""The packed files that a repository on the Hub offers, as their headers describe them."""

from dataclasses import dataclass

from hotcold import store
from hotcold.errors import ModelError, ReadError
from hotcold.formats.manifest import Manifest
from hotcold.formats.packed import VERSION
from hotcold.sources.hub import File
from hotcold.sources.safetensors_file import SafetensorsFile
from hotcold.sources.source import Source

_MOST_WEIGHTS_A_BYTE = 4
_LONGEST_CAUSE = 300  # characters, since a cause may quote the file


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
    if header.metadata.get("format") != "hotcold":
        raise ModelError(f"{file} is not a packed model")
    if (version := header.metadata.get("version", "")) not in map(str, range(1, VERSION + 1)):
        raise ModelError(
            f"{file} has format version {version!s:.20}; this hotcold reads up to {VERSION}: "
            "upgrade it"
        )
    try:
        manifest = Manifest.from_json(header.metadata["manifest"], set(header.names))
    except (
        ModelError,
        ValueError,
        ArithmeticError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise ModelError(f"{file} cannot be used: {error!r:.{_LONGEST_CAUSE}}") from error
    # Predicting what fits takes memory and time by the config's sizes.
    if manifest.config.parameters > _MOST_WEIGHTS_A_BYTE * header.size:
        raise ModelError(f"{file} is damaged: it is too small for the model that it describes")
    return Published(name, header.size, manifest)
