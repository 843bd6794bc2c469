"""Each kind of source gives the same packed model from the Hub as from a folder."""

from itertools import cycle

import huggingface_hub
import numpy as np
import pytest
import torch
from commands import SMALL, save_small
from gguf_files import write_ordinary
from gguf_newer import write_newer
from hubs import REPO
from mixture_families import create_mixture
from nemotron_families import create_nemotron
from newer_families import create_newer, save_in_mxfp4
from safetensors.numpy import load_file, save_file
from streaming import (
    EMBEDDING,
    HEAD,
    WEIGHTS,
    contents,
    files_in,
    prepare,
    size_of,
    spans,
    touching,
)
from test_fp8 import BLOCKS, in_fp8
from test_newer_families import GGUF_SIZES
from tiny_transformers import save_model, save_pretrained_llama

from benchmarks.common.stand_in_hub import Fault
from hotcold.formats.packed import PackedFile
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate

SHORT = {"max_position_embeddings": 48}  # which shortens the calibration


def save_tied_twice(folder, differing_row=None):
    """It has more rows than the calibration and the sample of its columns read ahead."""
    save_small(folder, tie_word_embeddings=True, vocab_size=1500)
    weights = load_file(folder / WEIGHTS)
    weights[HEAD] = weights[EMBEDDING].copy()
    if differing_row:
        weights[HEAD][differing_row] *= 2
    save_file(weights, folder / WEIGHTS)


def save_fp8(folder):
    in_fp8(save_small(folder), BLOCKS, (32, 64), "_scale_inv")


def save_gguf_parts(folder):
    folder.mkdir()
    write_ordinary(folder / "m.gguf", "Q8_0", {"llama.context_length": 48}, split_max_tensors=8)


def save_mxfp4(folder):
    save_in_mxfp4(create_newer("gpt-oss", **SHORT), folder)


def save_pickled(folder):
    weights = load_file(save_small(folder) / WEIGHTS)
    (folder / WEIGHTS).unlink()
    torch.save({name: torch.tensor(w) for name, w in weights.items()}, folder / "pytorch_model.bin")


KINDS = {
    "pickled": save_pickled,
    "shards": lambda folder: save_pretrained_llama(folder, shard=True, dtype="bfloat16", **SMALL),
    "fp8": save_fp8,
    "gguf-parts": save_gguf_parts,
    "mixture": lambda folder: save_model(create_mixture("olmoe", **SHORT), folder),
    "mxfp4": save_mxfp4,
    "gemma4": lambda folder: save_model(create_newer("gemma4", **SHORT), folder),
    "tied-twice": save_tied_twice,
    "tied-but-for-a-late-row": lambda folder: save_tied_twice(folder, differing_row=1420),
}


def damaging_each_piece_once(home):
    """With all ones, which are NaN in every type of float. Headers are spared."""
    seen = set()

    def fault(request):
        piece = request.file, request.asked
        is_header = "range" in request.headers and request.asked.start <= 8
        has_begun = any(home.glob("**/about.json"))
        if request.kind == "file" and has_begun and not is_header and piece not in seen:
            seen.add(piece)
            return Fault(damage=lambda data: b"\xff" * len(data))
        return None

    return fault


@pytest.mark.parametrize("kind", KINDS)
def test_a_download_gives_what_a_folder_gives_and_leaves_only_the_file(hub, home, tmp_path, kind):
    KINDS[kind](folder := tmp_path / "model")
    hub.commit(REPO, folder)
    hub.fault = damaging_each_piece_once(home)
    path = prepare(REPO)
    assert files_in(home, tmp_path / "hf") == {path}
    assert contents(path) == contents(prepare(folder))
    if kind.startswith("tied"):
        assert PackedFile(path).config.tied_head == (kind == "tied-twice")


def test_only_the_shards_that_the_cache_lacks_are_fetched(hub, tmp_path):
    folder = save_pretrained_llama(tmp_path / "model", shard=True, **SMALL)
    hub.commit(REPO, folder)
    shards = sorted(path.name for path in folder.glob("*.safetensors"))
    for name in shards[::2]:
        huggingface_hub.hf_hub_download(REPO, name)
    (folder / "README.md").write_text("A later commit, with the same weights")
    hub.commit(REPO, folder)
    hub.log.clear()
    assert contents(prepare(REPO)) == contents(prepare(folder))
    assert {each.file for each in hub.transfers(".safetensors")} == set(shards[1::2])


def test_a_vision_tower_is_never_asked_for(hub, tmp_path):
    folder = save_model(create_newer("ministral3-vision", **SHORT), tmp_path / "model")
    hub.commit(REPO, folder)
    prepare(REPO)
    for part in ("vision_tower", "multi_modal_projector"):
        unused = spans(folder, part)
        assert size_of(unused) and not any(map(touching(unused), hub.log))


@pytest.mark.parametrize("kind", ["gemma4", "gemma4-gguf", "nemotron"])
def test_parts_of_a_matrix_are_checked_as_whole_ones_are(hub, tmp_path, kind):
    """Gemma 4 reads a layer's columns of one table, and Mamba-2 the last rows of a projection."""

    def parts(model):
        layer = model.weights(0)
        return {name: rows.data[:] for name, rows in (layer.tables | layer.matrices).items()}

    def every_other(request):
        is_first = request.kind == "file" and next(turns)
        return Fault(damage=lambda data: b"\x7c" * len(data)) if is_first else None  # 5e36, or NaN

    (folder := tmp_path / "model").mkdir()
    if kind == "gemma4-gguf":
        write_newer(folder / "m.gguf", create_newer("gemma4", GGUF_SIZES))
    else:
        save_model(create_newer(kind) if kind == "gemma4" else create_nemotron("dense"), folder)
    hub.commit(REPO, folder)
    remote, turns = open_model(locate(REPO)), cycle([True, False])
    hub.fault = every_other
    assert (expected := parts(open_model(locate(folder))))
    np.testing.assert_equal(parts(remote), expected)
