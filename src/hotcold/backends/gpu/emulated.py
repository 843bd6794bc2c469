"""A GPU made of host memory and Triton's interpreter. It refuses what a real one would not do.

It has its own copy of everything and counts its bytes. Work is queued, and runs only when the
host waits, so host code that reads a result too early, or reuses a buffer too soon, goes wrong.
"""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hotcold.backends.gpu import DeviceError, OutOfMemory
from hotcold.backends.gpu.device import Action, Device, Tiles
from hotcold.backends.gpu.interpreting import interpret, interpreting

_FREE = 1 << 30
_NODE = 10 << 10  # bytes that its driver holds for a graph, and for each operation in it
_READS = ("numpy", "__array__", "tolist", "item", "__bool__", "__int__", "__float__", "nonzero")


class _Copy(NamedTuple):
    """The fence of a copy beside the queue."""

    begins: int  # after this fence of the queue
    finish: Action


class EmulatedDevice(Device):
    kind = name = "emulated"
    place, total_bytes = torch.device("cpu"), _FREE
    # Large, since the interpreter's time goes by programs.
    tiles = Tiles(
        (512, 128), (256, 256, 256), (256, 256), (512, 128), 512, 256, (256, 1 << 15), 512, 2
    )

    def __init__(self) -> None:
        super().__init__()
        self.copied_in = 0  # bytes from pinned memory
        self.replays = 0
        self._sizes: dict[int, int] = {}  # of its allocations, by address
        self._pinned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._budget, self._held, self._peak, self._pool = _FREE, 0, 0, 0
        self._before = self._step_peak = self._depth = 0
        self._queue: deque[Action] = deque()
        self._done = 0  # pieces of work that have run
        self._wipes: defaultdict[int, list[Action]] = defaultdict(list)  # by the fence before them
        self._graph: list[Action] | None = None
        self._graph_bytes: weakref.WeakKeyDictionary[Action, int] = weakref.WeakKeyDictionary()

    def free_bytes(self) -> int:
        return _FREE - self._held

    def start_counting(self, budget: int) -> None:
        self._before = self._peak = self._held
        self._budget, self._pool = self._held + budget, 0

    def peak_bytes(self) -> int:
        return self._peak - self._before

    def driver_bytes(self) -> int:
        return sum(self._graph_bytes.values())

    def free_graph_pool(self) -> None:
        self._pool = 0

    def _pin(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, np.ndarray]:
        with _unwatched():
            tensor = torch.zeros(shape, dtype=dtype)
            self._pinned[_address(tensor)] = tensor.untyped_storage()
            return tensor, tensor.numpy()

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: int) -> None:
        with _unwatched():
            self._check(kernel.__name__, args)
            self._enqueue(partial(interpret, kernel, grid, *_aliases(args), **options))

    def fence(self) -> int:
        self._check_not_capturing()
        return self._done + len(self._queue)

    def copy_ahead(self, target: Tensor, pinned: Tensor, after: int | None) -> _Copy:
        """The target is wiped as early as a real copy could begin, and the source is read as late
        as one could end. So whoever reuses either of them too soon gets wrong results."""
        self._check_not_capturing()
        with _unwatched():
            self._check("a copy", [target])
            if _address(pinned) not in self._pinned:
                raise DeviceError("a copy in the background needs pinned memory")
            target, begins = _aliases(target), after or 0
            if begins <= self._done:
                target.zero_()
            else:
                self._wipes[begins].append(target.zero_)
            self.copied_in += pinned.nbytes
        copy = _Copy(begins, cache(partial(target.copy_, pinned)))  # which runs only once
        self._queue.append(copy.finish)
        return copy

    def wait_for(self, fence: int | _Copy) -> None:
        self._check_not_capturing()
        if isinstance(fence, _Copy):
            self.wait_for(fence.begins)
            with _unwatched():
                fence.finish()
            return
        launches = any(getattr(work, "func", None) is interpret for work in self._queue)
        with _unwatched(), interpreting() if launches else nullcontext():
            while self._done < fence:
                self._done += 1
                self._queue.popleft()()
                for wipe in self._wipes.pop(self._done, ()):
                    wipe()

    @contextmanager
    def _selected(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._depth:
                self._step_peak = self._held
                stack.enter_context(_NoReads())
                stack.enter_context(_Operations(self._operate))
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    def _copy(self, tensor: Tensor, array: np.ndarray, to_device: bool) -> None:
        self.synchronise()
        with _unwatched():
            self._check("a copy", [tensor])
            np.copyto(*((tensor.numpy(), array) if to_device else (array, tensor.numpy())))

    def _operate(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Queues a PyTorch operation. A result holds garbage until it has run."""
        if operation.is_view or operation is torch.ops.aten._unsafe_view.default:
            return operation(*args, **kwargs)
        if operation is torch.ops.aten.copy_.default and len(args) > 2:  # in the background
            self._check(operation, [t for t in args[:2] if _address(t) not in self._pinned])
            if _address(args[1]) in self._pinned:
                self.copied_in += args[1].nbytes
        else:
            self._check(operation, _pytree.tree_leaves((args, kwargs)))
        later, options = _aliases((args, kwargs))
        if operation._schema.is_mutable:
            self._enqueue(partial(operation, *later, **options))
            return kwargs.get("out", args[0])
        # The inputs may not be there yet, so the results' shapes come from a run on zeros.
        zeros = _pytree.tree_map_only(Tensor, torch.zeros_like, args)
        results = _pytree.tree_map_only(Tensor, self._allocate, operation(*zeros, **kwargs))
        targets = _aliases(_pytree.tree_leaves(results))

        def run() -> None:
            values = _pytree.tree_leaves(operation(*later, **options))
            for target, value in zip(targets, values, strict=True):
                target.copy_(value)

        if "empty" not in operation.__name__:
            self._enqueue(run)
        return results

    def _allocate(self, like: Tensor) -> Tensor:
        # Queued work keeps the memory itself alive, so the count follows a second tensor on it.
        memory = np.full(max(like.nbytes, 8), 255, np.uint8)  # NaN as a float
        storage = torch.from_numpy(memory).untyped_storage()
        tensor = like.new_empty(0).set_(storage, 0, like.shape, torch.empty_like(like).stride())
        storage.memory = memory  # type: ignore[attr-defined]
        size = 0 if self._graph is not None else like.nbytes  # a graph's are in the pool
        self._sizes[_address(tensor)] = size
        weakref.finalize(storage, self._release, weakref.ref(self), _address(tensor))
        self._held += size
        self._step_peak = max(self._step_peak, self._held)
        self._peak = max(self._peak, self._held + self._pool)
        if self._held + self._pool > self._budget:
            raise OutOfMemory(f"the emulated GPU is out of memory at {self._budget} bytes")
        return tensor

    @staticmethod
    def _release(owner: "weakref.ref[EmulatedDevice]", address: int) -> None:
        if device := owner():
            device._held -= device._sizes.pop(address)

    def _check(self, operation: object, args: Sequence[object]) -> None:
        for arg in args:
            foreign = isinstance(arg, Tensor) and _address(arg) not in self._sizes
            if foreign or isinstance(arg, np.ndarray):
                raise DeviceError(f"a host array reached {operation} on the GPU")

    def _check_not_capturing(self) -> None:
        if self._graph is not None:
            raise DeviceError("the host waited for the GPU while a graph was being captured")

    def _enqueue(self, action: Action) -> None:
        (self._queue if self._graph is None else self._graph).append(action)

    def _begin_graph(self) -> None:
        # Graphs keep for good as much as the eager run before them needed for a while.
        if self._program is None:
            self._pool = max(self._pool, self._step_peak - self._held)
        self._graph = []

    def _end_graph(self) -> Action:
        graph, self._graph = self._graph or [], None

        def replay() -> None:
            self.replays += 1
            self._queue += graph

        self._graph_bytes[replay] = _NODE * (1 + len(graph))
        return replay

    def _abandon_graph(self) -> None:
        self._graph = None


class _Operations(TorchDispatchMode):
    def __init__(self, operate: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operate = operate

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and loading the compiler takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._operate(func, args, kwargs or {})


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _READS:
            raise DeviceError(f"the host read a GPU array in place, through {func.__name__}")
        return func(*args, **kwargs or {})


@contextmanager
def _unwatched() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _aliases(tree: Any) -> Any:
    """The same memory under tensors that the count of bytes does not follow."""

    def alias(tensor: Tensor) -> Tensor:
        if (memory := getattr(tensor.untyped_storage(), "memory", None)) is None:
            return tensor
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(torch.from_numpy(memory).untyped_storage(), *layout)

    return _pytree.tree_map_only(Tensor, alias, tree)
