"""Runs kernels in Triton's interpreter, with what it lacks, and faster than it does by itself."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from hotcold.backends.gpu.kernels import dots, rotated
from hotcold.backends.gpu.shortcuts import shortcuts, tensor_of

_INTERPRETING = threading.Lock()  # the interpreter patches Triton's modules while it runs
_NUMPY_TYPES: dict[str, Any] = {}
_TENSOR_FIELDS: dict[str, dict[str, object]] = {}


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


def interpret(kernel: Any, grid: tuple[int, ...], *args: object, **options: int) -> None:
    _interpreted(kernel.fn)[grid](*args, **{k: v for k, v in options.items() if k.isupper()})


def _permute(*operands: Any) -> Any:
    """PTX's `prmt`, which the interpreter lacks. Its two words are constants, or its selectors."""
    first, second, selectors = (
        o.handle.data if isinstance(o, tl.tensor) else np.array(int(o), np.int32) for o in operands
    )
    if first.size == second.size == 1:
        return tensor_of(_table(first.item(), second.item()).take(selectors & 0xFFFF), tl.int32)
    return tensor_of(_selected(first, second, selectors), tl.int32)


@cache
def _table(first: int, second: int) -> np.ndarray:
    """The result for every selector."""
    selectors = np.arange(1 << 16, dtype=np.int32)
    return _selected(np.array(first, np.int32), np.array(second, np.int32), selectors)


def _selected(first: np.ndarray, second: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    pool = np.stack(np.broadcast_arrays(first, second), -1).view(np.int8)
    nibbles = selectors[..., None] >> np.arange(0, 16, 4, dtype=np.int32) & 15
    chosen: np.ndarray = np.concatenate([pool, pool >> 7], -1).take(nibbles, -1)
    return chosen.view(np.int32)[..., 0]


def _numpy_type(kind: Any, look_up: Any = interpreter._get_np_dtype) -> Any:
    if kind.name not in _NUMPY_TYPES:
        _NUMPY_TYPES[kind.name] = look_up(kind)
    return _NUMPY_TYPES[kind.name]


def _new_tensor(tensor: Any, handle: Any, kind: Any, make: Any = tl.tensor.__init__) -> None:
    """What follows from a tensor's type is worked out once, and not for every operation."""
    if kind.name not in _TENSOR_FIELDS:
        make(tensor, None, kind)
        _TENSOR_FIELDS[kind.name] = dict(vars(tensor))
    vars(tensor).update(_TENSOR_FIELDS[kind.name], handle=handle)


def _broadcast(*pair: Any) -> tuple[Any, ...]:
    """Of an operation's two operands. Triton's own takes a third of the interpreter's time."""
    if not any(tensor.type.is_block() for tensor in pair):
        return pair
    shape = np.broadcast(*(tensor.handle.data for tensor in pair)).shape
    return tuple(
        tensor
        if tensor.type.is_block() and tensor.handle.data.shape == shape
        else tensor_of(np.full(shape, tensor.handle.data), tensor.dtype)
        for tensor in pair
    )


@contextmanager
def interpreting() -> Iterator[None]:
    """What TRITON_INTERPRET does, but only for a while, so that the process can also compile."""

    def call(function: Any, *args: object, **kwargs: object) -> Any:
        if function is rotated.permute:
            return _permute(*args)
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    def splat(shape: Any, scalar: Any) -> Any:
        # The interpreter gives a comparison its operands' type, and would spread it as that.
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return type(builder).create_splat(builder, shape, scalar)

    builder, semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
    unchecked = replace(builder.options, sanitize_overflow=False)  # checks that nothing reports
    with _INTERPRETING, ExitStack() as stack, np.errstate(all="ignore"):
        for function in (tl.sum, dots.dot):  # one sees `tl.core`, the other `tl`
            stack.callback(interpreter._patch_lang(function.fn).restore)
        stack.enter_context(patch.object(JITFunction, "__call__", call))
        stack.enter_context(patch.object(builder, "options", unchecked))
        stack.enter_context(patch.object(builder, "create_splat", splat))
        stack.enter_context(patch.object(semantic, "broadcast_impl_value", _broadcast))
        stack.enter_context(patch.object(tl.tensor, "__init__", _new_tensor))
        for owner, name, shortcut in shortcuts():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, shortcut)
        # Triton builds a dict of all types for each look-up.
        stack.enter_context(patch.object(interpreter, "_get_np_dtype", _numpy_type))
        done = interpreter._LangPatchScope()  # patching again for each launch is slow
        stack.enter_context(patch.object(interpreter, "_patch_lang", lambda function: done))
        yield
