import errno
import io
import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from gguf_files import open_gguf, write_ordinary
from huggingface_hub import constants, errors
from tiny import DEFAULTS

from hotcold.errors import InputError, ModelError, StorageError
from hotcold.sources.predictors import PredictorRepository
from hotcold.sources.source import Source, is_hub_id, locate

REPO, COMMIT = "owner/model", "c0ffee" + "0" * 34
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
    return {name: text for name, text in files.items() if text is not None}


def write(folder, files):
    for name, text in present(files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def http_error(kind, status):
    return kind("a long\nstory", response=Mock(status_code=status, headers={}, text=""))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub's three requests, and fills a cache laid out like the real one."""
    cache = tmp_path / "cache" / "models--owner--model"
    hub = SimpleNamespace(files=dict(NEEDED), fetched=set(), failures={}, down=None, gguf=None)
    hub.snapshot = cache / "snapshots" / COMMIT

    def model_info(repo, **_):
        hub.first = None
        if hub.down:
            raise hub.down
        siblings = [Mock(rfilename=n, size=len(data)) for n, data in present(hub.files).items()]
        return Mock(siblings=siblings, sha=COMMIT, gguf=hub.gguf)

    def hf_hub_download(repo, name, revision):
        hub.first = hub.first or name
        assert not hub.down and (name == hub.first or revision == COMMIT)
        if name in hub.failures:
            raise hub.failures[name]
        if revision != COMMIT:
            write(cache, {f"refs/{revision or 'main'}": COMMIT})
        hub.fetched.add(name)
        return str(write(hub.snapshot, {name: hub.files[name]}) / name)

    def open_remote(path, *_, **__):
        name = path.removeprefix(f"{REPO}@{COMMIT}/")
        if name in hub.failures:
            raise hub.failures[name]
        data = hub.files[name]
        return io.BytesIO(data if isinstance(data, bytes) else data.encode())

    monkeypatch.setattr(huggingface_hub, "HfFileSystem", lambda: Mock(open=open_remote))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return hub


def test_what_looks_like_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"models/mine/config.json": ""}))
    assert is_hub_id("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    others = ["models/mine", "", "mine", "./a", "../a", "/a/b", "a/b/c", "~/a", "a/b c", "a/b--c"]
    assert not [model for model in [*others, "a/b.gguf", "a/b.hotcold"] if is_hub_id(model)]


def test_a_folder_needs_no_heavy_import(tmp_path):
    code = (
        "import sys, hotcold.sources.reader, hotcold.sources.source as source;"
        "source.is_hub_id('a/b'); source.locate(sys.argv[1]);"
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


def test_only_needed_files_are_downloaded(hub):
    hub.files |= dict.fromkeys(CLUTTER, "")
    assert locate(REPO) == Source(REPO, COMMIT, hub.snapshot)
    assert hub.fetched == set(NEEDED)


def test_an_unsupported_model_costs_one_file(hub):
    hub.files["config.json"] = '{"model_type": "mamba"}'
    with pytest.raises(ModelError, match=f"^{REPO}/config.json: model_type = 'mamba'"):
        locate(REPO)
    assert hub.fetched == {"config.json"}


@pytest.mark.parametrize(("changes", "message"), INCOMPLETE)
def test_an_incomplete_repository_costs_no_weights(hub, changes, message):
    hub.files |= changes
    with pytest.raises(ModelError, match=message):
        locate(REPO)
    assert hub.fetched.isdisjoint(SHARDS)


@pytest.mark.parametrize("revision", [None, "v2", COMMIT])
def test_a_cached_snapshot_needs_no_network(hub, revision):
    online = locate(REPO, revision)
    hub.down = ConnectionError("unreachable")
    assert locate(REPO, revision) == online
    (hub.snapshot / SHARDS[1]).unlink()
    with pytest.raises(ModelError, match="not fully cached.*unreachable"):
        locate(REPO, revision)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (http_error(errors.RepositoryNotFoundError, 401), "neither a path nor a model.*spelling"),
        (http_error(errors.RevisionNotFoundError, 404), "no revision 'v2'"),
        (http_error(errors.HfHubHTTPError, 451), "HTTP 451"),
        (errors.OfflineModeIsEnabled(), "HF_HUB_OFFLINE"),
        (Exception("name\nnot resolved"), r"check the network \(name not resolved\)"),
    ],
)
def test_the_hub_gives_no_listing(hub, error, message):
    hub.down = error
    with pytest.raises(ModelError, match=message) as caught:
        locate(REPO, "v2")
    assert REPO in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (http_error(errors.GatedRepoError, 403), ModelError, "is gated.*HF_TOKEN"),
        (OSError(errno.ENOSPC, "full"), StorageError, "no space is left in .*cache"),
        (RuntimeError("IO Error: No space left on device"), StorageError, "no space is left"),
        (OSError(errno.EROFS, "read-only"), StorageError, "cannot write to .*cache"),
        (TimeoutError(), ModelError, r"check the network \(TimeoutError\)"),
    ],
)
def test_a_download_fails(hub, error, kind, message):
    hub.failures[SHARDS[0]] = error
    with pytest.raises(kind, match=message):
        locate(REPO)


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
def test_one_gguf_model_is_chosen_and_then_needs_no_network(hub, suffix, parts):
    hub.files = GGUF_FILES
    source = Source(REPO + suffix, COMMIT, hub.snapshot, tuple(parts))
    assert locate(REPO + suffix) == source and hub.fetched == set(parts)
    hub.down = errors.OfflineModeIsEnabled()
    assert locate(REPO + suffix) == locate(REPO + suffix, COMMIT) == source
    with pytest.raises(ModelError, match="not fully cached"):
        locate(f"{REPO}:Q4_K_M")
    (hub.snapshot / parts[-1]).unlink()
    with pytest.raises(ModelError, match="not fully cached"):
        locate(REPO + suffix)


