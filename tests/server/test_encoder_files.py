"""Finding an embedding model, in a folder and on a stand-in for the Hub."""

import json
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from commands import call
from hubs import REPO
from tiny_encoders import save_outline

from benchmarks.common.stand_in_hub import Fault, in_turn
from hotcold.errors import ModelError, ReadError
from hotcold.server.encoders import find_encoder
from hotcold.sources import encoder

NEEDLESS = (
    "pytorch_model.bin",
    "tf_model.h5",
    "modeling.py",
    "onnx/model.onnx",
    "onnx/tokenizer.json",
    "openvino/openvino_model.bin",
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("hotcold.sources.encoder.find_spec", bool)  # as if the extra were installed
    return save_outline(tmp_path / "mini")


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_the_server_imports_no_library_for_it():
    code = "import sys, hotcold.server.embeddings; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "sentence_transformers", "huggingface_hub"} & set(modules)


def test_a_folder_goes_by_its_last_part(folder):
    found = find_encoder(f"{folder}/")
    assert (found.name, found.folder, found.longest) == ("mini", folder, 256)


def test_other_models_are_left_to_the_usual_path(hub, folder):
    hub.commit("owner/gguf", contents(folder) | {"model-Q8_0.gguf": b"GGUF"})
    (folder / "modules.json").unlink()
    hub.commit(REPO, folder)
    others = folder, folder / "config.json", folder / "missing", REPO, "no/such", "owner/gguf:Q8_0"
    assert [find_encoder(str(model)) for model in others] == [None] * len(others)
    assert not hub.transfers()


def test_only_needed_files_are_downloaded_and_then_no_request_is_made(hub, folder):
    hub.commit(REPO, contents(folder) | dict.fromkeys(NEEDLESS, b"needless"))
    found = find_encoder(f"hf.co/{REPO}")
    assert found.name == REPO and contents(found.folder) == contents(folder)
    assert {request.file for request in hub.transfers()} == set(contents(folder))
    hub.log.clear()
    assert find_encoder(REPO) == found and not hub.log


def test_list_names_a_copy_and_rm_removes_it(hub, folder, capsys):
    hub.commit(REPO, folder)
    copy = find_encoder(REPO).folder
    assert REPO in call(capsys, "list").err
    assert call(capsys, "rm", "--prompts", REPO).status == 0 and copy.exists()
    assert call(capsys, "rm", f"hf.co/{REPO}").status == 0 and not copy.exists()
    assert "not in the cache" in call(capsys, "rm", REPO).error()


def test_a_revision_has_a_copy_of_its_own(hub, folder):
    hub.commit(REPO, folder)
    shorter = {"sentence_bert_config.json": b'{"max_seq_length": 9}'}
    hub.commit(REPO, contents(folder) | shorter, ref="v2")
    assert [find_encoder(name).longest for name in (REPO, f"{REPO}@v2", REPO)] == [256, 9, 256]


def test_an_interrupted_download_is_never_used_and_goes_on(hub, folder):
    hub.commit(REPO, folder)
    hub.fault = in_turn(Fault(status=404), when=lambda request: request.file == "tokenizer.json")
    with pytest.raises(ReadError):
        find_encoder(REPO)
    hub.down = True
    assert find_encoder(REPO) is None
    hub.down = False
    found = find_encoder(REPO)
    assert contents(found.folder) == contents(folder)
    assert len(hub.transfers(".safetensors")) == 1
    assert list(found.folder.parent.iterdir()) == [found.folder]


def test_the_hubs_own_cache_serves_without_a_network_and_saves_a_download(hub, folder):
    hub.commit(REPO, folder)
    cached = {name: huggingface_hub.hf_hub_download(REPO, name) for name in contents(folder)}
    snapshot = str(Path(cached["modules.json"]).parent)
    hub.log.clear()
    hub.down = True
    assert str(find_encoder(REPO).folder) == snapshot
    hub.down = False
    copy = find_encoder(REPO).folder
    assert str(copy) != snapshot and contents(copy) == contents(folder) and not hub.transfers()


def test_without_the_extra_nothing_is_downloaded(hub, folder, monkeypatch):
    hub.commit(REPO, folder)
    monkeypatch.setattr(encoder, "find_spec", lambda name: None)
    for model in (REPO, str(folder)):
        with pytest.raises(ModelError, match=r'pip install "hotcold\[embed\]"'):
            find_encoder(model)
    assert not hub.transfers()


def module(kind, path=""):
    return [{"type": kind, "path": path}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", module("custom_st.Transformer"), "needs the module 'custom_st"),
        ("modules.json", module("sentence_transformers.util.misc.os"), "needs the module"),
        ("modules.json", module("sentence_transformers.models.Transformer", "../x"), "no folder"),
        ("modules.json", [], "lists no modules"),
        ("modules.json", {"type": 1}, "not a list of modules"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "CrossEncoder"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights(hub, folder, name, content, message):
    (folder / name).write_text(json.dumps(content))
    hub.commit(REPO, folder)
    for model in (REPO, str(folder)):
        with pytest.raises(ModelError, match=message):
            find_encoder(model)
    assert not hub.transfers(".safetensors")


def test_weights_that_are_cut_or_missing_are_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ModelError, match="cut short"):
        find_encoder(str(folder))
    weights.unlink()
    with pytest.raises(ModelError, match="has no model.safetensors"):
        find_encoder(str(folder))


def test_the_limit_follows_the_file_that_the_library_follows(folder):
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 100}')
    assert find_encoder(str(folder)).longest == 256
    (folder / "sentence_bert_config.json").unlink()
    assert find_encoder(str(folder)).longest == 100
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": int(1e30)}))
    assert find_encoder(str(folder)).longest == 512


def test_memory_counts_converted_weights_and_whole_attention(tmp_path, folder):
    def ram(name, **changes):
        return find_encoder(str(save_outline(tmp_path / name, **changes))).ram_bytes

    plain = find_encoder(str(folder)).ram_bytes
    assert ram("halves", dtype=np.float16) > plain
    assert ram("scores", model_type="mpnet") > plain
