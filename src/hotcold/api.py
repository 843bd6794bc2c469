"""The public functions: `prepare` and `load`."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hotcold import store
from hotcold.backends.cpu import CpuBackend, thread_count
from hotcold.errors import InputError, ModelError, ReadError
from hotcold.formats.packed import SUFFIX, PackedFile
from hotcold.formats.unfinished import Unfinished
from hotcold.llm import Model
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import USER_OPTIONS, LoadOptions, check_names, checked_bits
from hotcold.offline.choose_published import Wishes, best, choose
from hotcold.offline.job import Job
from hotcold.offline.recipe import make_recipe
from hotcold.offline.resources import check_runs
from hotcold.offline.text.user_text import UserText, read_user_text
from hotcold.progress import say
from hotcold.sources.address import hub_address
from hotcold.sources.hub import RevisionGone
from hotcold.sources.published import Published
from hotcold.sources.source import Source, locate
from hotcold.system.paths import as_given, lexists, user_path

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
    """Packs a Hugging Face id or link, a folder or a GGUF file, by default into the cache.

    Returns the packed file's path. `bits`, from 2 to 8, is the mean over block weights. `text`
    names files to calibrate on. A sound file of the same source and settings is kept. If a
    repository has a packed file that meets the settings, that is fetched instead.
    """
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
    brought = None if predictors is None else as_given(_checked(predictors))
    wishes = Wishes(recipe, sized=bits is not None or weights != "auto", predictors=brought)
    path = None if output is None else user_path(output)
    return _obtain(source, wishes, threads, quiet, output=path, text=own_text)


@contextmanager
def _closing_sources() -> Iterator[None]:
    """A source's files close with the last reference to them, which may lie in a cycle. Until then,
    Windows lets the caller neither replace them nor remove their folder."""
    yield
    gc.collect()


@_closing_sources()
def _obtain(
    model: Location,
    wishes: Wishes,
    threads: int,
    quiet: bool,
    *,
    output: Path | None = None,
    text: UserText | None = None,
    before: Callable[[Job], None] | None = None,
) -> Path:
    """Fetches or prepares its packed file. If that takes work, `before` may refuse it."""
    # A start that prepares nothing need not wait for these.
    from hotcold.offline.fetch_published import Fetch
    from hotcold.offline.prepare import Preparation

    def work_on(source: Source) -> Fetch | Preparation:
        if source.packed and (published := choose(source, wishes)):
            return Fetch(source, published, quiet)
        recipe, predictors = wishes.recipe, wishes.predictors
        return Preparation(source, recipe, text, predictors, threads, quiet, sized=wishes.sized)

    # Unfinished work with these settings goes on at its own revision, even if the branch has moved.
    address = hub_address(_checked(model))
    try:
        for begun in store.begun(address.name, output) if address else ():
            if source := _locate_as_begun(model, begun, quiet):
                work = work_on(source)
                if begun.path == (output or work.cached):
                    break
        else:
            work = work_on(locate(model))
    except ReadError as error:
        if output or not (address and (path := _cached_meeting(address.name, wishes))):
            raise
        if not quiet:
            say(f"The cached file is kept, since no newer one can be looked for: {error}")
        return path
    return work.write(output, before)


def _cached_meeting(source: str, wishes: Wishes) -> Path | None:
    """A sound file from the Hub that has these settings."""
    packed = _cached_from_hub(source, wishes.recipe.bits if wishes.sized else None)
    if not packed or wishes.unmet(Published(packed.path.name, packed.size, packed.manifest)):
        return None
    packed.verify_all()
    return None if store.is_outdated(packed) and not store.origin(packed.path) else packed.path


def _locate_as_begun(model: Location, begun: Unfinished, quiet: bool) -> Source | None:
    try:
        return locate(model, begun.revision or None)
    except RevisionGone:
        with store.removing(begun.path):
            begun.remove()
        if not quiet:
            say(f"{begun.source} starts again: the Hub no longer has the revision of its work.")
        return None


def load(model: Location = DEFAULT_MODEL, *args: Any, **options: Any) -> Model:
    """Opens a packed file, or a Hugging Face id or folder, which is prepared on first use.

    The other arguments are the fields of `hotcold.loading.options.LoadOptions`, such as `threads`,
    `context`, `sparsity`, `device`, and `vram_budget` and `ram_budget` in GiB. `bits` asks for a
    size, as in `prepare`. Without it, a model that is in the cache runs as it is.
    """
    check_names(options, USER_OPTIONS, "load()")
    return Model(load_model(model, LoadOptions(*args, **options)))


def load_model(model: Location, options: LoadOptions) -> LoadedModel:
    """Without an engine, since a server brings its own."""
    backend = CpuBackend(options.threads, kv_cache=options.kv_cache)  # fails before a long prepare
    runs = partial(check_runs, options=options)
    packed = open_packed(
        model, options.threads, options.bits, quiet=options.quiet, check=False, before=runs
    )
    return LoadedModel(packed, options, backend)


def open_packed(
    model: Location,
    threads: int | None = None,
    bits: float | None = None,
    *,
    quiet: bool = False,
    check: bool = True,
    before: Callable[[Job], None] | None = None,
) -> PackedFile:
    """The packed file for MODEL. If there is none, it is made, unless `before` refuses that.

    `check` reads all of it. Loading needs none, since it checks whatever it reads.
    """
    packed = find_packed(model, bits)
    if packed is None:
        wishes = Wishes(make_recipe(bits=bits), sized=bits is not None)
        path = _obtain(model, wishes, thread_count(threads), quiet, before=before)
        packed = PackedFile(path, check=False)
    if check:
        packed.verify()
    return packed


def find_packed(model: Location, bits: float | None = None) -> PackedFile | None:
    """The file that MODEL names, or its file in the cache, which is found without the network.

    With `bits`, only one of that size will do.
    """
    bits = None if bits is None else checked_bits(bits)
    if address := hub_address(_checked(model)):
        return _cached_from_hub(address.name, bits)
    name, path = as_given(model), user_path(model)
    if not os.path.isdir(path) and (name.endswith(SUFFIX) or _other_file(path)):  # noqa: PTH112
        return _of_size(path, bits)
    if not lexists(path) and (listed := store.named(name, store.paths())):
        return _of_size(listed, bits)
    source = locate(model)
    return store.find(source.name, source.revision, bits)


def _cached_from_hub(source: str, bits: float | None) -> PackedFile | None:
    """Among published files the choice is as on the Hub, so trying a size does not change it."""
    own = store.find(source, bits=bits)
    if own and store.is_default(own):
        return own
    fetched = {packed.path.name: packed for packed in store.find_published(source)}
    files = [Published(name, packed.size, packed.manifest) for name, packed in fetched.items()]
    matching = [file for file in files if bits in (None, file.bits)]
    return fetched[best(matching).name] if matching else own


def _of_size(path: Path, bits: float | None) -> PackedFile:
    packed = PackedFile(path, check=False)
    if bits is None or bits == (stored := store.stored_bits(packed)):
        return packed
    if stored is None:
        raise InputError(f"{path} was imported as it is, so --bits cannot apply")
    raise InputError(
        f"{path} is packed at {stored:g} bits, not {bits:g}: leave out --bits, or name its source, "
        f"{store.source_of(packed)}"
    )


def _other_file(path: Path) -> bool:
    """Whether `path` is a file, but not a GGUF one."""
    try:
        if not path.is_file() or path.suffix.lower() == ".gguf":
            return False
        with path.open("rb") as file:
            return file.read(4) not in (b"GGUF", b"PWRI")
    except OSError:
        return lexists(path)  # opening it as a packed file names the cause


def _checked(model: Location) -> Location:
    if not isinstance(model, str | os.PathLike) or not as_given(model) or "\0" in str(model):
        raise ModelError(f"{model!r} is not a Hugging Face id, a folder or a packed file")
    return model
