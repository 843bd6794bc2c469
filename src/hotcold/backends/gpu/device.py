"""What a real GPU and the emulated one have in common: counted memory, and recorded steps."""

import gc
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from hotcold.backends.gpu import MOST_PARTS, PARTIAL_SUMS, DeviceError, OutOfMemory, aligned

Action = Callable[[], object]
AXPY_THREADS, AXPY_REGISTERS = 128, 168  # in a program, and in a thread

_TYPES = {
    "uint8": torch.uint8,
    "int32": torch.int32,
    "float16": torch.float16,
    "float32": torch.float32,
}
# Only PyTorch's allocator has an error class for a lack of memory. Others raise a RuntimeError.
_NO_MEMORY = (
    "Triton Error [CUDA]: out of memory",  # loading or launching a kernel
    "CUDA error: out of memory",  # PyTorch's own kernels, pinned memory and graphs
    "CUDA driver error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
)


def _lacks_memory(error: RuntimeError) -> bool:
    said = any(text in str(error) for text in _NO_MEMORY)
    return said or isinstance(error, torch.OutOfMemoryError)


class Tiles(NamedTuple):
    """The (rows, pairs) that one program of each kernel takes at a time."""

    dot: tuple[int, int] = (4, 512)
    axpy: tuple[int, int, int] = (32, 128, 16)  # and the rows across which its threads lie
    matmul: tuple[int, int] = (32, 32)
    dot_many: tuple[int, int] = (32, 32)
    vector: int = 1024  # values at a time, in kernels that go along a token's vector
    tokens: int = 64  # the most that share a tile of rows
    scores: tuple[int, int] = (32, 2048)  # attention's queries, and the cells of its keys
    combine: int = 32
    programs: int = 1024  # that the card holds at once

    def batch(self, tokens: int) -> int:
        """Two sizes of tile, so that few variants are compiled."""
        return self.tokens if tokens > 32 else min(self.tokens, 16)


def tiles_for(capability: tuple[int, int], processors: int) -> Tiles:
    """A processor's registers hold three programs of `axpy`. Below 8.0 Triton uses no tensor cores,
    and larger tiles would spill."""
    tiles = Tiles(programs=3 * processors)
    if capability >= (8, 0):
        return tiles
    return tiles._replace(matmul=(16, 32), dot_many=(32, 16), tokens=16, scores=(16, 512))


class Arena:
    """One allocation that many arrays share, so that the allocator's rounding wastes nothing."""

    def __init__(self, device: "Device", memory: Tensor) -> None:
        self.device, self._memory, self.used = device, memory, 0

    @property
    def size(self) -> int:
        return len(self._memory)

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.used + size > self.size:
            raise DeviceError(f"the model needs more than the {self.size} bytes counted for it")
        start, self.used = self.used, self.used + aligned(size)
        return self._memory[start : start + size].view(dtype).view(*shape)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return self.empty(shape, dtype).zero_()

    def load(self, array: np.ndarray) -> Tensor:
        return self.device.upload(array, self.empty(array.shape, _TYPES[array.dtype.name]))


