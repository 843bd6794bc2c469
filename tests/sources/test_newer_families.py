"""Gemma 4, gpt-oss and Ministral 3 against transformers, past the window and position 1,000."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from families import edit_json, edit_tensors, truth_of
from gguf_files import open_gguf
from gguf_newer import write_newer
from newer_families import NEWER, create_newer, save_in_mxfp4, with_mxfp4_experts
from test_recurrent_families import GGUF_SIZES, TOKENS, assert_matches, unpacked
from tiny_transformers import save_model
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import hotcold
from benchmarks.quality.mixture_fidelity import NotingCpu, all_logits
from hotcold.backends import _native
from hotcold.backends.cpu import CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.errors import ModelError
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Transformer
from hotcold.offline.prepare import Preparation
from hotcold.offline.recipe import make_recipe
from hotcold.offline.resources import disk_bytes
from hotcold.parts.common.weights import Cutoff, Site
from hotcold.rows.mxfp4 import Mxfp4
from hotcold.rows.widths import PUBLISHED_BITS
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import locate

UNWRAPPED = ("gemma4", "gemma4-experts", "gpt-oss", "ministral3")


def prepared(source, folder, **options):
    (text := folder / "calibration.txt").write_text(" ".join(map(str, TOKENS[:160])))
    return hotcold.prepare(source, text=text, threads=1, quiet=True, **options)


@pytest.mark.parametrize("name", NEWER)
def test_checkpoints_give_transformers_logits(tmp_path, name):
    model = create_newer(name)
    assert_matches(unpacked(Checkpoint(locate(save_model(model, tmp_path)))), model, 0.02)


@pytest.mark.parametrize("name", UNWRAPPED)
def test_gguf_files_match_at_f16_and_decode_with_sparsity(tmp_path, name):
    model = create_newer(name, GGUF_SIZES)
    source = write_newer(tmp_path / "m.gguf", model)
    packed = PackedFile(prepared(source, tmp_path, weights="f16"))
    exact = Transformer(NotingCpu(1), packed.config, packed.outer(), packed.layers())
    assert_matches(exact, model, 0.03)
    assert packed.manifest.levels[0].kl < 1e-3  # measured a layer at a time

    llm = hotcold.load(prepared(source, tmp_path), threads=2, sparsity=0.3)
    result = llm.generate(TOKENS[:60], 8, ignore_eos=True)
    assert result.usage.skipped > 0.1
    stepped = llm.logits(TOKENS[:60] + result.token_ids, 60)  # in one chunk, with the same bits
    assert stepped[59:-1].argmax(axis=1).tolist() == result.token_ids
    logits, truth = llm.logits(TOKENS[:120], 20), all_logits(exact, TOKENS[:120])
    assert np.corrcoef(logits[20:].ravel(), truth[20:].ravel())[0, 1] > 0.8


def test_gemma_4_as_it_is_published(tmp_path):
    """Its config has two keys for the full layers' heads, and KV sharing leaves unused weights."""
    model = create_newer("gemma4-experts")
    save_model(model, tmp_path)
    older = {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1}
    edit_json(tmp_path / "config.json", **older)
    unused = {"model.layers.3.self_attn.k_proj.weight": torch.ones(32, 96)}
    edit_tensors(tmp_path / "model.safetensors", unused)
    assert_matches(unpacked(Checkpoint(locate(tmp_path))), model, 0.02)


@pytest.mark.parametrize("gguf", [False, True])
def test_mxfp4_experts_are_kept_bit_for_bit_at_their_own_size(tmp_path, gguf):
    model = create_newer("gpt-oss", GGUF_SIZES, intermediate_size=64)
    published, name = with_mxfp4_experts(model), "model.layers.1.mlp.experts.down_proj"
    parts = published[f"{name}_blocks"], published[f"{name}_scales"]
    values = convert_moe_packed_tensors(*parts, dtype=torch.float32).numpy()
    source = (
        write_newer(tmp_path / "m.gguf", model, True) if gguf else save_in_mxfp4(model, tmp_path)
    )
    path = prepared(source, tmp_path)
    for expert, expected in zip(
        list(PackedFile(path).layers())[1].experts.each, values, strict=True
    ):
        assert np.array_equal(expert.down.rows.decode(), expected)
        assert 8 * expert.down.rows.data.nbytes / expected.size == 4.25
    llm, truth = hotcold.load(path, threads=2, sparsity=0.2), truth_of(model)(TOKENS[:120])
    assert np.corrcoef(llm.logits(TOKENS[:120], 20).ravel(), truth.ravel())[0, 1] > 0.8


