"""Finds the files of a sentence-transformers model, and keeps a copy of one that is on the Hub."""

import json
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from hotcold import store
from hotcold.errors import ModelError
from hotcold.formats.container import locked, storing
from hotcold.progress import progress, say
from hotcold.sources import files
from hotcold.sources.address import HubAddress, hub_address
from hotcold.sources.hub import Folder, HubFile, Repository
from hotcold.sources.settings import Settings, read_bytes
from hotcold.system import in_use
from hotcold.system.paths import is_storable, long_path, real_path, user_path

MODULES = "modules.json"
_KIND = "config_sentence_transformers.json"
# The library imports whatever class modules.json names, so only these of its own may stand there.
_FIRST_MODULE = "Transformer"
_LATER_MODULES = ("Pooling", "WeightedLayerPooling", "Dense", "LayerNorm", "Dropout", "Normalize")
_OWN_CLASS = re.compile(r"sentence_transformers\.(?:\w+\.)*(\w+)")
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".codes")  # configs and vocabularies


def encoder_folder(model: str) -> tuple[str, Path] | None:
    """Its name and its folder here. None for any other kind of model, or if that cannot be told."""
    if address := hub_address(model):
        folder = None if address.wanted else _from_hub(address)
        name = address.name
    else:
        folder = real_path(user_path(model))
        name = folder.name
    if folder is None or not os.path.isfile(folder / MODULES):  # noqa: PTH113 (pathlib's may raise)
        return None
    _require_library(name)
    return name, folder


def module_paths(name: str, folder: Folder) -> list[str]:
    """Each module's folder within the model's, the transformer's first. Refuses a model that gives
    no single vector for a text, or that needs code of its own."""
    try:
        modules = json.loads(read_bytes(folder / MODULES))
        classes, paths = ([str(module[key]) for module in modules] for key in ("type", "path"))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ModelError(f"{name}: {MODULES} is not a list of modules") from error
    if not classes:
        raise ModelError(f"{name}: {MODULES} lists no modules")
    for index, (named, path) in enumerate(zip(classes, paths, strict=True)):
        own = _OWN_CLASS.fullmatch(named)
        if not own or own[1] not in (_LATER_MODULES if index else (_FIRST_MODULE,)):
            raise ModelError(
                f"{name} needs the module {named[:100]!r}. hotcold runs only sentence-transformers'"
                f" own {_FIRST_MODULE}, followed by {', '.join(_LATER_MODULES)}"
            )
        if path not in ("", ".") and not (re.fullmatch(r"\w[\w.-]*", path) and is_storable(path)):
            raise ModelError(f"{name}: {MODULES} names {path[:100]!r}, which is no folder of it")
    if _KIND in files.list_folder(folder):
        # The library would turn a reranker into an encoder, whose vectors mean nothing.
        Settings.read(folder / _KIND).require("model_type", "SentenceTransformer")
    return ["" if path == "." else path for path in paths]


def weight_files(folder: Folder, path: str) -> list[str]:
    """Those that the library reads for the module at `path`, which may have none."""
    if isinstance(folder, Repository):
        inside = _files_in(folder, path)
    else:
        inside = files.list_folder(folder / path) if (folder / path).is_dir() else set()
    for pattern in (r"model(-\d+-of-\d+)?\.safetensors", r"pytorch_model(-\d+-of-\d+)?\.bin"):
        if found := sorted(name for name in inside if re.fullmatch(pattern, name)):
            return [str(PurePosixPath(path, name)) for name in found]
    return []


def _files_in(repository: Repository, path: str) -> set[str]:
    splits = (name.rpartition("/") for name in repository.present)
    return {name for parent, _, name in splits if parent == path and is_storable(name)}


def _require_library(name: str) -> None:
    if not find_spec("sentence_transformers"):
        raise ModelError(
            f"{name} is an embedding model, which needs sentence-transformers: "
            'pip install "hotcold[embed]"'
        )


def _from_hub(address: HubAddress) -> Path | None:
    """A copy is never updated, since vectors of other weights would not match the stored ones."""
    folder = store.encoder_path(address.name)
    if os.path.isdir(folder):  # noqa: PTH112
        return folder
    repository = Repository(address.repo, address.revision)
    if MODULES not in repository.present:
        return None
    _require_library(address.name)
    if repository.failure:
        # The Hub's own cache has it. Without a listing, a copy might lack a file for ever.
        return long_path(str(repository / MODULES)).parent
    paths = module_paths(address.name, repository)
    if not weight_files(repository, paths[0]):
        raise ModelError(f"{address.name} has no {files.WEIGHTS}")
    needed = {name for path in paths for name in weight_files(repository, path)}
    for path in ("", *paths):
        small = (name for name in _files_in(repository, path) if name.endswith(_SMALL_SUFFIXES))
        needed.update(str(PurePosixPath(path, name)) for name in small)
    with locked(folder, lambda: say(f"Waiting for another download of {address.name}")):
        if not folder.is_dir():
            _download(repository, sorted(needed), folder)
    return folder


def _download(repository: Repository, names: list[str], folder: Path) -> None:
    """Goes on where it was interrupted. The folder gets its name only once it is complete."""
    partial = folder.with_name(f"{folder.name}+{repository.commit}")
    sources = {name: repository / name for name in names}
    total = sum(file.size for file in sources.values() if isinstance(file, HubFile))
    with storing(folder), progress(f"Downloading {repository}", total) as advance:
        for name, file in sources.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(file, HubFile):
                file.download(partial / name, advance)
            else:  # the Hub's own cache has it
                shutil.copyfile(file, partial / name)
        in_use.rename_folder(partial, folder)
    for other in folder.parent.glob(f"{folder.name}+*"):  # begun at an earlier commit
        in_use.discard_folder(other)
