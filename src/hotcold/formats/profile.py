"""A file of firing counts, gathered while one packed model ran. It holds no text."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import xxhash

from hotcold.errors import InputError, ModelError, StorageError
from hotcold.formats.checksums import SIZE, verify
from hotcold.formats.container import locked, replacing, storing
from hotcold.formats.packed import PackedFile
from hotcold.formats.tensor_writer import TensorWriter
from hotcold.formats.tensorfile import TensorFile
from hotcold.system.paths import check_storable, lexists

VERSION = 1
_FORMAT = "hotcold-profile"

Identity = dict[str, str]  # the metadata that ties a profile to its model


@dataclass(frozen=True, eq=False)
class Profile:
    counts: np.ndarray  # (layers, ffn_units): the tokens for each neuron or expert
    tokens: int

    def __add__(self, other: "Profile") -> "Profile":
        return Profile(self.counts + other.counts, self.tokens + other.tokens)

    def __sub__(self, earlier: "Profile") -> "Profile":
        return Profile(self.counts - earlier.counts, self.tokens - earlier.tokens)

    def at_most(self, tokens: int) -> "Profile":
        """The same shares, with the weight of no more than so many tokens."""
        if self.tokens <= tokens:
            return self
        return Profile(self.counts * (tokens / self.tokens), tokens)


def read_profile(path: Path, packed: PackedFile, identity: Identity | None = None) -> Profile:
    """The counts, as int64, if they are of this packed model. By default that is any file with
    the same neurons in the same order."""
    profile = read_fractions(path, packed, identity)
    return Profile(np.rint(profile.counts).astype(np.int64), profile.tokens)


def read_fractions(path: Path, packed: PackedFile, identity: Identity | None = None) -> Profile:
    """As `read_profile`, but as float64, for counts that fade: rounding would undo that."""
    file = _open(path)
    if (version := file.metadata.get("version")) != str(VERSION):
        raise InputError(f"{path} has profile version {version}; this hotcold reads {VERSION}")
    try:
        verify(file)
        counts, tokens = file.array("counts"), int(file.metadata["tokens"])
    except (ModelError, ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged: record the profile again") from error
    for name, value in (identity or _identity(packed)).items():
        if file.metadata.get(name) != value:
            raise InputError(f"{path} is not a profile of {packed.path}: the {name} differs")
    _check(path, packed, counts, tokens)
    return Profile(counts.astype(np.float64), tokens)


def add_to_profile(path: Path, packed: PackedFile, more: Profile) -> None:
    """To whatever the file holds at this moment, since other processes may add to it too."""
    check_replaceable(path)  # before a lock file appears beside it
    with locked(path):
        if lexists(path):
            more += read_profile(path, packed)
        write_profile(path, packed, more)


def write_profile(
    path: Path, packed: PackedFile, profile: Profile, identity: Identity | None = None
) -> None:
    """The caller holds the path's lock. Counts are stored as float32, like the packed file's:
    exact up to 16 million."""
    tokens = profile.tokens
    counts = np.minimum(profile.counts, tokens)  # one that float32 has rounded up may pass them
    _check(path, packed, counts, tokens)
    metadata = {"format": _FORMAT, "version": str(VERSION), "tokens": str(tokens)}
    metadata |= identity or _identity(packed)
    with replacing(path) as file:
        writer = TensorWriter(file, header_room=len(json.dumps(metadata)) + 512)
        writer.add("counts", counts.astype(np.float32))
        writer.finish(metadata)


def this_file(packed: PackedFile) -> Identity:
    """One that no other packed file has, and for which no weight is read."""
    return {"packed checksum": packed.file.mapping[-SIZE:].hex()}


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


def _identity(packed: PackedFile) -> Identity:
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