def test_mxfp4_experts_are_quantized_again_only_below_their_own_bits(tmp_path):
    model = create_newer("gpt-oss", GGUF_SIZES, intermediate_size=64)
    source, text = save_in_mxfp4(model, tmp_path / "model"), tmp_path / "text"
    text.write_text(" ".join(map(str, range(200))))
    kept, smaller = (
        next(PackedFile(hotcold.prepare(source, bits=bits, text=text, quiet=True)).layers())
        .experts.each[0]
        .down
        for bits in (PUBLISHED_BITS, PUBLISHED_BITS - 0.05)
    )
    assert kept.rows.name == "mxfp4_t" and smaller.rows.name == "rotated"
    assert smaller.rows.bits().mean() < PUBLISHED_BITS
    expected = kept.rows.decode()[smaller.order]
    assert np.linalg.norm(smaller.rows.decode() - expected) < 0.2 * np.linalg.norm(expected)


def test_mxfp4_experts_need_only_their_own_room_on_disk(tmp_path, monkeypatch):
    model = create_newer("gpt-oss", GGUF_SIZES, intermediate_size=64)
    source, text = save_in_mxfp4(model, tmp_path / "model"), tmp_path / "text"
    text.write_text(" ".join(map(str, range(200))))
    job = Preparation(locate(source), make_recipe("q8"), None, None, 1, True, sized=True).job
    free = disk_bytes(replace(job, kept_experts=False)) - 1
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    hotcold.prepare(source, weights="q8", text=text, quiet=True)
    with pytest.raises(hotcold.Error, match="MB free"):
        hotcold.prepare(source, weights="f16", text=text, quiet=True)


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_mxfp4_kernels_give_the_same_bits_and_follow_the_reference(tokens):
    random = np.random.default_rng(0)
    nibbles = random.integers(0, 16, (330, 9, 32), np.uint8)
    site = Site.of(Mxfp4.of(nibbles, random.integers(118, 126, (330, 9), np.uint8)).transposed())
    inputs = random.standard_normal((tokens, 288), np.float32), Cutoff(0.5), np.ones(tokens, bool)
    expected, found = ReferenceBackend().project(site, *inputs), []
    for kernels in _native.instruction_sets():
        for method in ("sparse", "dense"):
            cpu = CpuBackend(2, kernels)
            cpu.native.use(method)
            found.append(cpu.project(cpu.load_site(site), *inputs))
    assert all(np.array_equal(found[0], other) for other in found)
    assert np.abs(found[0] - expected).max() < 0.005 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gemma4", {"num_kv_shared_layers": 3}, "3 layers have no keys and values to share"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}, "one shape of heads"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"hidden_size_per_layer_input": 16}, "embed_tokens_per_layer.weight' has shape"),
        ("gemma4-experts", {"top_k_experts": 9}, "cannot pick 9 of 8"),
        ("gpt-oss", {"swiglu_limit": 5}, "swiglu_limit = 5 is not supported"),
        ("gpt-oss", {"num_local_experts": 7}, "router.weight' has shape"),
        ("ministral3", {"quantization_config": {"quant_method": "mxfp4"}}, "'mxfp4' says"),
    ],
)
def test_a_bad_checkpoint_is_refused(tmp_path, name, settings, message):
    save_model(create_newer(name), tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(ModelError, match=message):
        Checkpoint(locate(tmp_path))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention.key_length_swa": None}, "key_length_swa is missing"),
        ({"attention.shared_kv_layers": 4}, "no keys and values to share"),
        ({"feed_forward_length": [200, 400, 400, 400]}, "blk.1.ffn_gate.weight' has shape"),
    ],
)
def test_a_bad_gguf_file_is_refused(tmp_path, keys, message):
    keys = {"feed_forward_length": [200, 200, 400, 400]} | keys
    model = create_newer("gemma4", GGUF_SIZES)
    path = write_newer(tmp_path / "m.gguf", model, keys=keys)
    if "blk.1" in message:  # the list's first and last entries stand for the rest
        model.model.layers[1].mlp = model.model.layers[2].mlp
        path = write_newer(tmp_path / "m.gguf", model, keys=keys)
    with pytest.raises(ModelError, match=message):
        open_gguf(path)
