"""Brings the files that a checkpoint needs from the Hugging Face Hub into its shared cache.

huggingface_hub is imported late because it is slow to import and most starts never need it.
"""

import errno
from pathlib import Path

from hotcold.checkpoint import families, files
from hotcold.checkpoint.settings import Settings
from hotcold.errors import Error, ModelError, StorageError


def download(repo: str, revision: str | None) -> Path:
    """The folder of a complete snapshot. Its name is the commit."""
    import huggingface_hub as hub

    try:
        info = hub.model_info(repo, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # the HTTP library, and so the type, depends on the hub's version
        if folder := _cached(repo, revision):
            return folder
        raise _explain(error, repo, revision) from error
    present = {sibling.rfilename for sibling in info.siblings or []}

    def fetch(name: str, at: str | None) -> Path:
        try:
            return Path(hub.hf_hub_download(repo, name, revision=at))
        except Exception as error:
            raise _explain(error, repo, revision) from error

    files.require_config(repo, present)
    # Asking by branch records its commit for use offline; the rest is pinned to that commit.
    folder = fetch(files.CONFIG, revision).parent
    families.describe(Settings.read(folder / files.CONFIG, f"{repo}/{files.CONFIG}"))
    # Weights come last, so that a snapshot that has them also has every optional file.
    for name in files.SMALL_FILES:
        if name in present:
            fetch(name, folder.name)
    for name in files.weight_files(repo, present, folder):
        fetch(name, folder.name)
    return folder


def _cached(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repo, files.CONFIG, revision=revision)
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        files.weight_files(repo, files.list_folder(folder), folder)
    except (ModelError, OSError, ValueError):
        return None
    return folder


def _explain(error: Exception, repo: str, revision: str | None) -> Error:
    from huggingface_hub import constants, errors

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
            status = error.response.status_code
            return ModelError(f"cannot download {repo}: the Hub answered with HTTP {status}")
        case errors.OfflineModeIsEnabled():
            return ModelError(f"{repo} is not fully cached, and HF_HUB_OFFLINE forbids downloads")

    cache = f"{constants.HF_HUB_CACHE} (HF_HOME moves it)"
    code = getattr(error, "errno", None)
    # The Xet client reports a full disk only in words.
    if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return StorageError(f"cannot download {repo}: no space is left in {cache}")
    if code in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return StorageError(f"cannot download {repo}: cannot write to {cache}")
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    detail = " ".join(str(cause or error).split()) or type(error).__name__
    return ModelError(
        f"{repo} is not fully cached and cannot be downloaded: check the network ({detail})"
    )
