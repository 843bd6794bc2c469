"""Qwen3.5 and Qwen3-Next from every kind of file, against transformers past position 1,000."""

import shutil

import numpy as np
import pytest
import torch
from families import SIZES, edit_json, edit_tensors, truth_of
from gguf_files import VOCABULARY, WIDTH, open_gguf
from gguf_recurrent import ARCHITECTURES, write_recurrent
from recurrent_families import RECURRENT, create_recurrent
from tiny_transformers import save_model

import hotcold
from benchmarks.quality.mixture_fidelity import FollowedPicks, NotingCpu, NotingPicks, all_logits
from hotcold.backends.reference import ReferenceBackend
from hotcold.errors import ModelError
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Transformer
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import locate

TOKENS = np.random.default_rng(0).integers(3, 290, 1050).tolist()
GGUF_SIZES = SIZES | {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "rms_norm_eps": 1e-5}
ALL_ROUTED = {"mlp_only_layers": [], "norm_topk_prob": True}  # GGUF cannot say otherwise


class NotingReference(NotingPicks, ReferenceBackend):
    pass


def assert_matches(transformer, model, tolerance):
    """In a mixture transformers follows our picks, which differ from its own only in near ties."""
    logits = all_logits(transformer, TOKENS)
    with FollowedPicks(transformer.backend.noted) as followed:
        truth = truth_of(model)(TOKENS)
    assert len(followed.gaps) == len(transformer.backend.noted)
    assert np.max(followed.gaps, initial=0) < 0.003
    assert np.abs(logits - truth).max() < tolerance


def unpacked(source):
    layers = [source.weights(index) for index in range(source.config.layers)]
    return Transformer(NotingReference(), source.config, source.outer(), layers)


@pytest.mark.parametrize("kind", RECURRENT)
def test_checkpoints_give_transformers_logits(tmp_path, kind):
    model = create_recurrent(kind)
    save_model(model, tmp_path)
    edit_tensors(tmp_path / "model.safetensors", {"mtp.fc.weight": torch.ones(4, 4)})
    assert_matches(unpacked(Checkpoint(locate(tmp_path))), model, 0.02)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_gguf_files_give_transformers_logits(tmp_path, kind):
    model = create_recurrent(kind, GGUF_SIZES, **ALL_ROUTED if kind == "qwen3_next" else {})
    usual, other = (
        unpacked(open_gguf(write_recurrent(tmp_path / f"{way}.gguf", model, other=way)))
        for way in (False, True)
    )
    assert_matches(usual, model, 0.02)
    assert np.array_equal(all_logits(usual, TOKENS[:40]), all_logits(other, TOKENS[:40]))


@pytest.mark.parametrize(("kind", "gguf"), [("qwen3_5", False), ("qwen3_5_moe_text", True)])
def test_packed_files_match_at_f16_and_decode_with_sparsity(tmp_path, kind, gguf):
    model, text = create_recurrent(kind, GGUF_SIZES), tmp_path / "calibration.txt"
    source = write_recurrent(tmp_path / "m.gguf", model) if gguf else save_model(model, tmp_path)
    text.write_text(" ".join(map(str, TOKENS[:160])))
    packed = PackedFile(hotcold.prepare(source, weights="f16", text=text, threads=1, quiet=True))
    exact = Transformer(NotingCpu(1), packed.config, packed.outer(), packed.layers())
    assert_matches(exact, model, 0.02)

    path = hotcold.prepare(source, text=text, threads=1, quiet=True)
    llm = hotcold.load(path, threads=1, sparsity=0.3)
    assert len(llm.generate(TOKENS[:60], 8, ignore_eos=True).token_ids) == 8
    assert all(tally.skipped for tally in llm.loaded.transformer.tallies())
    logits, truth = llm.logits(TOKENS[:120], 20), all_logits(exact, TOKENS[:120])
    assert np.corrcoef(logits[20:].ravel(), truth[20:].ravel())[0, 1] > 0.8


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    model = create_recurrent("qwen3_5_text", GGUF_SIZES)
    return model, save_model(model, tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types = .* is not supported"),
        ({"linear_num_key_heads": 4}, "6 recurrent value heads cannot share 4 key heads"),
        ({"linear_value_head_dim": 20}, "head size 20 is not supported"),
        ({"linear_conv_kernel_dim": 4}, r"conv1d.weight' has shape \(208, 1, 3\)"),
        ({"linear_conv_kernel_dim": 40}, "a convolution can span 16 tokens, not 40"),
        ({"linear_num_value_heads": 10**15}, "in_proj_qkv.weight' has shape"),
        ({"num_attention_heads": 10**15}, "q_proj.weight' has shape"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu' is not supported"),
    ],
)
def test_a_bad_checkpoint_is_refused(dense, tmp_path, settings, message):
    folder = shutil.copytree(dense[1], tmp_path / "model")
    edit_json(folder / "config.json", **settings)
    with pytest.raises(ModelError, match=message):
        Checkpoint(locate(folder))


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({"ssm.group_count": None}, {}, "ssm.group_count is missing"),
        ({"ssm.inner_size": 100}, {}, "a multiple of the 6 heads"),
        ({"nextn_predict_layers": 4}, {}, "fewer than the 4 blocks"),
        ({"attention.recurrent_layers": [True]}, {}, "a flag for each of the 4 blocks"),
        ({"attention.recurrent_layers": None}, {}, "missing the tensor 'blk.1.attn_qkv.weight'"),
        ({"rope.dimension_count": 15}, {}, "rope.dimension_count = 15 is not supported"),
        ({}, {"blk.2.ssm_a": np.ones(6)}, "the state would grow"),
        ({}, {"blk.0.ssm_beta.bias": np.ones(6)}, "the rates of blk.0 have a bias"),
        ({}, {"blk.0.attn_gate.weight": None}, "missing the tensor 'blk.0.attn_gate.weight'"),
    ],
)
def test_a_bad_gguf_file_is_refused(dense, tmp_path, keys, changes, message):
    with pytest.raises(ModelError, match=message):
        open_gguf(write_recurrent(tmp_path / "m.gguf", dense[0], keys=keys, changes=changes))