@pytest.mark.parametrize("suffix", ["", ":Q4_0"])
def test_drafts_and_names_that_steer_a_terminal_are_not_models(hub, suffix):
    others = ("eagle3-m", "mtp-m", "DFlash-m", "MTP/m", "more/mtp-m", "\x1b[2Jm")
    files = [f"{name}-{tag}.gguf" for name in others for tag in ("Q8_0", "Q4_0")]
    hub.files = dict.fromkeys([*files, "m-MTP-Q4_0.gguf"], "weights")
    assert locate(REPO + suffix).gguf == ("m-MTP-Q4_0.gguf",)


def test_rotated_weights_are_refused_by_name(hub, tmp_path):
    write_ordinary(path := tmp_path / "m.gguf", metadata={"prism.hadamard.version": 1})
    with pytest.raises(ModelError, match="m.gguf has prism.hadamard"):
        open_gguf(path)
    hub.files = {"m.gguf": path.read_bytes()}
    with pytest.raises(ModelError, match="m.gguf has prism.hadamard"):
        locate(REPO)
    assert not hub.fetched


def test_original_weights_win_over_gguf_files_beside_them(hub, tmp_path):
    hub.files = GGUF_FILES | NEEDED
    assert not locate(REPO).gguf and not locate(write(tmp_path / "local", hub.files)).gguf
    assert locate(f"{REPO}:Q4_0").gguf == ("m-Q4_0.gguf",)


