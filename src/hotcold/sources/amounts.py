"""How many bytes a source has, and how many of them are still to be downloaded."""

from typing import NamedTuple

from hotcold.sources import files
from hotcold.sources.download import held_bytes
from hotcold.sources.hub import File, HubFile
from hotcold.sources.inventory import is_remote, total_bytes
from hotcold.sources.outline import Outline
from hotcold.sources.protocol import SourceModel


class Amounts(NamedTuple):
    weights: int
    tokenizer: int
    download: int
    held: int  # the most of the download that lies on disk at one time


def amounts_of(model: SourceModel | Outline) -> Amounts:
    source, folder = model.source, model.source.folder
    if source.gguf and not isinstance(model, Outline):
        tokenizer = sum(map(len, model.tokenizer_files.values()))
    else:
        names = files.tokenizer_files(files.list_folder(folder))
        tokenizer = sum(_size(folder / name) for name in names)
    if source.needs_whole_download or isinstance(model, Outline):
        weights = sum(_size(folder / name) for name in (*source.gguf, *source.shards))
        download = sum(file.size for file in source.remote_weights)
        return Amounts(weights, tokenizer, download, held=download)
    extents = model.inventory.extents
    download = total_bytes(extents, is_remote)
    return Amounts(total_bytes(extents), tokenizer, download, held_bytes(model.inventory))


def _size(file: File) -> int:
    return file.size if isinstance(file, HubFile) else file.stat().st_size
