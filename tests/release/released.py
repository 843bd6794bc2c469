"""The files that release 0.1.0 wrote, and the input that their recorded logits belong to."""

import ctypes
import ctypes.util
import hashlib
import json
import lzma
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "0.1.0"
OWNER = "hotcold-tests"  # each file's source is OWNER/NAME, a Hub id that does not exist
TOKENS = [1, 72, 201, 17, 99, 140, 33, 250, 8, 64, 181, 45, 222, 120, 7, 158]
PROMPT_LENGTH = 4
GPU_TOKENS = TOKENS[:3]  # the emulated device is slow


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def unpack(name, path):
    """The files are kept compressed, since much of a tiny one is padding."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.decompress((FOLDER / f"{name}.xz").read_bytes()))
    return path


def digest(values):
    return hashlib.sha256(np.ascontiguousarray(values, "<f4").tobytes()).hexdigest()[:16]


def excerpt(logits):
    """Every position, and 16 tokens from all over the vocabulary."""
    return logits[:, np.linspace(0, logits.shape[1] - 1, 16).astype(int)]


def rotation_digest(angles):
    """Of the C library's cosines and sines, whose last bit no standard fixes."""
    libm, values = ctypes.CDLL(ctypes.util.find_library("m")), []
    for function in (libm.cosf, libm.sinf):
        function.argtypes, function.restype = [ctypes.c_float], ctypes.c_float
        values += map(function, angles.tolist())
    return digest(values)
