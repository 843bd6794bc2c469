"""The commonest operations of Triton's interpreter, straight in NumPy, which is twice as fast.

Each takes only operands whose types need no promotion, and leaves the others to Triton.
`tests/gpu/test_gpu_shortcuts.py` holds them to Triton's results.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_ARITHMETIC: dict[str, Any] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_COMPARISONS: dict[str, Any] = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
}  # fmt: skip
_LOGIC: dict[str, Any] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_OF_INTEGERS: dict[str, Any] = {
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "mod": np.fmod,  # these two round towards zero, as in C
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,
}
_INTEGERS = ("int32", "int64")
_NUMPY = {"int32": np.int32, "int64": np.int64, "fp32": np.float32}
_STORED = _NUMPY | {"uint8": np.uint8, "int8": np.int8, "fp16": np.float16}
_FIELDS: dict[tuple[object, ...], dict[str, object]] = {}  # of tensors, by their type and shape


def shortcuts() -> Iterator[tuple[object, str, object]]:
    """Each one's owner and name, and itself. The interpreter must have patched the language."""
    for operations, kinds in (
        (_ARITHMETIC | _COMPARISONS, (*_INTEGERS, "fp32")),
        (_LOGIC, (*_INTEGERS, "int1")),
        (_OF_INTEGERS, _INTEGERS),
    ):
        for name, function in operations.items():
            yield tl.tensor, f"__{name}__", _operator(name, function, kinds)
    for name, function in _ARITHMETIC.items():
        yield tl.tensor, f"__r{name}__", _reflected(name, function)
    yield tl.tensor, "to", _to(tl.tensor.to)
    yield tl.tensor, "__getitem__", _expand(tl.tensor.__getitem__)
    yield tl, "where", _where(tl.where)
    yield tl, "load", _load(tl.load)


def tensor_of(data: np.ndarray, scalar: Any, block: bool = True) -> Any:
    """The interpreter keeps a scalar as an array of one value."""
    key = scalar.name, block and data.shape
    if key not in _FIELDS:
        kind = tl.block_type(scalar, list(data.shape)) if block else scalar
        _FIELDS[key] = vars(tl.tensor(None, kind))
    tensor, handle = object.__new__(tl.tensor), object.__new__(interpreter.TensorHandle)
    handle.data, handle.dtype, handle.attr = data, scalar, {}
    vars(tensor).update(_FIELDS[key], handle=handle)
    return tensor


def _operator(name: str, function: Callable[..., Any], kinds: tuple[str, ...]) -> Any:
    usual, compares = getattr(tl.tensor, f"__{name}__"), name in _COMPARISONS

    def operate(left: Any, right: Any, **options: object) -> Any:
        scalar, data = left.dtype, left.handle.data
        if moves := name == "add" and type(scalar) is tl.pointer_type:
            values = _values(right, "int64")
        else:
            values = _values(right, scalar.name) if scalar.name in kinds else None
        if values is None:
            return usual(left, right, **options)
        if moves:
            values = values.astype(np.uint64) * max(1, scalar.element_ty.primitive_bitwidth // 8)
        block = bool(left.shape or (type(right) is tl.tensor and right.shape))
        return tensor_of(function(data, values), tl.int1 if compares else scalar, block)

    return operate


def _reflected(name: str, function: Callable[..., Any]) -> Any:
    usual = getattr(tl.tensor, f"__r{name}__")

    def operate(right: Any, left: Any, **options: object) -> Any:
        if type(left) is tl.tensor or (values := _values(left, right.dtype.name)) is None:
            return usual(right, left, **options)
        return tensor_of(function(values, right.handle.data), right.dtype, bool(right.shape))

    return operate


def _to(usual: Callable[..., Any]) -> Any:
    def to(tensor: Any, scalar: Any, **options: object) -> Any:
        plain = type(scalar) is tl.dtype and scalar.name in _STORED and not options
        if not plain or tensor.dtype.name not in (*_STORED, "int1"):
            return usual(tensor, scalar, **options)
        data = tensor.handle.data.astype(_STORED[scalar.name])
        return tensor_of(data, scalar, bool(tensor.shape))

    return to


def _expand(usual: Callable[..., Any]) -> Any:
    def expand(tensor: Any, axes: Any, **options: object) -> Any:
        plain = type(axes) is tuple and all(axis in (None, slice(None)) for axis in axes)
        if not (plain and tensor.shape):
            return usual(tensor, axes, **options)
        return tensor_of(tensor.handle.data[axes], tensor.dtype)

    return expand


def _where(usual: Callable[..., Any]) -> Any:
    def where(condition: Any, first: Any, second: Any, **options: object) -> Any:
        tensors = [each for each in (condition, first, second) if type(each) is tl.tensor]
        if len(tensors) > 1 and tensors[0] is condition and condition.dtype.name == "int1":
            scalar = tensors[1].dtype
            values = [_values(each, scalar.name) for each in (first, second)]
            if all(each is not None for each in values):
                block = any(tensor.shape for tensor in tensors)
                return tensor_of(np.where(condition.handle.data, *values), scalar, block)
        return usual(condition, first, second, **options)

    return where


def _values(operand: Any, kind: str) -> Any:
    """Its array, if an operation between it and one of this kind has that kind. Otherwise None."""
    if type(operand) is tl.constexpr:
        operand = operand.value
    if type(operand) is tl.tensor:
        own = operand.dtype.name
        return operand.handle.data if own == kind or (own, kind) == _INTEGERS else None
    small = type(operand) is int and -(2**31) <= operand < 2**31
    if (small and kind in _NUMPY) or (type(operand) is float and kind == "fp32"):
        return np.array([operand], _NUMPY[kind])
    return None


def _load(usual: Callable[..., Any]) -> Any:
    def load(pointer: Any, mask: Any = None, other: Any = None, **options: object) -> Any:
        scalar, masked = pointer.dtype.element_ty, type(mask) is tl.tensor and type(other) is int
        if options or scalar.name not in _STORED or not (masked or mask is None):
            return usual(pointer, mask, other, **options)
        if masked and mask.shape and mask.shape != pointer.shape:  # which Triton may refuse
            return usual(pointer, mask, other)
        addresses, kind = pointer.handle.data, np.dtype(_STORED[scalar.name])
        flags = np.full(addresses.shape, mask.handle.data if masked else True, bool)
        values = np.full(addresses.shape, other or 0, kind)
        # Small models mask out most of a tile, and Triton's loop is slow even for those.
        read = addresses[flags], flags[flags], values[flags]
        values[flags] = interpreter._interpreter.load(*read, kind)
        return tensor_of(values, scalar, bool(pointer.shape))

    return load
