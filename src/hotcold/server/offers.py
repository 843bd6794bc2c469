"""A model that the server offers, whether it is loaded or not."""

import gc
import math
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.errors import Error, InputError, ModelError
from hotcold.formats.manifest import SamplingDefaults
from hotcold.formats.packed import PackedFile
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions
from hotcold.loading.sharing import Footprint, SharedBudget
from hotcold.server.encoders import Encoder, EncoderFiles
from hotcold.server.live_profile import LiveProfile
from hotcold.server.metrics import ModelMetrics
from hotcold.server.service import Service
from hotcold.server.settings import Settings
from hotcold.server.turns import Turns
from hotcold.system.memory import release_freed_memory
from hotcold.text.settings import Settings as TokenizerSettings
from hotcold.weights.budget import GIB, Tiers

Running = Service | Encoder

_RETRY = 60  # seconds before files that failed are tried again, for which other models may leave
_LINGERING = 2  # seconds for which the last request's threads may still refer to a model


class Processor:
    """Language models take turns on one pool of threads, which goes with the last of them."""

    def __init__(self, options: LoadOptions) -> None:
        self.turns, self._options = Turns(), options
        self._backend: weakref.ref[CpuBackend] | None = None

    def backend(self) -> CpuBackend:
        threads, kv_cache = self._options.threads, self._options.kv_cache
        backend = (self._backend and self._backend()) or CpuBackend(threads, kv_cache=kv_cache)
        self._backend = weakref.ref(backend)
        return backend


class Offer(ABC):
    """Its methods block, and only one thread at a time may call them."""

    running: Running | None = None
    need: Footprint | None = None  # None until `measure` has succeeded
    context: int | None = None  # the most tokens in a sequence, or in a text to embed

    def __init__(self, name: str, path: Path, created: int, settings: Settings) -> None:
        self.name, self.path, self.created, self.settings = name, path, created, settings
        self.metrics = ModelMetrics()
        self._stamp: object = None  # of its files, when they were measured
        self._failure, self._next_try = "", -math.inf  # after a load of those files failed

    def measure(self) -> Footprint:
        """Sets `need`. It raises if the model is sure not to load, before others leave for it."""
        stamp = _stamp(self.path)
        if not (self.need and stamp and stamp == self._stamp):
            self.need, self._stamp, self._next_try = self._measure(), stamp, -math.inf
        if time.monotonic() < self._next_try:
            raise ModelError(self._failure)
        return self.need

    def load(self, allotment: Footprint) -> None:
        try:
            self._load(allotment)
        except Error as error:
            self._failure, self._next_try = str(error), time.monotonic() + _RETRY
            raise

    @abstractmethod
    def _measure(self) -> Footprint: ...

    @abstractmethod
    def _load(self, allotment: Footprint) -> None: ...

    def close(self) -> None:
        running, self.running = self.running, None
        if running:
            running.close()

    def unload(self) -> None:
        """`close`, which returns only once the memory is back. Also after a `load` that failed."""
        self.close()


class LanguageOffer(Offer):
    running: Service | None = None

    def __init__(
        self,
        name: str,
        path: Path,
        options: LoadOptions,
        settings: Settings,
        budget: SharedBudget | None,
        processor: Processor,
    ) -> None:
        """Without a `budget` it is the only model, and `start` gives it its first load."""
        super().__init__(name, path, 0, settings)
        self._given = self._planned = options
        self._budget, self._processor = budget, processor
        self.has_chat_template, self.layers = False, 0
        self.sampling = settings.sampling(SamplingDefaults())
        self.tiers: Tiers | None = None  # of a model among several, if it has weights on disk

    def _measure(self) -> Footprint:
        packed = PackedFile(self.path, check=False)
        if not self._budget:
            assert self.need
            return self.need
        need, self._planned, self.tiers = self._budget.plan(packed, self._given)
        if self.settings.live_profile:
            LiveProfile(self.settings.live_profile, packed)  # checks it
        self._describe(packed, self._planned.context)
        self.has_chat_template = bool(TokenizerSettings(packed.tokenizer_files()).template)
        return need

    def _load(self, allotment: Footprint) -> None:
        options = replace(self._planned, allotment=allotment.ram, quiet=True)
        packed = PackedFile(self.path, check=False)
        self.start(LoadedModel(packed, options, self._processor.backend()))

    def start(self, model: LoadedModel) -> None:
        self._describe(model.packed, model.context)
        self.has_chat_template = model.tokenizer.has_chat_template
        self.need = self.need or Footprint(model.ram.allotment)
        self.running = Service(model, self.settings, self.name, self.metrics, self._processor.turns)

    def unload(self) -> None:
        parts = _large_parts(self.running)
        self.close()
        deadline = time.monotonic() + _LINGERING
        gc.collect()
        while any(part() for part in parts) and time.monotonic() < deadline:
            time.sleep(0.05)
            gc.collect()
        release_freed_memory()
        gpu.release_freed_vram()

    def _describe(self, packed: PackedFile, context: int | None) -> None:
        self.context, self.layers = context, packed.config.layers
        self.created = int(packed.path.stat().st_mtime)
        self.sampling = self.settings.sampling(packed.manifest.sampling)


class EncoderOffer(Offer):
    running: Encoder | None = None

    def __init__(
        self, name: str, files: EncoderFiles, threads: int, settings: Settings, room: Footprint
    ) -> None:
        super().__init__(name, files.folder, files.created, settings)
        self._files, self._threads, self._room = files, threads, room
        self.context = files.longest

    def _measure(self) -> Footprint:
        need = Footprint(self._files.ram_bytes)
        if not self._room.holds([need]):
            raise InputError(
                f"this model needs {need.ram / GIB:.2f} GiB, and the RAM budget leaves "
                f"{self._room.ram / GIB:.2f} for models"
            )
        return need

    def _load(self, allotment: Footprint) -> None:
        self.running = Encoder(self._files, self.name, self._threads, self.settings)


def _large_parts(service: Service | None) -> list[Callable[[], object]]:
    """Weak references."""
    return [weakref.ref(service.model), weakref.ref(service.tokenizer)] if service else []


def _stamp(path: Path) -> list[tuple[int, ...]]:
    """It changes whenever the file does, or one in the folder. Empty if one cannot be seen."""
    try:
        found = [file.stat() for file in (path, *sorted(path.rglob("*")))]
    except OSError:
        return []
    return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]