def test_a_powerinfer_repository_gives_its_q4_file_and_counts(hub):
    models = ["m.powerinfer.gguf", "m.q4.powerinfer.gguf"]
    hub.files = dict.fromkeys([*models, *COUNTS, "config.json", "README.md"], "weights")
    hub.gguf = {"architecture": "falcon"}
    assert locate(REPO).gguf == (models[1],) and hub.fetched == {models[1], *COUNTS}


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        (GGUF_FILES, ":Q4_K", "no GGUF file for 'Q4_K': use owner/model:NAME with one of Q6_K/"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], "", "several GGUF files.*a-Q8_0.gguf, b-Q8_0.gguf"),
        (["a.gguf", "b.gguf"], "", "several GGUF files.*a.gguf, b.gguf"),
        (PARTS[:1], "", "missing the part"),
        (NEEDED, ":Q4_0", "has no GGUF file: leave out ':Q4_0'"),
        (GGUF_FILES, "", "architecture 'phimoe' is not supported"),
    ],
)
def test_a_gguf_refusal_costs_no_download(hub, files, suffix, message):
    hub.files, hub.gguf = dict.fromkeys(files, "weights"), {"architecture": "phimoe"}
    with pytest.raises(ModelError, match=message):
        locate(REPO + suffix)
    assert not hub.fetched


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
    hub.files, hub.gguf = {"m.gguf": path.read_bytes()}, {"architecture": "llama"}
    with pytest.raises(ModelError, match=f"^{REPO}/m.gguf.* {message}"):
        locate(REPO)
    assert not hub.fetched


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
    hub.files = {"m.gguf": path.read_bytes().replace(old, new, 1)}
    with pytest.raises(ModelError, match=f"^{REPO}/m.gguf.* {message}"):
        locate(REPO)
    assert not hub.fetched


@pytest.mark.parametrize("listed", ["clip", "eagle3", "mamba"])
def test_the_listed_architecture_may_be_another_files(hub, tmp_path, listed):
    write_ordinary(path := tmp_path / "m.gguf")
    hub.files = {"m-Q4_0.gguf": path.read_bytes(), "mmproj-F16.gguf": "", "other-Q2_K.gguf": ""}
    hub.gguf = {"architecture": listed}
    assert locate(REPO).gguf == locate(REPO).gguf == ("m-Q4_0.gguf",)


def test_a_projector_is_no_refusal_where_the_header_cannot_be_had(hub):
    hub.files, hub.gguf = GGUF_FILES, {"architecture": "clip"}
    assert locate(REPO).gguf == ("m-Q8_0.gguf",)


def test_a_dense_gguf_file_is_downloaded_or_says_why_not(hub, tmp_path):
    write_ordinary(path := tmp_path / "m.gguf", metadata={"llama.expert_count": 0})
    hub.files = {"m.gguf": path.read_bytes()}
    hub.failures["m.gguf"] = http_error(errors.GatedRepoError, 403)
    with pytest.raises(ModelError, match="is gated"):
        locate(REPO)
    hub.failures.clear()
    assert locate(REPO).gguf == ("m.gguf",) and hub.fetched == {"m.gguf"}


def test_the_disk_is_checked_for_what_is_not_yet_cached(hub, monkeypatch):
    hub.files |= dict.fromkeys(SHARDS, "w" * 6000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: Mock(free=10_000))
    write(hub.snapshot.parents[1], {"blobs/begun.incomplete": "w" * 5000})  # it is not resumed
    with pytest.raises(StorageError, match="it needs .* GB, and only .* GB is free in .*cache"):
        locate(REPO)
    assert hub.fetched.isdisjoint(SHARDS)
    write(hub.snapshot, {SHARDS[0]: hub.files[SHARDS[0]]})
    assert locate(REPO).revision == COMMIT


def test_pickled_weights_are_not_downloaded_without_pytorch(hub, monkeypatch):
    hub.files |= NO_WEIGHTS | {"pytorch_model.bin": "weights"}
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match="needs PyTorch"):
        locate(REPO)
    assert "pytorch_model.bin" not in hub.fetched


def test_predictors_from_the_hub(hub):
    saved = io.BytesIO()
    torch.save({"fc1.weight": torch.ones(2, 4), "fc2.weight": torch.ones(8, 2)}, saved)
    needed = {"model_0.pt": saved.getvalue(), "config.json": '{"sparse_threshold": 0.5}'}
    hub.files = needed | dict.fromkeys(CLUTTER, "")
    with pytest.raises(ModelError, match=f"{REPO} has 1 files named model_N.pt"):
        PredictorRepository(REPO, SimpleNamespace(layers=2))
    assert not hub.fetched
    for hub.down in (None, ConnectionError()):
        found = PredictorRepository(REPO, SimpleNamespace(layers=1, width=4, ffn_units=8))
        assert (found.name, found.revision, found.predictor(0).thresholds[0]) == (REPO, COMMIT, 0.5)
    assert hub.fetched == set(needed)
