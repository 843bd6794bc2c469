"""The models that a server offers, and their names. It is fixed when the server starts."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hotcold import api, store
from hotcold.backends.cpu import CpuBackend, thread_count
from hotcold.errors import Error, InputError, ModelError
from hotcold.formats.packed import SUFFIX, PackedFile
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions, checked_bits
from hotcold.loading.sharing import Footprint, SharedBudget
from hotcold.offline.resources import check_runs
from hotcold.progress import say
from hotcold.server.encoders import EncoderFiles, find_encoder
from hotcold.server.offers import EncoderOffer, LanguageOffer, Offer, Processor
from hotcold.server.refusal import Refusal
from hotcold.server.request_memory import RequestMemory
from hotcold.server.settings import Settings
from hotcold.system.memory import release_freed_memory, share_one_heap
from hotcold.system.paths import real_path, recorded_path, user_path
from hotcold.weights.budget import GIB

Files = Path | EncoderFiles  # a path is a packed file's


@dataclass(frozen=True)
class Catalog:
    offers: Sequence[Offer]
    room: Footprint  # for those that are loaded
    memory: RequestMemory  # of requests that have yet to reach their model
    settings: Settings

    @property
    def language_models(self) -> list[LanguageOffer]:
        return [offer for offer in self.offers if isinstance(offer, LanguageOffer)]

    def named(self, name: str) -> Offer:
        for offer in self.offers:
            if offer.name == name:
                return offer
        message = f"there is no model {name[:80]!r} here, only: {_listed(self.offers)}"
        raise Refusal(message, "model", status=404, code="model_not_found")

    def choose(self, name: str | None, embeds: bool) -> Offer:
        """For a request that embeds, or else for one that needs a language model."""
        fitting = [offer for offer in self.offers if isinstance(offer, EncoderOffer) == embeds]
        offer = self.named(name) if name else (fitting or self.offers)[0]
        if offer in fitting:
            return offer
        lack = "gives no embeddings" if embeds else "gives only embeddings"
        kind = "sentence-transformers model" if embeds else "language model"
        advice = f"use {_listed(fitting)}" if fitting else f"add a {kind} to `hotcold serve`"
        raise Refusal(f"{offer.name} {lack}: {advice}", "model", code="model_not_supported")


def catalog_of(model: LoadedModel, settings: Settings) -> Catalog:
    """Of one model, which has the whole budget."""
    path, options = model.packed.path, model.options
    (name,) = _names([path], settings.aliases)
    share_one_heap()
    offer = LanguageOffer(name, path, options, settings, None, Processor(options))
    offer.start(model)
    assert offer.running
    return Catalog([offer], Footprint(model.ram.allotment), offer.running.memory, settings)


def open_catalog(
    models: Sequence[str], everything: bool, options: LoadOptions, settings: Settings
) -> Catalog:
    """Downloads and prepares the `models` that need it. `everything` adds the rest of the cache.
    A single model is loaded at once, and several only when requests ask for them."""
    if not everything:
        _check_aliases(settings.aliases, len(models))
    CpuBackend(options.threads, kv_cache=options.kv_cache)  # fails before a long prepare
    found = [_files_of(model, options) for model in models]
    if everything:
        given = {real_path(files) for files in found if isinstance(files, Path)}
        found += [path for path in _cached(options.bits) if real_path(path) not in given]
    if not found:
        raise InputError("no model has been prepared yet: name one, or run `hotcold prepare`")
    if len(found) == 1 and isinstance(found[0], Path):
        return catalog_of(LoadedModel(PackedFile(found[0], check=False), options), settings)
    if settings.live_profile and sum(isinstance(files, Path) for files in found) != 1:
        raise InputError("a profile belongs to one language model, so --profile needs just one")
    return _sharing(found, options, settings)


def _sharing(found: Sequence[Files], options: LoadOptions, settings: Settings) -> Catalog:
    names = _names(found, settings.aliases)
    share_one_heap()
    release_freed_memory()  # what preparing left
    budget, processor, threads = SharedBudget(options), Processor(options), options.threads
    offers = [
        LanguageOffer(name, files, options, settings, budget, processor)
        if isinstance(files, Path)
        else EncoderOffer(name, files, thread_count(threads), settings, budget.room)
        for name, files in zip(names, found, strict=True)
    ]
    failures = []
    for offer in offers:
        try:
            offer.measure()
        except Error as error:
            failures.append((offer, error))
    if len(failures) == len(offers):
        raise failures[0][1]
    for offer, cause in failures:
        say(f"Warning: {offer.name} cannot be loaded: {cause}")
    say(f"The budget leaves {_sizes(budget.room)} for models.")
    for offer in offers:
        if offer.need:
            tiers = isinstance(offer, LanguageOffer) and offer.tiers
            needs = f"{offer.name} needs {_sizes(offer.need)}, with {offer.context} tokens"
            say(f"{needs}: {tiers}." if tiers else f"{needs}.")
    if len(offers) == 1:
        offers[0].load(budget.room)
    return Catalog(offers, budget.room, RequestMemory(budget.for_waiting), settings)


def _files_of(model: str, options: LoadOptions) -> Files:
    path = user_path(model)
    try:
        packed = api.find_packed(model, options.bits)
    except ModelError:
        if model.endswith(SUFFIX) and os.path.isfile(path):  # noqa: PTH113
            return path  # it is damaged, which must not stop the others
        if encoder := find_encoder(model):
            return encoder
        raise
    if packed:
        return packed.path
    runs = partial(check_runs, options=options)
    return (
        find_encoder(model)
        or api.open_packed(model, options.threads, options.bits, check=False, before=runs).path
    )


def _cached(bits: float | None) -> list[Path]:
    """With `bits`, only the files of that size."""
    if bits is None:
        return store.paths()
    paths = []
    for path in store.paths():
        with suppress(ModelError):
            if store.stored_bits(PackedFile(path, check=False)) == checked_bits(bits):
                paths.append(path)
    return paths


def _names(found: Sequence[Files], aliases: Sequence[str]) -> list[str]:
    """A model goes by its source. Where several would share that name, only the file that
    `hotcold run` takes for it keeps it, and the other files go by their own."""
    _check_aliases(aliases, len(found))
    unnamed = found[len(aliases) :]
    sources = [_source(files) if isinstance(files, Path) else files.name for files in unnamed]
    names = list(aliases)
    for files, source in zip(unnamed, sources, strict=True):
        rivals = [f for f, name in zip(unnamed, sources, strict=True) if name == source]
        keeps = len(rivals) == 1 or list(filter(_is_usual, rivals)) == [files]
        if isinstance(files, Path) and (source in aliases or not keeps):
            source = store.name_of(files)
        names.append(source)
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"two models would be called {name}: give each an --alias of its own")
    return names


def _source(path: Path) -> str:
    """A published file goes by its repository, whatever source it claims."""
    try:
        source = store.source_of(PackedFile(path, check=False))
    except ModelError:
        return store.name_of(path)
    # A folder's path is not for clients to see.
    return store.last_name(source) if recorded_path(source) else source


def _is_usual(path: Files) -> bool:
    if isinstance(path, EncoderFiles):
        return True  # it has no other name
    with suppress(Error):
        usual = api.find_packed(store.source_of(PackedFile(path, check=False)))
        return usual is not None and usual.path == path
    return False


def _check_aliases(aliases: Sequence[str], models: int) -> None:
    if len(aliases) > models:
        raise InputError(f"there are more aliases ({len(aliases)}) than models ({models})")


def _sizes(footprint: Footprint) -> str:
    ram = f"{footprint.ram / GIB:.2f} GiB of RAM"
    return f"{ram} and {footprint.vram / GIB:.2f} of VRAM" if footprint.vram else ram


def _listed(offers: Sequence[Offer]) -> str:
    return ", ".join(offer.name for offer in offers)
