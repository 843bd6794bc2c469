"""Downloads whole files of weights, for PyTorch's format and for a server that has no ranges."""

from pathlib import Path

import xxhash

from hotcold.progress import progress
from hotcold.sources.hub import Repository
from hotcold.sources.source import Source


def download_whole(source: Source, folder: Path, quiet: bool) -> None:
    """Into `folder`, going on from what it has. The source then reads its weights there."""
    files, repository = source.remote_weights, source.folder
    assert isinstance(repository, Repository)
    total = sum(file.size for file in files)
    with progress(f"Downloading {source.name}", total, quiet) as advance:
        for file in files:
            # A stranger chose the name, so none of it goes into the path.
            path = folder / f"whole-{xxhash.xxh3_64_hexdigest(file.name.encode())}"
            file.download(path, advance)
            repository.use_copy(file.name, path)
