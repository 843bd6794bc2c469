"""A file of firing counts, gathered while one packed model ran. It holds no text."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import xxhash

from hotcold.errors import InputError, ModelError, StorageError
from hotcold.formats.checksums import verify
from hotcold.formats.container import locked, replacing, storing
from hotcold.formats.packed import PackedFile
from hotcold.formats.tensor_writer import TensorWriter
from hotcold.formats.tensorfile import TensorFile
from hotcold.system.paths import check_storable, lexists

VERSION = 1
_FORMAT = "hotcold-profile"


@dataclass(frozen=True, eq=False)
class Profile:
    counts: np.ndarray  # (layers, ffn_units): the tokens for each neuron or expert
    tokens: int


def read_profile(path: Path, packed: PackedFile) -> Profile:
    """The counts, as int64, if they are of this packed model."""
    file = _open(path)
    if (version := file.metadata.get("version")) != str(VERSION):
        raise InputError(f"{path} has profile version {version}; this hotcold reads {VERSION}")
    try:
        verify(file)
        counts, tokens = file.array("counts"), int(file.metadata["tokens"])
    except (ModelError, ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged: record the profile again") from error
    for name, value in _identity(packed).items():
        if file.metadata.get(name) != value:
            raise InputError(f"{path} is not a profile of {packed.path}: the {name} differs")
    _check(path, packed, counts, tokens)
    return Profile(np.rint(counts).astype(np.int64), tokens)


def add_to_profile(path: Path, packed: PackedFile, more: Profile) -> None:
    """To whatever the file holds at this moment, since other processes may add to it too.

    Counts are stored as float32, like the packed file's: exact up to 16 million.
    """
    check_replaceable(path)  # before a lock file appears beside it
    with locked(path):
        counts, tokens = more.counts, more.tokens
        if lexists(path):
            earlier = read_profile(path, packed)
            counts, tokens = earlier.counts + counts, earlier.tokens + tokens
        counts = np.minimum(counts, tokens)  # one that float32 has rounded up may pass the tokens
        _check(path, packed, counts, tokens)
        metadata = {"format": _FORMAT, "version": str(VERSION), "tokens": str(tokens)}
        metadata |= _identity(packed)
        with replacing(path) as file:
            writer = TensorWriter(file, header_room=len(json.dumps(metadata)) + 512)
            writer.add("counts", counts.astype(np.float32))
            writer.finish(metadata)


def check_replaceable(path: Path) -> None:
    """Raises if something other than a profile is at `path`, or none could be."""
    with storing(path):
        check_storable(path)
    if lexists(path):
        try:
            _open(path)
        except InputError as error:
            raise StorageError(f"{path} exists and is not a profile: choose a new name") from error


def _open(path: Path) -> TensorFile:
    try:
        file = TensorFile(path)
    except ModelError as error:
        raise InputError(str(error)) from error
    if file.metadata.get("format") != _FORMAT:
        raise InputError(f"{path} is not a profile of firing counts")
    return file


def _identity(packed: PackedFile) -> dict[str, str]:
    # `prepare` sorts the neurons, and another release of it may sort them otherwise.
    order = xxhash.xxh3_64()
    for layer in packed.layers():
        down = layer.experts.each[0].down if layer.experts else layer.sites.get("down")
        if down is None:  # a layer without neurons
            continue
        for vector in (down.order, down.rows.row_scales, layer.counts):
            order.update(b"" if vector is None else vector.tobytes())
    return {
        "source": packed.manifest.source,
        "revision": packed.manifest.revision,
        "recipe": json.dumps(asdict(packed.manifest.recipe), sort_keys=True),
        "neuron order": order.hexdigest(),
    }


def _check(path: Path, packed: PackedFile, counts: np.ndarray, tokens: int) -> None:
    shape = packed.config.layers, packed.config.ffn_units
    if counts.shape != shape:
        raise InputError(f"{path}: the counts have the shape {counts.shape}, not {shape}")
    most = np.float32(min(tokens, 2**62))
    if not (counts.min(initial=0) >= 0 and np.float32(counts.max(initial=0)) <= most):
        raise InputError(f"{path}: counts must lie between 0 and the {tokens} tokens")
