"""Weights in 8-bit floats. Each has a scale for its whole matrix, for its row or for its block."""

import math

import numpy as np

from hotcold.errors import ModelError
from hotcold.sources import files
from hotcold.sources.ranges import AnyArray
from hotcold.sources.settings import Settings

TYPES = ("float8_e4m3fn", "float8_e5m2")
# Added to a weight's name. Despite its name, the first multiplies the weights as the second does.
SCALE_SUFFIXES = ("_scale_inv", "_scale")
# Scales for rounding activations and the KV cache to 8 bits, which we keep in more.
OTHER_SCALES = r"[._](activation_scale|input_scale|input_scale_ub)$|\.(q|k|v|kv|prob)_scale$"

Block = tuple[int, int]  # the rows and columns that share a scale


def read_block(settings: Settings) -> Block | None:
    """The size of blocks, if config.json gives one. Refuses any other quantization than FP8."""
    if settings.values.get("quantization"):  # MLX's key
        raise _quantized(settings, "quantization")
    method = settings.section("quantization_config")
    if not method.values:
        return None
    name = method.text("quant_method", "")
    if (settings.text("model_type"), name) == ("gpt_oss", "mxfp4"):  # which it was trained in
        return None
    if name in ("fp8", "fbgemm_fp8") and method.text("expert_dtype", "fp8") == "fp8":
        return _block(method, "weight_block_size")
    if name == "modelopt" and method.text("quant_algo", "") == "FP8":
        return None
    if name == "compressed-tensors" and _is_plain_fp8(method):
        blocks = {_block(weights, "block_structure") for weights in _groups(method)} - {None}
        if len(blocks) > 1:
            raise method.unsupported("config_groups", "one size of blocks")
        return blocks.pop() if blocks else None
    named = f" {name[:40]!r}" if name else ""
    raise _quantized(settings, f"quantization_config{named}")


def _quantized(settings: Settings, key: str) -> ModelError:
    return ModelError(
        f"{settings.where}: {key} says that the weights are already quantized: {files.UNQUANTIZED}"
    )


def _block(settings: Settings, key: str) -> Block | None:
    sizes = settings.several(key, int)
    if not sizes:
        return None
    if len(sizes) != 2 or not all(0 < size < 2**31 for size in sizes):
        raise settings.unsupported(key, "a number of rows and of columns")
    return sizes[0], sizes[1]


def _groups(method: Settings) -> list[Settings]:
    """How compressed-tensors stores the weights of each group of modules."""
    groups = method.section("config_groups")
    found = (groups.section(name).section("weights") for name in groups.values)
    return [weights for weights in found if weights.values]


def _is_plain_fp8(method: Settings) -> bool:
    """compressed-tensors also has integers and microscaling, and may rotate or prune weights."""
    if method.values.get("transform_config"):
        return False
    if method.section("sparsity_config").text("format", "dense") != "dense":
        return False
    if not (groups := _groups(method)):
        return "kv_cache_scheme" in method  # the weights are then as they were
    return all(
        (weights.text("type", "int"), weights.count("num_bits", 8)) == ("float", 8)
        and weights.text("strategy", "tensor") in ("tensor", "channel", "block")
        for weights in groups
    )


def grid_shape(scales: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """That of the scales with an axis for each of the weights', or None if they have another form.

    Weights are a matrix, or a matrix for each expert.
    """
    experts, size = shape[:-2], math.prod(scales)
    if size == 1:
        return (*experts, 1, 1)
    if not size or len(scales) > len(shape) or scales[: len(experts)] != experts:
        return None
    return scales + (1,) * (len(shape) - len(scales))


def grid_of(scales: AnyArray, shape: tuple[int, ...], expert: int | None) -> np.ndarray:
    """(down, across) float32: the scales of one matrix, once they are found to fit."""
    grid = grid_shape(scales.shape, shape)
    assert grid
    own = scales if expert is None or scales.size == 1 else scales[expert]
    return np.asarray(own, np.float32).reshape(grid[-2:])


def fitting_block(
    shape: tuple[int, ...], grid: tuple[int, ...], stated: Block | None
) -> Block | None:
    """The block that cuts a matrix into this grid. Only a stated one may overhang the matrix."""
    (rows, columns), (down, across) = shape[-2:], grid[-2:]
    if stated and (-(-rows // stated[0]), -(-columns // stated[1])) == (down, across):
        return stated
    if rows % down or columns % across:
        return None
    return rows // down, columns // across


def decode(
    weights: np.ndarray, numbers: np.ndarray, grid: np.ndarray, block: Block, out: np.ndarray
) -> None:
    """Writes the rows of a matrix that have these numbers into `out`, which is float32."""
    values = np.arange(256, dtype=np.uint8).view(weights.dtype).astype(np.float32)
    np.take(values, weights.view(np.uint8), out=out, mode="clip")  # faster than a cast
    widths = np.bincount(np.arange(out.shape[1]) // block[1])  # the last block may be narrower
    with np.errstate(all="ignore"):  # the caller looks for NaN and infinity
        out *= np.repeat(grid[numbers // block[0]], widths, axis=1)
