"""One commit of a repository on the Hugging Face Hub, whose files are read where they lie.

A file that the Hub's cache has is read there, and nothing is ever added to that cache.
huggingface_hub is imported late because it is slow to import and most starts never need it.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hotcold.errors import Error, ModelError, ReadError
from hotcold.sources.hub_errors import LISTING_PAUSES, Patience, RevisionGone, explain
from hotcold.sources.hub_file import HubFile
from hotcold.system.paths import is_storable, long_path

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

__all__ = ["File", "Folder", "HubFile", "Repository", "RevisionGone"]


class Repository:
    """Like a folder. If the Hub is out of reach, it has only the files that are in the cache."""

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub as hub
        from huggingface_hub.file_download import repo_folder_name

        self.name, self.commit = name, revision or "main"
        folder = repo_folder_name(repo_id=name, repo_type="model")
        self._cache = long_path(hub.constants.HF_HUB_CACHE) / folder
        self.failure: Error | None = None  # why there is no listing
        self._files: dict[str, Path | HubFile] = {}
        try:
            info = _listing(name, revision)
        except Exception as error:  # the HTTP library, and so the type, varies by version
            self.failure = explain(error, name, revision)
            self.failure.__cause__ = error
            self._list_cache()
        else:
            self._list(info)
        self.present = set(self._files)

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, name: str) -> "File":
        if name not in self._files:
            raise ModelError(f"{self.name} has no file {name!r}")
        return self._files[name]

    def use_copy(self, name: str, path: Path) -> None:
        """From now on, this file is read from `path`."""
        self._files[name] = path

    def _list(self, info: "ModelInfo") -> None:
        if not re.fullmatch("[0-9a-f]{40,64}", commit := str(info.sha)):  # it goes into paths
            raise ReadError(f"cannot download {self.name}: the Hub named no commit")
        self.commit = commit
        # Under an earlier name, or in other capitals, every request would first be redirected.
        repo = info.id if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(info.id)) else self.name
        for each in info.siblings or []:
            name = each.rfilename
            if name.isprintable() and not {"", ".."} & set(re.split(r"[/\\]", name)):
                digest = each.lfs.sha256 if each.lfs else each.blob_id
                file = HubFile(repo, commit, name, each.size, digest)
                self._files[name] = self._cached(file) or file

    def _cached(self, file: HubFile) -> Path | None:
        """The cache may have the file from another commit, which changed only other files."""
        snapshot = self._cache / "snapshots" / self.commit
        paths = [snapshot / file.name] if is_storable(file.name) else []
        if file.digest:
            paths.append(self._cache / "blobs" / file.digest)
        for path in paths:
            with suppress(OSError):
                if path.is_file() and file.listed_size in (None, path.stat().st_size):
                    return path
        return None

    def _list_cache(self) -> None:
        with suppress(OSError, ValueError):
            if (reference := self._cache / "refs" / self.commit).is_file():
                self.commit = reference.read_text("utf-8").strip()
            folder = self._cache / "snapshots" / self.commit
            paths = filter(Path.is_file, folder.rglob("*"))
            self._files = {path.relative_to(folder).as_posix(): path for path in paths}


File = Path | HubFile
Folder = Path | Repository


def _listing(repo: str, revision: str | None) -> "ModelInfo":
    import huggingface_hub as hub

    patience, timeout = Patience(LISTING_PAUSES), hub.constants.HF_HUB_ETAG_TIMEOUT
    while True:
        try:
            return hub.model_info(repo, revision=revision, timeout=timeout, files_metadata=True)
        except hub.errors.HfHubHTTPError as error:  # without a network, the cache serves at once
            patience.wait_or_raise(error)
