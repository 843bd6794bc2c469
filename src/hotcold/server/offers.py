"""A model that the server offers, whether it is loaded or not."""

import gc
import time
import weakref
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.errors import InputError, ModelError
from hotcold.formats.manifest import SamplingDefaults
from hotcold.formats.packed import PackedFile
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions
from hotcold.loading.sharing import Footprint, SharedBudget
from hotcold.server.encoders import Encoder, EncoderFiles
from hotcold.server.metrics import ModelMetrics
from hotcold.server.service import Service
from hotcold.server.settings import Settings
from hotcold.server.turns import Turns
from hotcold.system.memory import release_freed_memory
from hotcold.text.settings import Settings as TokenizerSettings
from hotcold.weights.budget import GIB

Running = Service | Encoder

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

    @abstractmethod
    def measure(self) -> Footprint:
        """Sets `need`. It raises if the model is sure not to load, before others leave for it."""

    @abstractmethod
    def load(self, allotment: Footprint) -> None: ...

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
        self._stamp: tuple[int, ...] | None = None  # of the file, when it was measured
        self._damage: str | None = None  # that loading found in that file

    def measure(self) -> Footprint:
        stamp = _stamp(self.path)
        if stamp is None or stamp != self._stamp:
            packed = PackedFile(self.path, check=False)
            if self._budget:
                self.need, self._planned = self._budget.plan(packed, self._given)
                self._describe(packed, self._planned.context)
                self.has_chat_template = bool(TokenizerSettings(packed.tokenizer_files()).template)
            self._stamp, self._damage = stamp, None
        if self._damage:
            raise ModelError(self._damage)
        assert self.need
        return self.need

    def load(self, allotment: Footprint) -> None:
        options = replace(self._planned, allotment=allotment.ram, quiet=True)
        try:
            self.start(
                LoadedModel(PackedFile(self.path, check=False), options, self._processor.backend())
            )
        except ModelError as error:
            if not isinstance(error.__cause__, OSError):  # which may pass
                self._damage = str(error)
            raise

    def start(self, model: LoadedModel) -> None:
        self._describe(model.packed, model.context)
        self.has_chat_template = model.tokenizer.has_chat_template
        self.need = self.need or Footprint(model.ram.allotment)
        self.running = Service(model, self.settings, self.name, self.metrics, self._processor.turns)

    def unload(self) -> None:
        model = self.running and weakref.ref(self.running.model)
        self.close()
        deadline = time.monotonic() + _LINGERING
        gc.collect()
        while model and model() and time.monotonic() < deadline:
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

    def measure(self) -> Footprint:
        need = Footprint(self._files.ram_bytes)
        if not self._room.holds([need]):
            raise InputError(
                f"{self.name} needs {need.ram / GIB:.2f} GiB, and the RAM budget leaves "
                f"{self._room.ram / GIB:.2f} for models"
            )
        self.need = need
        return need

    def load(self, allotment: Footprint) -> None:
        self.running = Encoder(self._files, self.name, self._threads, self.settings)


def _stamp(path: Path) -> tuple[int, ...] | None:
    """It changes whenever the file does. None if there is no file to look at."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
