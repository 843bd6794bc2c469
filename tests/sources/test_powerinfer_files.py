import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf_files import (
    HEAD,
    HEADS,
    KINDS,
    NEURONS,
    RANKS,
    THRESHOLD,
    WIDTH,
    open_gguf,
    powerinfer_tensors,
    write_ordinary,
    write_powerinfer,
)

import hotcold
from hotcold.backends.reference import ReferenceBackend
from hotcold.errors import InputError, ModelError
from hotcold.model.transformer import Chunk, Transformer
from hotcold.sources.protocol import StoredModel
from hotcold.sources.source import locate

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
ARCHITECTURES = ("llama", "bamboo", "falcon", "opt")
TOKENS = np.random.default_rng(1).integers(3, 600, 24).tolist()


def written_out(w, architecture, predict=True):
    """Upstream's arithmetic on the file's own tensors, as logits for TOKENS."""
    count, falcon, opt = len(TOKENS), architecture == "falcon", architecture == "opt"

    def norm(x, name):
        x = x - x.mean(1, keepdims=True) if falcon or opt else x
        x = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w.get(f"{name}.bias", 0)

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def turn(x):
        a, b = (np.s_[: HEAD // 2], np.s_[HEAD // 2 :]) if falcon else (np.s_[::2], np.s_[1::2])
        angles = np.arange(count)[:, None, None] * 10_000 ** (-np.arange(0, HEAD, 2) / HEAD)
        turned = (x[..., a] + 1j * x[..., b]) * np.exp(1j * angles)
        return x if opt else np.concatenate([turned.real, turned.imag], axis=2)

    def attention(x, layer):
        if falcon:
            parts = np.split(linear(x, f"{layer}.attn_qkv"), [WIDTH, WIDTH + 2 * HEAD], axis=1)
        else:
            parts = [linear(x, f"{layer}.attn_{name}") for name in "qkv"]
        heads = (part.reshape(count, -1, HEAD) for part in parts)
        q, k, v = (part.repeat(HEADS // part.shape[1], axis=1) for part in heads)
        scores = np.tril(np.exp(np.einsum("thd,shd->hts", turn(q), turn(k)) / HEAD**0.5))
        mixed = np.einsum("hts,shd->thd", scores / scores.sum(2, keepdims=True), v)
        return linear(mixed.reshape(count, -1), f"{layer}.attn_output")

    def ffn(residual, layer):
        x = norm(residual, f"{layer}.attn_norm" if falcon else f"{layer}.ffn_norm")
        values = linear(x, f"{layer}.ffn_up")
        if architecture != "llama":
            values = values.clip(0)
        if not (falcon or opt):
            values = values * linear(x, f"{layer}.ffn_gate").clip(0)
        if predict:
            values *= linear(linear(residual, f"{layer}.fc1").clip(0), f"{layer}.fc2") >= THRESHOLD
        return values @ w[f"{layer}.ffn_down_t.weight"] + w.get(f"{layer}.ffn_down_t.bias", 0)

    x = w["token_embd.weight"][TOKENS] + (w["position_embd.weight"][2 : 2 + count] if opt else 0)
    for layer in ("blk.0", "blk.1"):
        own = f"{layer}.attn_norm_2.weight" in w
        attended = x + attention(norm(x, f"{layer}.attn_norm" + "_2" * own), layer)
        x = attended + ffn(x if falcon else attended, layer)
    return linear(norm(x, "output_norm"), "token_embd" if opt else "output")


def unpacked_logits(model):
    """From the plain weights, which calibration and `eval` take as the truth."""
    layers = map(model.weights, range(model.config.layers))
    net = Transformer(ReferenceBackend(), model.config, model.outer(), layers)
    return net.step([Chunk(net.new_state(len(TOKENS)), TOKENS, outputs=len(TOKENS))])


def load(path):
    return hotcold.load(path, threads=1, sparse_prefill=True, quiet=True)


def error(ours, expected):
    """Of the median token, since rounding flips a few masks."""
    return np.median(np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1))


def mixed(name):
    return "Q5_1" if "attn_v" in name or "fc2" in name else "F16" if "up" in name else "Q4_0"


@pytest.mark.parametrize("kind", ["Q4_0", "F16", "F32", "BF16", "Q8_0", mixed])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_match_written_out_arithmetic(tmp_path, architecture, kind):
    held = write_powerinfer(tmp_path / "m.gguf", architecture, kind)
    model = open_gguf(tmp_path / "m.gguf")
    assert isinstance(model, StoredModel) and not model.notes
    sparse, dense = (written_out(held, architecture, predict) for predict in (True, False))
    assert error(dense, sparse) > 0.3
    assert error(unpacked_logits(model), dense) < 0.002
    assert error(load(tmp_path / "m.gguf").logits(TOKENS, 10), sparse) < 0.08


@pytest.mark.skipif(not DATA.is_dir(), reason="upstream's outputs are in ../shared/data")
@pytest.mark.parametrize(
    ("name", "required"), [("llama-f16", 54), ("llama-q4_0", 38), ("falcon-q4_0", 38)]
)
def test_upstreams_own_outputs(name, required):
    name += ".powerinfer.gguf"
    llm, matches = load(DATA / name), 0
    for case in json.loads((DATA / "powerinfer-expected.json").read_text())[name]:
        matches += (
            list(llm.generate(case["prompt"], 2, ignore_eos=True).token_ids) == case["greedy"]
        )
    assert matches >= required


def test_q4_0_is_kept_bit_for_bit(tmp_path):
    held = write_powerinfer(tmp_path / "m.gguf")
    model = open_gguf(tmp_path / "m.gguf")
    layer, original = model.stored(1), powerinfer_tensors("llama")
    by_row = {
        "token_embd": model.stored_outer().embedding,
        "blk.1.ffn_gate": layer.neurons.gate.rows,
        "blk.1.ffn_down_t": layer.sites["down"].rows,
    }
    for name, rows in by_row.items():
        blocks = gguf.quantize(original[f"{name}.weight"].astype(np.float32), KINDS.Q4_0)
        assert rows.name == "q4_0" and np.array_equal(rows.data, blocks)
    predictor = layer.neurons.predictor
    by_column = {"attn_output": layer.sites["out"], "fc1": predictor.first, "fc2": predictor.second}
    for name, site in by_column.items():
        assert np.array_equal(site.rows.decode().T, held[f"blk.1.{name}.weight"])
    assert (predictor.width, set(predictor.thresholds)) == (RANKS[1], {THRESHOLD})


def test_a_predictor_repository_makes_a_plain_file_run_like_upstreams(tmp_path):
    held = write_powerinfer(tmp_path / "upstream.gguf", kind="F16")
    write_ordinary(tmp_path / "plain.gguf")
    for layer in range(2):
        names = ("fc1.weight", "fc2.weight")
        matrices = {name: torch.tensor(held[f"blk.{layer}.{name}"]) for name in names}
        torch.save(matrices, tmp_path / f"model_{layer}.pt")
    (tmp_path / "config.json").write_text(json.dumps({"sparse_threshold": THRESHOLD}))
    settings = {"weights": "f16", "activation": "relu", "threads": 1, "quiet": True}
    packed = hotcold.prepare(tmp_path / "plain.gguf", predictors=tmp_path, **settings)
    assert error(load(packed).logits(TOKENS, 10), written_out(held, "llama")) < 0.08


@pytest.mark.parametrize("architecture", ["llama", "opt"])
def test_calibrating_keeps_the_model(tmp_path, architecture):
    held = write_powerinfer(tmp_path / "m.gguf", architecture)
    packed = hotcold.prepare(tmp_path / "m.gguf", calibrate=True, threads=1, quiet=True)
    ours = hotcold.load(packed, threads=1, sparsity=0).logits(TOKENS, 10)
    assert error(ours, written_out(held, architecture, predict=False)) < 0.08


def test_the_activation_can_be_overridden(tmp_path):
    write_powerinfer(tmp_path / "m.gguf")
    assert open_gguf(tmp_path / "m.gguf", "drelu").config.activation == "drelu"
    with pytest.raises(InputError, match="must be one of silu, .*, not 'tanh'"):
        open_gguf(tmp_path / "m.gguf", "tanh")


def save_counts(folder, *layers):
    (folder / "activation").mkdir(exist_ok=True)
    for index, counts in enumerate(layers):
        torch.save(counts, folder / "activation" / f"activation_{index}.pt")


def test_counts_beside_the_file(tmp_path, monkeypatch):
    write_powerinfer(tmp_path / "m.gguf")
    without = locate(tmp_path)
    assert open_gguf(tmp_path).stored(0).counts is None
    save_counts(tmp_path, torch.arange(NEURONS), torch.full([NEURONS], 3, dtype=torch.bfloat16))
    assert locate(tmp_path).revision != without.revision
    first, second = (open_gguf(tmp_path).stored(layer).counts for layer in range(2))
    assert (first.dtype, first.tolist(), set(second)) == (np.float32, [*range(NEURONS)], {3})

    monkeypatch.setitem(sys.modules, "torch", None)
    model = open_gguf(tmp_path)
    assert model.stored(0).counts is None and "needs PyTorch" in model.notes[0]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "activation has 1 files named activation_N.pt, but the model has 2 layers"),
        ([torch.ones(7)], r"activation_1.pt has counts of shape \(7,\).*160 neurons"),
        ([-torch.ones(NEURONS)], "activation_1.pt holds a negative count"),
        ([torch.ones(NEURONS) / 0], "activation_1.pt holds NaN"),
        ([{"a": torch.ones(NEURONS)}], "activation_1.pt holds is not a tensor"),
    ],
)
def test_counts_that_do_not_fit(tmp_path, more, message):
    write_powerinfer(tmp_path / "m.gguf")
    save_counts(tmp_path, torch.ones(NEURONS), *more)
    with pytest.raises(ModelError, match=message):
        open_gguf(tmp_path)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({}, {"blk.1.fc1.weight": None}, "is missing the tensor 'blk.1.fc1.weight'"),
        ({}, {"blk.0.fc2.weight": np.ones((96, 32))}, r"fc2.weight' has shape \(96, 32\).*160, 32"),
        ({}, {"blk.0.fc1.bias": np.ones(32)}, "not supported: 'blk.0.fc1.bias'"),
        ({}, {"blk.1.ffn_up.weight": np.full((NEURONS, WIDTH), 1e9)}, "ffn_up.weight' holds NaN"),
        ({"general.architecture": "gpt2"}, {}, "'gpt2' is not supported in PowerInfer files"),
        ({"powerinfer.sparse_threshold": float("nan")}, {}, "sparse_threshold = nan"),
        ({"llama.rope.scaling.type": "yarn"}, {}, "rope.scaling.type = 'yarn'"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_files_that_do_not_fit(tmp_path, metadata, tensors, message):
    write_powerinfer(tmp_path / "m.gguf", metadata=metadata, tensors=tensors)
    with pytest.raises(ModelError, match=f"m.gguf.*{message}"):
        open_gguf(tmp_path / "m.gguf").stored(1)


def test_damaged_files(tmp_path):
    write_powerinfer(path := tmp_path / "m.gguf")
    sound, entry = path.read_bytes(), b"blk.0.fc1.weight" + struct.pack("<I2Q", 2, WIDTH, RANKS[0])
    for data, message in [
        (sound[:-100], "is cut short: it has .* bytes, and 'blk.1.fc2.weight' ends at"),
        (sound[:300], "is cut short within its header"),
        (sound.replace(entry + b"\x02", entry + b"\xee"), "fc1.weight' has the unknown type 238"),
        (
            sound.replace(entry + b"\x02", entry + b"\x18"),
            "fc1.weight' has the unsupported type I8",
        ),
        (sound[:4] + b"\0\0\0\3" + sound[8:], "is big-endian"),
        (sound[:8] + b"\xff" * 8 + sound[16:], "is damaged: it has a count of"),
        (b"<!DOCTYPE html>", "is an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (b"tjgg" + sound[4:], "the format before GGUF"),
        (b"", "is empty"),
    ]:
        path.unlink()
        path.write_bytes(data)
        with pytest.raises(ModelError, match=f"m.gguf.*{message}"):
            open_gguf(path)
