import io
import json
import os
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from gguf_files import NEURONS, open_gguf, write_ordinary, write_powerinfer
from hubs import REPO
from huggingface_hub import constants
from tiny import DEFAULTS

import hotcold
from benchmarks.common.stand_in_hub import Fault
from hotcold.errors import InputError, ModelError
from hotcold.formats.packed import PackedFile
from hotcold.sources.opening import open_model
from hotcold.sources.predictors import PredictorRepository
from hotcold.sources.source import locate

INDEX = "model.safetensors.index.json"
SHARDS = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]
NEEDED = {
    "config.json": json.dumps(DEFAULTS | {"model_type": "llama"}),
    "generation_config.json": "{}",
    "tokenizer.json": "{}",
    "chat_template.jinja": "",
    INDEX: json.dumps({"weight_map": {"a": SHARDS[0], "b": SHARDS[1], "c": SHARDS[1]}}),
} | dict.fromkeys(SHARDS, "weights")
CLUTTER = ["README.md", "onnx/config.json", "pytorch_model.bin", "consolidated.safetensors"]
NO_WEIGHTS = dict.fromkeys([INDEX, *SHARDS])

# Changes to a good set of files (None removes one), refused alike in a folder and on the Hub.
INCOMPLETE = [
    ({"config.json": None}, "has no config.json"),
    ({"tokenizer.json": None, "vocab.json": ""}, "has no tokenizer.json"),
    ({SHARDS[1]: None}, f"missing the shard '{SHARDS[1]}'"),
    ({INDEX: None}, "has no model.safetensors or"),
    ({INDEX: "{}"}, "lists no shards"),
    ({INDEX: '{"weight_map": {"a": 1}}'}, "must be a string"),
    ({INDEX: '{"weight_map": {"a": "../outside"}}'}, "missing the shard '../outside'"),
    (NO_WEIGHTS | {"consolidated.00.pth": ""}, "only .pth weights"),
    ({"adapter_config.json": "{}"}, "LoRA adapter"),
]


def present(files):
    kept = {name: text for name, text in files.items() if text is not None}
    return {name: text.encode() if isinstance(text, str) else text for name, text in kept.items()}


