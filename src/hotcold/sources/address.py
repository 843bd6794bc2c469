"""A model on the Hugging Face Hub, as people type or paste it. Nothing here makes a request."""

import os
import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from hotcold.errors import ModelError
from hotcold.system.paths import lexists

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_ID = re.compile(rf"({_NAME}/{_NAME})(?:@([\w./-]+))?(?::(.+))?", re.ASCII | re.DOTALL)
_MODEL_FILES = (".gguf", ".hotcold")  # which are a model by themselves
_FILE_SUFFIXES = (*_MODEL_FILES, ".safetensors", ".bin", ".json")
_SITES = ("huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co")
_PAGES = ("tree", "blob", "resolve", "raw", "commit")  # which a revision follows
_NO_MODELS = ("datasets", "spaces", "collections", "papers", "docs", "blog")


class HubAddress(NamedTuple):
    repo: str  # owner/name
    revision: str | None = None  # a branch, tag or commit, unless it is the main branch
    wanted: str = ""  # a file, or a part of a GGUF file's name such as Q4_K_M

    @property
    def name(self) -> str:
        """The one spelling by which the cache knows it."""
        revision = f"@{self.revision}" if self.revision else ""
        return self.repo + revision + (f":{self.wanted}" if self.wanted else "")


def hub_address(model: object) -> HubAddress | None:
    """Of owner/name[@REVISION][:FILE], or of a link. None for a path, even a mistyped one."""
    if not isinstance(model, str) or lexists(model):
        return None
    text = model.strip()
    if (link := _linked(text)) is None:
        found = _parsed(text)
        mistyped_path = found and not found.wanted and text.lower().endswith(_FILE_SUFFIXES)
        return None if mistyped_path else found
    if found := _parsed(_as_id(*link, model)):
        return found
    raise ModelError(f"{model} is not the address of a model: it needs an owner and a name")


def _parsed(text: str) -> HubAddress | None:
    match = _ID.fullmatch(text)
    if not match or "--" in match[1] or ".." in f"{match[1]}@{match[2]}":  # the Hub allows neither
        return None
    repo, revision, wanted = match.groups("")
    # Ollama calls its own choice of file "latest".
    return HubAddress(
        repo, None if revision in ("", "main") else revision, "" if wanted == "latest" else wanted
    )


def _linked(text: str) -> tuple[str, str] | None:
    """The path in a link to the Hub or its mirror, and any file that its page shows."""
    if text.startswith("hf://"):
        return text.removeprefix("hf://").removeprefix("models/"), ""
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    sites = [*_SITES, mirror.partition("://")[2].lower()] if mirror else _SITES
    bare = re.sub(r"^https?://", "", text, flags=re.IGNORECASE)
    for site in sites:
        if f"{bare.lower()}/".startswith(f"{site}/"):
            link = urlsplit(f"//hub{bare[len(site) :]}")
            shown = parse_qs(link.query).get("show_file_info", [""])[0]  # a file's open panel
            return link.path.strip("/"), shown if _is_model_file(shown) else ""
    if bare != text:
        raise ModelError(
            f"{text} is not on the Hugging Face Hub: download it and give its path, "
            "or name a mirror in HF_ENDPOINT"
        )
    return None


def _as_id(path: str, shown: str, model: str) -> str:
    """From owner/name, and perhaps tree, blob or resolve, a revision, and a folder or a file."""
    # The only revision that has slashes, and is not quoted.
    path = re.sub(r"(?<=[/@])refs/pr/(?=\d)", "refs%2Fpr%2F", path)
    parts = [unquote(part) for part in path.split("/")]
    if parts[0] in _NO_MODELS:
        raise ModelError(f"{model} is among the Hub's {parts[0]}, and is no model")
    repo, rest = "/".join(parts[:2]).removesuffix(".git"), parts[2:]
    if parts[1:2] and parts[1] in _PAGES and rest[:1] == ["main"]:
        return parts[0]  # an old model's address, without its owner
    is_folder = rest[:1] == ["tree"] and len(rest) > 2
    if rest[1:] and rest[0] in _PAGES:
        repo, rest = f"{repo}@{rest[1]}", rest[2:]
    inside = shown or "/".join(rest)
    # Large GGUF models have a folder for each quantization. Any other page stands for the model.
    return f"{repo}:{inside}" if is_folder or _is_model_file(inside) else repo


def _is_model_file(name: str) -> bool:
    return name.lower().endswith(_MODEL_FILES)
