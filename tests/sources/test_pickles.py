import importlib.util
import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny_transformers import save_pretrained_llama

from hotcold.errors import ModelError
from hotcold.sources import files
from hotcold.sources.pickles import PickleFile
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import locate

LEGACY = {"_use_new_zipfile_serialization": False}


def as_pickles(source, folder, shards=1, **options):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {k: v.clone() for k, v in load_file(source / files.WEIGHTS).items()}
    names = [f"pytorch_model-{i}.bin" for i in range(shards)] if shards > 1 else [files.PICKLE]
    places = {tensor: names[i % shards] for i, tensor in enumerate(tensors)}
    for name in names:
        held = {tensor: value for tensor, value in tensors.items() if places[tensor] == name}
        torch.save(held, folder / name, **options)
    if shards > 1:
        (folder / files.PICKLE_INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def assert_same(first, second):
    first, second = Checkpoint(locate(first)), Checkpoint(locate(second))
    assert first.config == second.config
    assert np.array_equal(first.outer().head.decode(), second.outer().head.decode())
    for name, site in first.weights(1).sites.items():
        np.testing.assert_array_equal(site.rows.data, second.weights(1).sites[name].rows.data)


@pytest.mark.parametrize(
    ("dtype", "shards", "options"),
    [("float32", 1, {}), ("bfloat16", 3, {}), ("float16", 2, LEGACY)],
)
def test_bin_files_read_like_safetensors(tmp_path, dtype, shards, options):
    source = save_pretrained_llama(tmp_path / "safe", dtype=dtype)
    assert_same(as_pickles(source, tmp_path / "modèle bin", shards, **options), source)


def test_an_archive_that_was_zipped_again(tiny_folder, tmp_path):
    path = as_pickles(tiny_folder, tmp_path / "bin") / files.PICKLE
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    assert_same(path.parent, tiny_folder)


def test_tensors_are_mapped_not_copied(tmp_path):
    path, values = tmp_path / "a.bin", torch.full((4,), 3, dtype=torch.uint8) + 100
    torch.save({"a": values}, path)
    array = PickleFile(path).array("a")
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(bytes(values.tolist())))
        file.write(b"\7")
    assert array.tolist() == [7, 103, 103, 103]


def test_safetensors_win(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "both")
    for name in (files.PICKLE, files.PICKLE_INDEX):
        (folder / name).write_text("never opened")
    assert_same(folder, tiny_folder)
    present = files.list_folder(folder)
    assert files.weight_files("model", present, folder) == [files.WEIGHTS]
    assert files.PICKLE_INDEX not in files.small_files(present)


def test_a_missing_shard_or_index_is_named(tiny_folder, tmp_path):
    folder = as_pickles(tiny_folder, tmp_path / "bin", shards=3)
    (folder / "pytorch_model-1.bin").unlink()
    with pytest.raises(ModelError, match="missing the shard 'pytorch_model-1.bin'"):
        locate(folder)
    (folder / files.PICKLE_INDEX).unlink()
    with pytest.raises(ModelError, match=f"no {files.PICKLE_INDEX}"):
        locate(folder)


@pytest.mark.parametrize("options", [{}, LEGACY])
def test_code_is_refused_and_not_run(tmp_path, options):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesAFolder()}, tmp_path / "a.bin", **options)
    with pytest.raises(ModelError, match=r"a.bin refers to code \(\w+.mkdir\), which is never run"):
        PickleFile(tmp_path / "a.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("held", "cause"),
    [
        (torch.ones(2), "does not hold tensors by name"),
        ({1: torch.ones(2)}, "does not hold tensors by name"),
        ({"b": torch.ones(2)}, "has no tensor 'a'"),
        ({"a": [1.0]}, "'a' is not a tensor"),
        ({"a": torch.ones(1).expand(10**6, 10**6)}, "more values than the file stores"),
        ({"a": torch.ones(2, dtype=torch.float8_e4m3fn)}, "not a plain tensor"),
        ({"a": torch.ones(2, device="meta")}, "not a plain tensor"),
        ({"a": torch.eye(2).to_sparse()}, "not a plain tensor"),
    ],
)
def test_other_contents(tmp_path, held, cause):
    torch.save(held, tmp_path / "a.bin")
    with pytest.raises(ModelError, match=cause):
        PickleFile(tmp_path / "a.bin").array("a")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-30], "is cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: b"<!DOCTYPE html><html>", "is an HTML page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (lambda data: b"Entry not found", "is damaged or not a PyTorch file"),
    ],
)
@pytest.mark.parametrize("options", [{}, LEGACY])
def test_damage_is_named(tmp_path, damage, cause, options):
    path = tmp_path / "a.bin"
    torch.save({"a": torch.ones(100)}, path, **options)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=f"a.bin {cause}"):
        PickleFile(path)


def test_without_a_usable_pytorch(tmp_path, monkeypatch):
    torch.save({"a": torch.ones(2)}, tmp_path / "a.bin")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(ModelError, match="only safe to open with PyTorch 2.6"):
        PickleFile(tmp_path / "a.bin")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModelError, match=r'needs PyTorch: pip install "hotcold\[train\]"'):
        PickleFile(tmp_path / "a.bin")
