"""Writes the folder 0.1.0: tiny packed files of random weights, their logits, and the surface.

It must run on release 0.1.0 (commit f79f71b) with that release's `test` extra, and never on later
code: the point is that what it wrote does not change.

    git worktree add ../release f79f71b && make -C ../release .venv/test
    ../release/.venv/bin/python tests/release/record.py ../release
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
import surface
from released import (
    FOLDER,
    GPU_TOKENS,
    OWNER,
    PROMPT_LENGTH,
    TOKENS,
    digest,
    excerpt,
    rotation_digest,
)

import hotcold
from hotcold.formats.packed import PackedFile
from hotcold.formats.profile import Profile, write_profile
from hotcold.sources.source import locate

SIZES = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}
PROFILED_TOKENS = 1000


def sources(work):
    """Each file's source, with the settings of `prepare`. The helpers are the release's tests'."""
    import families
    import gguf_files
    import planted
    import tiny

    llama = tiny.save_llama(work / "llama", **SIZES)
    padded = SIZES | {"intermediate_size": 80, "num_hidden_layers": 1, "tie_word_embeddings": False}
    untied = tiny.save_llama(work / "untied", **padded)
    settings = SIZES | {"hidden_act": "relu", "mlp_bias": True, "intermediate_size": 160}
    with patch("planted.save_llama", lambda folder, **_: tiny.save_llama(folder, **settings)):
        relu = planted.save_planted(work / "relu")
    gemma = SIZES | {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "sliding_window": 6,
    }
    families.saved("gemma3_text", families._GEMMA3 | gemma)(work / "gemma")
    gguf_files.write_powerinfer(work / "opt.gguf", "opt")
    return {
        "thresholds": (llama, {}),
        "surveyed": (untied, {"effort": "full", "bits": 5}),
        "predictors": (relu, {"hot_weights": "f16"}),
        "windows": (work / "gemma", {"weights": "q8"}),
        "import": (work / "opt.gguf", {}),
    }


def pack(name, source, settings):
    """Into the cache, as if from the Hub, so that the file holds no path of this machine."""
    found = replace(locate(source), name=f"{OWNER}/{name}", revision="0123456789" * 4)
    with (
        patch("hotcold.api.locate", lambda _: found),
        patch("hotcold.offline.sketch._LEAST_TOKENS", 0),  # or a sketch would take 800 kB
    ):
        return hotcold.prepare(found.name, threads=1, quiet=True, **settings)


def logits_of(path, kernels, **options):
    with patch.dict(os.environ, HOTCOLD_KERNELS=kernels):
        return hotcold.load(path, threads=1, device="cpu", **options).logits(TOKENS, PROMPT_LENGTH)


def record_logits(name, path, excerpts):
    manifest = PackedFile(path).manifest
    cases = {"dense": {"sparsity": 0}, "auto": {}}
    if manifest.levels:
        cases["a measured level"] = {"sparsity": manifest.levels[-2].sparsity}
        cases["between levels"] = {"sparsity": 0.33}
    cases["sparse prefill"] = cases.get("between levels", {}) | {"sparse_prefill": True}
    cases["q8 cache"] = {"sparsity": 0, "kv_cache": "q8"}
    recorded = {}
    for case, options in cases.items():
        logits = {kernels: logits_of(path, kernels, **options) for kernels in ("portable", "avx2")}
        excerpts[f"{name}/{case}"] = excerpt(logits["portable"])
        digests = {kernels: digest(values) for kernels, values in logits.items()}
        recorded[case] = {"options": options, "digests": digests}
    return {"in the cache": path.name, "auto": manifest.auto_sparsity, "cases": recorded}


def angles_of(paths):
    """Every angle by which these models turn TOKENS."""
    configs = [PackedFile(path).config for path in paths]
    frequencies = {f for c in configs for f in (*c.rope_frequencies, *c.window_frequencies)}
    positions = np.arange(len(TOKENS), dtype=np.float32)
    return np.unique(np.outer(positions, np.array(sorted(frequencies), np.float32)))


def compress(path, name):
    (FOLDER / f"{name}.xz").write_bytes(lzma.compress(path.read_bytes(), preset=9))


def save(name, value):
    (FOLDER / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


def main(release, work):
    assert Path(hotcold.__file__).is_relative_to(release), "this is not the release's hotcold"
    sys.path += [str(release / "tests"), str(release / "tests/sources")]
    os.environ["HOTCOLD_HOME"] = str(work / "home")
    paths = {name: pack(name, *source) for name, source in sources(work).items()}
    excerpts, files = {}, {}
    for name, path in paths.items():
        compress(path, name)
        files[name] = record_logits(name, path, excerpts)

    relu = paths["predictors"]
    on_gpu = hotcold.load(relu, threads=1, sparsity=0, device="emulated", quiet=True)
    excerpts["hot weights"] = excerpt(on_gpu.logits(GPU_TOKENS, len(GPU_TOKENS)))
    counts = np.random.default_rng(0).integers(0, PROFILED_TOKENS, (2, 160))
    write_profile(work / "profile", PackedFile(relu), Profile(counts, PROFILED_TOKENS))
    compress(work / "profile", "profile")
    angles = angles_of(paths.values())
    np.savez_compressed(FOLDER / "arrays.npz", angles=angles, counts=counts, **excerpts)
    save("logits", {"rotations": rotation_digest(angles), "files": files})

    for name in paths.keys() - {"predictors"}:
        paths[name].unlink()  # `list` then shows the same file here as in the tests
    described = {
        "signatures": surface.signatures(),
        "attributes": surface.attributes(relu),
        "commands": surface.commands(),
        "reports": surface.reports(relu),
        "variables": surface.variables(),
        "ray": surface.ray_arguments(),
        "routes": surface.routes(relu, work / "profile"),
    }
    save("surface", described)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
