"""Brings the files that a checkpoint needs from the Hugging Face Hub into its shared cache.

huggingface_hub is imported late because it is slow to import and most starts never need it.
"""

import errno
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from hotcold.errors import Error, ModelError, StorageError
from hotcold.progress import say

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

T = TypeVar("T")
_PASSING = (429, 500, 502, 503, 504)  # statuses that are worth asking again
_PAUSES = (1, 2, 4)  # seconds before each further try, unless the Hub names a time
_LONGEST_PAUSE = 30


class Repository:
    """The files of one commit. If the Hub is out of reach, only those that are in the cache."""

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub as hub
        from huggingface_hub.file_download import repo_folder_name

        self.name, self._revision = name, revision
        folder = repo_folder_name(repo_id=name, repo_type="model")
        self._cache = Path(hub.constants.HF_HUB_CACHE, folder)
        self.snapshot: Path | None = None  # named after the commit
        self.failure: Error | None = None  # why there is no listing
        self.architecture = ""  # of one of its GGUF files, as the Hub read it
        self._sizes: Mapping[str, int | None] = {}
        try:
            info = _listing(name, revision)
        except Exception as error:  # the HTTP library, and so the type, varies by version
            self.failure = _explain(error, name, revision)
            self.failure.__cause__ = error
            self.present = self._list_cache()
            return
        self._commit, self._target = info.sha, self._cache / "snapshots" / str(info.sha)
        self._sizes = {sibling.rfilename: sibling.size for sibling in info.siblings or []}
        # The library's progress bars would send a name's escape sequences to the terminal.
        self.present = set(filter(str.isprintable, self._sizes))
        self.architecture = str((info.gguf or {}).get("architecture") or "")

    def fetch(self, names: Sequence[str]) -> Path:
        """Brings files into the snapshot in this order, and returns its folder."""
        import huggingface_hub as hub

        if self.failure is None:
            self._require_room(names)
            for name in names:
                # Asking by branch records its commit for use offline; the rest is pinned to that.
                at = self.snapshot.name if self.snapshot else self._revision
                try:
                    path = Path(hub.hf_hub_download(self.name, name, revision=at))
                except Exception as error:
                    raise _explain(error, self.name, self._revision) from error
                self.snapshot = path.parents[name.count("/")]
        assert self.snapshot
        return self.snapshot

    def lacks(self, name: str) -> bool:
        """Whether fetching this file would download it."""
        return not (self.failure or (self._target / name).exists())

    def peek(self, name: str, size: int) -> bytes:
        """The start of a file, without downloading the rest. Empty if it cannot be had."""
        import huggingface_hub as hub

        try:
            path = f"{self.name}@{self._commit}/{name}"
            with hub.HfFileSystem().open(path, "rb", block_size=0) as stream:  # 0: no read-ahead
                return bytes(stream.read(size))
        except Exception:  # the download will say what is wrong
            return b""

    def _list_cache(self) -> set[str]:
        revision = self._revision or "main"
        try:
            if (reference := self._cache / "refs" / revision).is_file():
                revision = reference.read_text().strip()
            self.snapshot = folder = self._cache / "snapshots" / revision
            return {p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()}
        except (OSError, ValueError):
            return set()

    def _require_room(self, names: Sequence[str]) -> None:
        """The library only warns, and only a file at a time. It starts an interrupted file again,
        so what such a download left behind counts for nothing."""
        try:
            needed = sum(self._sizes[n] or 0 for n in names if self.lacks(n))
            free = shutil.disk_usage(next(filter(Path.exists, self._target.parents))).free
        except (OSError, StopIteration):
            return  # the download will say what is wrong
        if needed > free:
            raise StorageError(
                f"cannot download {self.name}: it needs {needed / 1e9:.2f} GB, and only "
                f"{free / 1e9:.2f} GB is free in {self._cache.parent} (HF_HOME moves it)"
            )


def download(repo: str, revision: str | None, fetch: Callable[[Repository], T]) -> tuple[Path, T]:
    """A snapshot's folder, and what `fetch` returns, which refuses a set that is incomplete."""
    repository = Repository(repo, revision)
    try:
        result = fetch(repository)
    except ModelError:
        if repository.failure:  # what is missing is only missing from the cache
            raise repository.failure from repository.failure.__cause__
        raise
    return repository.fetch([]), result


def _listing(repo: str, revision: str | None) -> "ModelInfo":
    """The library tries a download again when the Hub is busy, but not a listing."""
    import huggingface_hub as hub

    pauses, timeout = list(_PAUSES), hub.constants.HF_HUB_ETAG_TIMEOUT
    while True:
        try:
            return hub.model_info(repo, revision=revision, timeout=timeout, files_metadata=True)
        except hub.errors.HfHubHTTPError as error:
            response = error.response
            if not pauses or response is None or response.status_code not in _PASSING:
                raise
            asked, usual = response.headers.get("Retry-After", ""), pauses.pop(0)
            pause = int(asked) if asked.isdecimal() else usual
            if pause > _LONGEST_PAUSE:
                raise
            say(f"The Hub answered with HTTP {response.status_code}; trying again in {pause} s.")
            time.sleep(pause)


def _explain(error: Exception, repo: str, revision: str | None) -> Error:
    from huggingface_hub import constants, errors

    # The library reports any failure to reach a file as a miss in its cache.
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        return _explain(error.__cause__, repo, revision)

    login = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            page = f"{constants.ENDPOINT}/{repo}"
            return ModelError(f"{repo} is gated: ask for access at {page}, then {login}")
        case errors.RepositoryNotFoundError():
            return ModelError(
                f"{repo} is neither a path nor a model on the Hugging Face Hub: "
                f"check the spelling or, if it is private, {login}"
            )
        case errors.RevisionNotFoundError():
            return ModelError(f"{repo} has no revision {revision!r}")
        case errors.HfHubHTTPError() if error.response is not None:
            answer = f"the Hub answered with HTTP {error.response.status_code}"
            if reason := " ".join((error.server_message or "").split()):
                answer += f": {reason[:300]}"
            return ModelError(f"cannot download {repo}: {answer}")
        case errors.OfflineModeIsEnabled():
            return ModelError(f"{repo} is not fully cached, and HF_HUB_OFFLINE forbids downloads")

    cache = f"{constants.HF_HUB_CACHE} (HF_HOME moves it)"
    code = getattr(error, "errno", None)
    # The Xet client reports a full disk only in words.
    if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return StorageError(f"cannot download {repo}: no space is left in {cache}")
    if code in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return StorageError(f"cannot download {repo}: cannot write to {cache}")
    detail = " ".join(str(error).split()) or type(error).__name__
    return ModelError(
        f"{repo} is not fully cached and cannot be downloaded: check the network ({detail})"
    )
