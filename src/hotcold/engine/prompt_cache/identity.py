"""Everything but the tokens that a sequence's state depends on."""

import hashlib
import platform
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from hotcold.backends import _native
from hotcold.formats.checksums import SIZE
from hotcold.loading.loaded import LoadedModel

_PACKAGE = Path(__file__).parents[2]
# The code between a packed file and a stored state.
_ARITHMETIC = ("backends", "engine", "formats", "loading", "model", "parts", "rows", "weights")


def _build() -> str:
    """Two builds may have one version number, so this digests the code itself."""
    sources = (path for name in _ARITHMETIC for path in (_PACKAGE / name).rglob("*.py"))
    digest = xxhash.xxh3_128()
    for path in (Path(_native.__file__), _PACKAGE / "config.py", *sorted(sources)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


BUILD = _build()  # now, since an upgrade may replace those files while this process runs


def identity(model: LoadedModel) -> str:
    """A digest, in hexadecimal."""
    transformer = model.transformer
    facts = (
        BUILD,
        np.__version__,
        platform.libc_ver(),  # whose sines and logarithms the kernels call
        model.packed.file.mapping[-SIZE:],  # the checksum of all its weights
        model.config,  # as its context has changed it
        model.backend.kernels,
        model.backend.kv_cache,
        transformer.setting,
        transformer.sparse_tokens,
        model.keep_replies,
        model.device,
        *_placement(model),
    )
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()


def _placement(model: LoadedModel) -> Iterator[object]:
    if model.device == "cpu":
        return
    import torch  # only a GPU needs these
    import triton

    from hotcold.model.gpu.placed import PlacedTransformer

    assert isinstance(placed := model.transformer, PlacedTransformer)
    yield placed.device.name, torch.__version__, triton.__version__
    yield placed.placement.stream_from, sorted(placed.placement.movable_ffns.items())
    yield from ((layer.on_gpu, layer.hot.tobytes()) for layer in placed.placement.layers)
