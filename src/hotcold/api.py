"""The public functions: `prepare` and `load`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hotcold import store
from hotcold.backends.cpu import CpuBackend, thread_count
from hotcold.errors import ModelError
from hotcold.formats.packed import SUFFIX, PackedFile
from hotcold.llm import Model
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import USER_OPTIONS, LoadOptions, check_names
from hotcold.offline.recipe import make_recipe, without_mixed_rows
from hotcold.offline.text.user_text import read_user_text
from hotcold.sources.source import is_hub_id, locate

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Location = str | os.PathLike[str]


def prepare(
    source: Location,
    output: Location | None = None,
    weights: str = "auto",
    effort: str = "quick",
    *,
    bits: float | None = None,
    text: Location | Sequence[Location] = (),
    selector: str = "auto",
    activation: str | None = None,
    predictors: Location | None = None,
    calibrate: bool = False,
    hot_weights: str | None = None,
    threads: int | None = None,
    quiet: bool = False,
) -> Path:
    """Packs a Hugging Face id, a folder or a GGUF file, by default into the cache.

    Returns the packed file's path. `text` names files to calibrate on. A sound file of the same
    source and settings is kept.
    """
    from hotcold.offline.prepare import Preparation  # a start that prepares nothing need not wait

    files = [text] if isinstance(text, str | os.PathLike) else text or ()
    own_text, threads = read_user_text(files), thread_count(threads)
    recipe = make_recipe(
        weights,
        bits,
        effort,
        text=own_text.digest if own_text else None,
        selector=selector,
        activation=activation,
        calibrate=calibrate,
        hot_weights=hot_weights,
    )
    brought = None if predictors is None else os.fspath(_checked(predictors))
    found = locate(_checked(source))
    work = Preparation(found, recipe, own_text, brought, threads, quiet)
    # pathlib's expanduser raises for an unknown user.
    return work.write(None if output is None else Path(os.path.expanduser(output)))  # noqa: PTH111


def load(model: Location = DEFAULT_MODEL, *args: Any, **options: Any) -> Model:
    """Opens a packed file, or a Hugging Face id or folder, which is prepared on first use.

    The other arguments are the fields of `hotcold.loading.options.LoadOptions`, such as `threads`,
    `context`, `sparsity`, `device`, and `vram_budget` and `ram_budget` in GiB.
    """
    check_names(options, USER_OPTIONS, "load()")
    return Model(load_model(model, LoadOptions(*args, **options)))


def load_model(model: Location, options: LoadOptions) -> LoadedModel:
    """Without an engine, since a server brings its own."""
    backend = CpuBackend(options.threads, kv_cache=options.kv_cache)  # fails before a long prepare
    packed = open_packed(model, options.threads, quiet=options.quiet, check=False)
    return LoadedModel(packed, options, backend)


def open_packed(
    model: Location, threads: int | None = None, *, quiet: bool = False, check: bool = True
) -> PackedFile:
    """The packed file for MODEL. One that is in the cache is found without the network.

    `check` reads all of it. Loading needs none, since it checks whatever it reads.
    """
    name = os.fspath(_checked(model))
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if not os.path.isdir(path) and (name.endswith(SUFFIX) or _other_file(path)):  # noqa: PTH112
        return PackedFile(path, check)
    if isinstance(model, str) and is_hub_id(model):
        cached = _cached_default(model)
    elif not (cached := None if os.path.lexists(path) else store.named(name)):
        source = locate(model)
        cached = _cached_default(source.name, source.revision)
    return PackedFile(cached or prepare(model, threads=threads, quiet=quiet), check)


def _cached_default(source: str, revision: str | None = None) -> Path | None:
    """The file that default settings made of this revision, or else of the one prepared last."""
    if mixed := store.find(source, make_recipe(), revision):
        return mixed
    if q4 := store.find(source, without_mixed_rows(make_recipe()), revision):
        packed = PackedFile(q4, check=False)
        if packed.version == 1 or any(layer.neurons for layer in packed.layers()):
            return q4
    return None


def _other_file(path: Path) -> bool:
    """Whether `path` is a file, but not a GGUF one."""
    try:
        if not path.is_file() or path.suffix.lower() == ".gguf":
            return False
        with path.open("rb") as file:
            return file.read(4) not in (b"GGUF", b"PWRI")
    except OSError:
        return os.path.lexists(path)  # opening it as a packed file names the cause


def _checked(model: Location) -> Location:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model) or "\0" in str(model):
        raise ModelError(f"{model!r} is not a Hugging Face id, a folder or a packed file")
    return model
