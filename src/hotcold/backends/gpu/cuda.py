"""An NVIDIA GPU. This file holds every call that the emulated device cannot check."""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotcold.backends.gpu import DeviceError
from hotcold.backends.gpu.device import Action, Device, tiles_for

_OLDEST = (7, 5)
_ALLOCATOR = 128 << 20  # bytes: part-filled segments of its two memory pools
_cuda: Any = torch.cuda  # much of it has no annotations
_torch: Any = torch._C


class CudaDevice(Device):
    """The first visible GPU, on a stream of its own: the default stream cannot be captured."""

    kind = "cuda"
    overhead = _ALLOCATOR + Device.graph_room

    def __init__(self) -> None:
        super().__init__()
        if not _cuda.is_available():
            raise DeviceError(f"PyTorch {torch.__version__} finds no usable CUDA GPU")
        self.place = torch.device("cuda", _cuda.current_device())
        self.name = _cuda.get_device_name(self.place)
        self.total_bytes = _cuda.mem_get_info(self.place)[1]
        if (found := _cuda.get_device_capability(self.place)) < _OLDEST:
            raise DeviceError(
                f"{self.name} has compute capability {found[0]}.{found[1]}, below 7.5"
            )
        processors = _cuda.get_device_properties(self.place).multi_processor_count
        self.tiles = tiles_for(found, processors)
        self._stream = _cuda.Stream(self.place)
        self._copies = _cuda.Stream(self.place)
        self._graph: Any = None  # the one being captured
        self._first_graph: Any = None  # keeps alive the memory pool that all of them share
        self._before = 0

    def free_bytes(self) -> int:
        _cuda.empty_cache()
        _torch._host_emptyCache()  # or an earlier model's pinned buffers would count as in use
        return int(_cuda.mem_get_info(self.place)[0])

    def start_counting(self, budget: int) -> None:
        self._first_graph, self.graph_peak = None, 0
        gc.collect()
        _cuda.empty_cache()
        _cuda.reset_peak_memory_stats(self.place)
        self._before = _cuda.memory_reserved(self.place)

    def peak_bytes(self) -> int:
        return int(_cuda.max_memory_reserved(self.place) - self._before) + self.graph_peak

    def driver_bytes(self) -> int:
        free, total = _cuda.mem_get_info(self.place)
        return int(total - free - _cuda.memory_reserved(self.place))

    def free_graph_pool(self) -> None:
        self._first_graph = None
        with suppress(RuntimeError):  # after a failed capture, PyTorch may think it still runs
            _cuda.empty_cache()

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: int) -> None:
        kernel[grid](*args, **options, enable_fp_fusion=True)  # or some releases warn

    def fence(self) -> Any:
        return self._stream.record_event()

    def wait_for(self, fence: Any) -> None:
        fence.synchronize()

    def copy_ahead(self, target: Tensor, pinned: Tensor, after: Any) -> Any:
        if after is not None:
            self._copies.wait_event(after)
        with _cuda.stream(self._copies):
            target.copy_(pinned, non_blocking=True)
        # The allocator gives `target`'s memory only to later work of the stream that it came from.
        # That stream waits here, so `record_stream` is not needed.
        copied = self._copies.record_event()
        self._stream.wait_event(copied)
        return copied

    def _selected(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = _cuda.stream(self._stream)
        return context

    def _pin(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, np.ndarray]:
        tensor = torch.zeros(shape, dtype=dtype, pin_memory=True)
        return tensor, tensor.numpy()

    def _copy(self, tensor: Tensor, array: np.ndarray, to_device: bool) -> None:
        host = torch.from_numpy(array)
        tensor.copy_(host) if to_device else host.copy_(tensor)

    def _begin_graph(self) -> None:
        # Sharing a pool is safe: a step's graphs replay in the order of their capture, and no
        # value in the pool outlives its step.
        pool = None if self._first_graph is None else self._first_graph.pool()
        self._graph = _cuda.CUDAGraph()
        self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")

    def _end_graph(self) -> Action:
        graph, self._graph = self._graph, None
        graph.capture_end()
        if self._first_graph is None:
            self._first_graph = graph
        replay: Action = graph.replay
        return replay

    def _abandon_graph(self) -> None:
        if self._graph is not None:
            with suppress(RuntimeError):  # the first error says more
                self._end_graph()