def write(folder, files):
    for name, data in present(files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def publish(hub, files, ref="main"):
    return hub.commit(REPO, present(files), ref)


def fetched(hub):
    """The files of which any byte was asked for."""
    return {request.file for request in hub.transfers()}


def cache(names, revision=None):
    """As another program would. Returns their paths."""
    download = huggingface_hub.hf_hub_download
    return [Path(download(REPO, name, revision=revision)) for name in names]


def pickled(value):
    torch.save(value, saved := io.BytesIO())
    return saved.getvalue()


def facts(source):
    return source.name, source.revision, source.gguf or source.shards


def refuses_at_the_header(hub, data, message):
    """Whatever follows the header, here 1 MB more, stays on the Hub."""
    publish(hub, {"m.gguf": data + bytes(1_000_000)})
    with pytest.raises(ModelError, match=f"^{REPO}/m.gguf.* {message}"):
        hotcold.prepare(REPO)
    assert hub.bytes_sent() < 150_000


def test_a_folder_needs_no_heavy_import(tmp_path):
    code = (
        "import sys, hotcold.sources.reader, hotcold.sources.source as source;"
        "source.hub_address('a/b'); source.locate(sys.argv[1]);"
        "print({'gguf', 'huggingface_hub', 'torch', 'transformers'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, write(tmp_path, NEEDED)]
    assert subprocess.check_output(command, text=True).strip() == "set()"


def test_a_folders_revision_follows_the_files_that_matter(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, NEEDED))
    first = locate(".")
    assert (first.name, first.folder) == (str(tmp_path.resolve()), tmp_path.resolve())
    assert locate(write(tmp_path, dict.fromkeys(CLUTTER, ""))) == first
    os.utime(SHARDS[1], (0, 0))
    second = locate(tmp_path)
    third = locate(write(tmp_path, {"tokenizer_config.json": "{}"}))
    assert len({first.revision, second.revision, third.revision}) == 3


@pytest.mark.parametrize(("changes", "message"), INCOMPLETE)
def test_incomplete_folder(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        locate(write(tmp_path, NEEDED | changes))


def test_wrong_paths(tmp_path, hub):
    write(tmp_path, NEEDED)
    for path, message in [
        (tmp_path / "absent", "absent does not exist"),
        (Path(REPO), "does not exist"),  # only a string can be an id
        ("~nobody-at-all/model", "does not exist"),
        (tmp_path / SHARDS[0], "give the folder"),
    ]:
        with pytest.raises(ModelError, match=message):
            locate(path)
    with pytest.raises(InputError, match="only a model on the Hub has revisions"):
        locate(tmp_path, "main")


def test_locating_fetches_only_the_config_and_the_index(hub):
    commit = publish(hub, NEEDED | dict.fromkeys(CLUTTER, "clutter"))
    assert facts(locate(REPO)) == (REPO, commit, tuple(SHARDS))
    assert fetched(hub) == {"config.json", INDEX}


def test_only_needed_files_are_read(hub, tiny_folder):
    needed = {path.name: path for path in tiny_folder.iterdir()}
    publish(hub, needed | dict.fromkeys(CLUTTER, "clutter"))
    assert open_model(locate(REPO)).tokenizer_files
    assert fetched(hub) == set(needed)


def test_an_unsupported_model_costs_one_file(hub):
    publish(hub, NEEDED | {"config.json": '{"model_type": "mamba"}'})
    with pytest.raises(ModelError, match=f"^{REPO}/config.json: model_type = 'mamba'"):
        locate(REPO)
    assert fetched(hub) == {"config.json"}


@pytest.mark.parametrize(("changes", "message"), INCOMPLETE)
def test_an_incomplete_repository_costs_no_weights(hub, changes, message):
    publish(hub, NEEDED | changes)
    with pytest.raises(ModelError, match=message):
        locate(REPO)
    assert fetched(hub).isdisjoint(SHARDS)


@pytest.mark.parametrize("kind", ["main", "tag", "commit"])
def test_a_cached_snapshot_needs_no_network(hub, kind):
    commits = {"main": publish(hub, NEEDED), "tag": publish(hub, NEEDED, "v2")}
    commits["commit"] = publish(hub, NEEDED, "other")
    revision = {"main": None, "tag": "v2"}.get(kind, commits["commit"])
    online, paths = facts(locate(REPO, revision)), cache(NEEDED, revision)
    assert online[1] == commits[kind]
    hub.down = True
    assert facts(locate(REPO, revision)) == online
    paths[-1].unlink()
    with pytest.raises(ModelError, match="not fully cached.*check the network"):
        locate(REPO, revision)


def test_the_hub_gives_no_listing(hub, monkeypatch):
    def refusal():
        with pytest.raises(ModelError) as caught:
            locate(REPO, "v2")
        assert REPO in str(caught.value) and "\n" not in str(caught.value)
        return caught

    refusal().match("neither a path nor a model.*spelling")
    publish(hub, NEEDED)
    refusal().match("no revision 'v2'")
    hub.fault = lambda request: Fault(status=451, message="a long\nstory")
    refusal().match("HTTP 451")
    hub.down = True
    refusal().match(r"check the network \(.+\)")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refusal().match("HF_HUB_OFFLINE")


@pytest.mark.parametrize("kind", ["checkpoint", "gguf"])
def test_a_gated_model_needs_the_users_token(hub, tiny_folder, tmp_path, monkeypatch, kind):
    write_ordinary(path := tmp_path / "m.gguf", metadata={"llama.expert_count": 0})
    hub.commit(REPO, {"m.gguf": path} if kind == "gguf" else tiny_folder)
    hub.repos[REPO].gated = True
    with pytest.raises(ModelError, match="is gated.*HF_TOKEN"):
        open_model(locate(REPO))
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert not open_model(locate(REPO)).config.routed


QUANTS = [
    f"m-{tag}.gguf" for tag in ("BF16", "F16", "IQ4_NL", "Q4_0", "Q4_0_4_4", "Q4_K_M", "Q8_0")
]
PARTS = [f"Q6_K/m-Q6_K-0000{n}-of-00002.gguf" for n in (1, 2)]
COUNTS = [f"activation/activation_{layer}.pt" for layer in range(2)]
GGUF_FILES = dict.fromkeys([*QUANTS, *PARTS, "mmproj-m-Q8_0.gguf", "config.json"], "weights")


@pytest.mark.parametrize(
    ("suffix", "parts"),
    [
        ("", ["m-Q8_0.gguf"]),
        (":q4_0", ["m-Q4_0.gguf"]),
        (":F16", ["m-F16.gguf"]),
        (":m-IQ4_NL.gguf", ["m-IQ4_NL.gguf"]),
        (":Q6_K", PARTS),
    ],
)
def test_one_gguf_model_is_chosen_and_a_cached_one_needs_no_network(
    hub, monkeypatch, suffix, parts
):
    commit = publish(hub, GGUF_FILES)
    expected = REPO + suffix, commit, tuple(parts)
    assert facts(locate(REPO + suffix)) == expected and not fetched(hub)
    paths = cache(parts)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert facts(locate(REPO + suffix)) == facts(locate(REPO + suffix, commit)) == expected
    with pytest.raises(ModelError, match="not fully cached"):
        locate(f"{REPO}:Q4_K_M")
    paths[-1].unlink()
    with pytest.raises(ModelError, match="not fully cached"):
        locate(REPO + suffix)


@pytest.mark.parametrize("suffix", ["", ":Q4_0"])
def test_drafts_and_names_that_steer_a_terminal_are_not_models(hub, suffix):
    others = ("eagle3-m", "mtp-m", "DFlash-m", "MTP/m", "more/mtp-m", "\x1b[2Jm")
    files = [f"{name}-{tag}.gguf" for name in others for tag in ("Q8_0", "Q4_0")]
    publish(hub, dict.fromkeys([*files, "m-MTP-Q4_0.gguf"], "weights"))
    assert locate(REPO + suffix).gguf == ("m-MTP-Q4_0.gguf",)


def test_rotated_weights_are_refused_by_name(hub, tmp_path):
    write_ordinary(path := tmp_path / "m.gguf", metadata={"prism.hadamard.version": 1})
    with pytest.raises(ModelError, match="m.gguf has prism.hadamard"):
        open_gguf(path)
    refuses_at_the_header(hub, path.read_bytes(), "has prism.hadamard")


def test_original_weights_win_over_gguf_files_beside_them(hub, tmp_path):
    publish(hub, files := GGUF_FILES | NEEDED)
    assert not locate(REPO).gguf and not locate(write(tmp_path / "local", files)).gguf
    assert locate(f"{REPO}:Q4_0").gguf == ("m-Q4_0.gguf",)


def test_a_powerinfer_repository_gives_its_q4_file_and_counts(hub, tmp_path):
    models = ["m.powerinfer.gguf", "m.q4.powerinfer.gguf"]
    write_powerinfer(path := tmp_path / "m.gguf")
    counts = dict.fromkeys(COUNTS, pickled(torch.arange(NEURONS)))
    publish(hub, dict.fromkeys(models, path) | counts | {"config.json": "{}", "README.md": "Hi"})
    hub.repos[REPO].gguf = {"architecture": "falcon"}
    assert locate(REPO).gguf == (models[1],)
    assert [list(layer.counts) for layer in PackedFile(hotcold.prepare(REPO)).layers()] == [
        list(range(NEURONS))
    ] * 2
    assert fetched(hub) == {models[1], *COUNTS}


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        (GGUF_FILES, ":Q4_K", "no GGUF file for 'Q4_K': use owner/model:NAME with one of Q6_K/"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], "", "several GGUF files.*a-Q8_0.gguf, b-Q8_0.gguf"),
        (["a.gguf", "b.gguf"], "", "several GGUF files.*a.gguf, b.gguf"),
        (PARTS[:1], "", "missing the part"),
        (NEEDED, ":Q4_0", "has no GGUF file: leave out ':Q4_0'"),
    ],
)
def test_a_gguf_refusal_costs_no_download(hub, files, suffix, message):
    publish(hub, dict.fromkeys(files, "weights"))
    with pytest.raises(ModelError, match=message):
        locate(REPO + suffix)
    assert not fetched(hub)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"llama.expert_count": 8, "llama.expert_group_count": 2}, "expert_group_count = 2"),
        (
            {"general.architecture": "glm4moe", "glm4moe.expert_gating_func": 1},
            "expert_gating_func = 1",
        ),
        (
            {"general.architecture": "qwen35", "qwen35.rope.dimension_sections": [2, 2, 2, 2]},
            "rope.dimension_sections = .*three sections",
        ),
        ({"general.architecture": "gemma4", "gemma4.rope.scaling.type": "yarn"}, "rope.*'yarn'"),
        ({"general.type": "adapter"}, "is a LoRA"),
        ({"general.architecture": "mamba"}, "architecture 'mamba' is not supported"),
        ({"general.architecture": "phimoe"}, "architecture 'phimoe' is not supported"),
        ({"llama.attention.causal": False}, "attention.causal = False"),
        ({"llama.rope.scaling.type": "longrope"}, "rope.scaling.type = 'longrope'"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer.ggml.model = 't5'"),
        (
            {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "odd"},
            "tokenizer.ggml.pre = 'odd'",
        ),
    ],
)
def test_the_start_of_a_gguf_file_shows_what_its_architecture_hides(hub, tmp_path, keys, message):
    write_ordinary(path := tmp_path / "m.gguf", metadata=keys | {"long": "x" * 100_000})
    refuses_at_the_header(hub, path.read_bytes(), message)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "is big-endian"),
        (b"GGUF", b"tjgg", "the format before GGUF"),
        (struct.pack("<QQI", 64, 160, 1), struct.pack("<QQI", 64, 160, 139), "unknown type 139"),
    ],
)
def test_a_header_that_cannot_be_read_costs_no_download(hub, tmp_path, old, new, message):
    """The tensors' types come after more metadata than the first look takes in."""
    write_ordinary(path := tmp_path / "m.gguf", metadata={"long": "x" * 100_000})
    refuses_at_the_header(hub, path.read_bytes().replace(old, new, 1), message)


