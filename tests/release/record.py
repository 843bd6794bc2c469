"""Writes the folder 399ba7e: packed files of version 2, their logits, a profile and a history.

It runs only on that release, since the point is that what it wrote does not change. It was run so,
where RELEASE is a checkout of commit 399ba7e with hotcold installed in its .venv:

    PYTHONPATH=tests/support .venv/bin/python tests/release/checkpoints.py CHECKPOINTS
    RELEASE/.venv/bin/python tests/release/record.py CHECKPOINTS

The folder 0.1.0 has files of version 1, which release 0.1.0 wrote with the record.py that is in
commit 399ba7e. Their logits are recorded here too: that commit gives them bit for bit.
"""

import json
import lzma
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from released import HISTORY, OWNER, PROFILED_TOKENS, PROMPT_LENGTH, TOKENS, Release, excerpt

import hotcold
from hotcold import api
from hotcold.cli import chat
from hotcold.formats import profile
from hotcold.formats.packed import PackedFile

FOLDER = Path(__file__).parent / "399ba7e"
# The settings of `prepare`, where they are not the default.
SETTINGS = {
    "gemma2": {"weights": "q8"},
    "gemma3": {"weights": "q4"},
    "longrope": {"bits": 5},
    "parallel": {"weights": "f16"},
    "fatrelu": {"hot_weights": "f16"},
    "nope": {"effort": "full"},
}


def pack(folder):
    """Into the cache, as if from the Hub, so that the file holds no path of this machine."""
    found = replace(api.locate(folder), name=f"{OWNER}/{folder.name}", revision="0123456789" * 4)
    with patch("hotcold.api.locate", lambda _: found):
        return hotcold.prepare(found.name, threads=1, quiet=True, **SETTINGS.get(folder.name, {}))


def cases_of(name, path):
    manifest = PackedFile(path).manifest
    cases = {"dense": {"sparsity": 0}}
    if manifest.auto_sparsity != 0:
        cases["auto"] = {}
    if manifest.levels:
        cases["sparse"] = {"sparsity": 0.4}
    if name == "longrope":  # whose default context is the short one
        cases["long context"] = {"sparsity": 0, "context": 64}
    return {"in the cache": path.name, "auto": manifest.auto_sparsity, "cases": cases}


def logits_of(name, path, cases):
    """From the whole head. With a sketch, both releases only estimated unlikely tokens' logits."""
    found, outer = {}, PackedFile.outer
    with patch.object(PackedFile, "outer", lambda packed: replace(outer(packed), sketch=None)):
        for case, options in cases.items():
            llm = hotcold.load(path, threads=1, device="cpu", **options)
            found[f"{name}/{case}"] = excerpt(llm.logits(TOKENS, PROMPT_LENGTH))
    return found


def record_version_1(home):
    first = Release("0.1.0")
    for name, file in first.files.items():
        path = first.unpack(name, home / f"{name}.hotcold")
        first.arrays |= logits_of(name, path, file["cases"])
    np.savez_compressed(FOLDER.with_name(first.name) / "arrays.npz", **first.arrays)


def compress(path, name):
    (FOLDER / f"{name}.xz").write_bytes(lzma.compress(path.read_bytes(), preset=9))


def main(checkpoints, home):
    assert not (Path(hotcold.__file__).parent / "system").exists(), "this is not that release"
    os.environ.update(HOTCOLD_HOME=str(home), HOTCOLD_KERNELS="portable")
    paths = {folder.name: pack(folder) for folder in sorted(checkpoints.iterdir())}
    arrays, files = {}, {}
    for name, path in paths.items():
        compress(path, name)
        files[name] = cases_of(name, path)
        arrays |= logits_of(name, path, files[name]["cases"])
    (FOLDER / "files.json").write_text(json.dumps(files, indent=1) + "\n")

    counts = np.random.default_rng(0).integers(0, PROFILED_TOKENS, (2, 160))
    counted = profile.Profile(counts, PROFILED_TOKENS)
    profile.write_profile(home / "profile", PackedFile(paths["fatrelu"]), counted)
    compress(home / "profile", "profile")
    np.savez_compressed(FOLDER / "arrays.npz", counts=counts, **arrays)

    history = chat._history()
    for message in HISTORY:
        history.append_string(message)
    compress(home / "history", "history")
    record_version_1(home)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