class Device(ABC):
    """All of its work happens inside `working()`, in order."""

    kind: str
    name: str
    total_bytes: int
    place: torch.device
    tiles = Tiles()
    graph_room = 128 << 20  # bytes that the driver may hold for recorded steps
    overhead = 0  # bytes of a budget that go to that room, and to the allocator

    def __init__(self) -> None:
        self.uploaded = 0  # bytes of weights that have crossed the bus
        self.graph_peak = 0  # the most bytes that recorded steps have kept
        self.decoding = False
        self._lock = threading.RLock()
        self._program: list[Action] | None = None

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._lock, self._selected():
            try:
                yield
            except OutOfResources as error:
                message = f"the GPU has too little {error.name} for a kernel: use --device cpu"
                raise OutOfMemory(message) from error
            except RuntimeError as error:
                if not _lacks_memory(error):
                    raise
                raise OutOfMemory("the GPU is out of memory: lower --vram-budget") from error

    def parts(self, programs: int, items: int, most: int) -> int:
        """How many ways to split each item's sums, in a grid that has `programs` already. The card
        is filled once: a few programs more would make a second wave that is nearly empty."""
        return max(1, min(self.tiles.programs // programs, PARTIAL_SUMS // items, MOST_PARTS, most))

    def arena(self, size: int) -> Arena:
        return Arena(self, self.empty([size], torch.uint8))

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, np.ndarray]:
        """Two views of host memory that the device copies to and from in the background."""
        try:
            return self._pin(shape, dtype)
        except RuntimeError as error:
            if not _lacks_memory(error):
                raise
            # CUDA's words are the same as for VRAM, but a smaller VRAM budget would not help.
            mib = math.ceil(math.prod(shape) * dtype.itemsize / 2**20)
            raise DeviceError(f"the host has too little RAM to pin {mib} MiB for it") from error

    def upload(self, array: np.ndarray, to: Tensor | None = None) -> Tensor:
        """Weights, from ordinary memory. The array may change as soon as this returns."""
        if self.decoding:
            raise DeviceError("a weight crossed the bus in decode")
        self.uploaded += array.nbytes
        to = self.empty(array.shape, _TYPES[array.dtype.name]) if to is None else to
        # PyTorch warns of a mapped file's read-only arrays.
        self._copy(to, np.require(array, requirements=["C", "W"]), to_device=True)
        return to

    def download(self, tensor: Tensor) -> np.ndarray:
        array = np.empty(tensor.shape, str(tensor.dtype).removeprefix("torch."))
        self._copy(tensor, array, to_device=False)
        return array

    def on_host(self, action: Action) -> None:
        """Runs host code at this point of a step: now, or on each replay of what is recorded."""
        if self._program is None:
            action()
        else:
            self._program += [self._end_graph(), action]
            self._begin_graph()

    def record(self, step: Action) -> list[Action]:
        """A step as graphs, with its host code between them. Nothing runs yet.

        It must just have run eagerly on this thread, so that nothing in it compiles or starts up.
        """
        collecting = gc.isenabled()
        gc.disable()  # freeing another graph would spoil the capture
        program: list[Action] = []
        try:
            self._begin_graph()
            self._program = program
            step()
            program.append(self._end_graph())
        except BaseException:
            self._abandon_graph()
            raise
        finally:
            self._program = None
            if collecting:
                gc.enable()
        return program

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def start_counting(self, budget: int) -> None:
        """Frees what is cached, and measures `peak_bytes` from here."""

    @abstractmethod
    def peak_bytes(self) -> int: ...

    @abstractmethod
    def driver_bytes(self) -> int:
        """The VRAM in use that holds none of our arrays. Only its changes mean anything."""

    @abstractmethod
    def free_graph_pool(self) -> None:
        """Gives back the memory of the graphs' intermediate values, once no graph is left."""

    @abstractmethod
    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: int) -> None: ...

    @abstractmethod
    def fence(self) -> Any:
        """Notes how far the queue of work has come."""

    @abstractmethod
    def wait_for(self, fence: Any) -> None:
        """Until the work before it is done."""

    @abstractmethod
    def copy_ahead(self, target: Tensor, pinned: Tensor, after: Any) -> Any:
        """Copies beside the queue of work, as soon as any fence `after` has passed.
        Work that is queued from now on waits for the copy. Returns a fence for the copy alone."""

    def synchronise(self) -> None:
        self.wait_for(self.fence())

    @abstractmethod
    def _selected(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def _pin(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, np.ndarray]: ...

    @abstractmethod
    def _copy(self, tensor: Tensor, array: np.ndarray, to_device: bool) -> None: ...

    @abstractmethod
    def _begin_graph(self) -> None: ...

    @abstractmethod
    def _end_graph(self) -> Action: ...

    @abstractmethod
    def _abandon_graph(self) -> None: ...