@pytest.mark.parametrize("listed", ["clip", "eagle3", "mamba"])
def test_the_listed_architecture_may_be_another_files(hub, tmp_path, listed):
    write_ordinary(path := tmp_path / "m.gguf")
    publish(hub, {"m-Q4_0.gguf": path, "mmproj-F16.gguf": "", "other-Q2_K.gguf": ""})
    hub.repos[REPO].gguf = {"architecture": listed}
    assert open_model(locate(REPO)).source.gguf == ("m-Q4_0.gguf",)


def test_pickled_weights_are_not_downloaded_without_pytorch(hub, monkeypatch):
    publish(hub, NEEDED | NO_WEIGHTS | {"pytorch_model.bin": "weights"})
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match="needs PyTorch"):
        locate(REPO)
    assert "pytorch_model.bin" not in fetched(hub)


def test_predictors_from_the_hub(hub):
    def opened():
        found = PredictorRepository(REPO, SimpleNamespace(layers=1, width=4, ffn_units=8))
        return found.name, found.revision, found.predictor(0).thresholds[0]

    weights = pickled({"fc1.weight": torch.ones(2, 4), "fc2.weight": torch.ones(8, 2)})
    needed = {"model_0.pt": weights, "config.json": '{"sparse_threshold": 0.5}'}
    commit = publish(hub, needed | dict.fromkeys(CLUTTER, "clutter"))
    with pytest.raises(ModelError, match=f"{REPO} has 1 files named model_N.pt"):
        PredictorRepository(REPO, SimpleNamespace(layers=2))
    assert not fetched(hub)
    assert opened() == (REPO, commit, 0.5) and fetched(hub) == set(needed)
    cache(needed)
    hub.down = True
    assert opened() == (REPO, commit, 0.5)
