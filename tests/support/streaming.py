"""For tests of `prepare` from a stand-in for the Hub."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from xxhash import xxh3_64_hexdigest

import hotcold
from benchmarks.common.stand_in_hub import shared_bytes
from hotcold.formats import checksums
from hotcold.formats.packed import PackedFile

WEIGHTS, EMBEDDING, HEAD = "model.safetensors", "model.embed_tokens.weight", "lm_head.weight"


def prepare(source, **options):
    """On about the shortest text that will do, which saves time."""
    with TemporaryDirectory() as folder:
        (text := Path(folder, "text")).write_text(" ".join(map(str, range(180))))
        return hotcold.prepare(source, text=text, threads=1, quiet=True, **options)


def contents(path):
    """All of a packed file but where it came from."""
    packed = PackedFile(path)
    names = set(packed.file.names) - {checksums.LAST}  # which covers the header too
    tensors = {name: xxh3_64_hexdigest(packed.file.array(name).tobytes()) for name in names}
    return tensors, replace(packed.manifest, source="", revision="")


def files_in(*folders):
    return {path for folder in folders for path in folder.rglob("*") if path.is_file()}


def spans(folder, part):
    """The bytes of the tensors whose names have this in them."""
    data = (folder / WEIGHTS).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    found = (e["data_offsets"] for name, e in json.loads(data[8:start]).items() if part in name)
    return {WEIGHTS: [range(start + first, start + end) for first, end in found]}


def size_of(some):
    return sum(map(len, some[WEIGHTS]))


def touching(some):
    return lambda request: (
        request.kind == "file" and shared_bytes({request.file: [request.asked]}, some)
    )
