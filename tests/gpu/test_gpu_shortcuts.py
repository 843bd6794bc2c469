"""The emulated GPU's shortcuts give what Triton's own interpreter gives."""

import operator
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import triton.language as tl

from hotcold.backends.gpu import interpreting
from hotcold.backends.gpu.shortcuts import tensor_of

NAMES = "add sub mul lt le gt ge eq and_ or_ xor lshift rshift mod floordiv"
TYPES = {tl.int32: np.int32, tl.int64: np.int64, tl.float32: np.float32, tl.uint8: np.uint8}
MEMORY = np.arange(16, dtype=np.float32)


def results():
    column, row = np.array([[-7], [5]]), np.array([[3, 2, 9, 1]])
    tensors = [tensor_of(column.astype(kind), scalar) for scalar, kind in TYPES.items()]
    others = [tensor_of(row.astype(kind), scalar) for scalar, kind in TYPES.items()]
    scalar, flags = tensor_of(np.array([2], np.int32), tl.int32, False), tensors[0] < others[0]
    start = np.array([MEMORY[7:].ctypes.data], np.uint64)
    pointer = tensor_of(start, tl.pointer_type(tl.float32), False)
    yield from (tl.load(pointer + scalar), tl.load(pointer + tensors[0], tensors[0] < 0, 3))
    yield from (flags & flags, flags.to(tl.int32), flags[:, None, :], 3 - tensors[0], 2 * others[2])
    for first in [*tensors, scalar]:
        yield from (first.to(kind) for kind in (*TYPES, tl.float16))
        for second in [*others, scalar, 3, tl.constexpr(2), 1.5]:
            yield tl.where(flags, first, second)
            for name in NAMES.split():
                try:
                    yield getattr(operator, name)(first, second)
                except (TypeError, ValueError, tl.semantic.IncompatibleTypeErrorImpl):
                    yield None


def test_types_values_and_refusals_are_tritons():
    found = []
    for context in (nullcontext(), patch.object(interpreting, "shortcuts", tuple)):
        with context, interpreting.interpreting():
            found.append(
                [None if t is None else (t.type.name, t.handle.data.tobytes()) for t in results()]
            )
    assert found[0] == found[1] and found[0].count(None) < len(found[0]) / 2
