"""Nemotron-H against transformers, and its GGUF files against its checkpoints.

llama.cpp's own converter writes those. HOTCOLD_TEST_CONVERTER names the folder that holds it.
"""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from families import SIZES, edit_json, edit_tensors, truth_of
from gguf_files import convert, open_gguf, write
from nemotron_families import NEMOTRON, create_nemotron, save_as_held, save_as_published
from safetensors.torch import load_file
from test_recurrent_families import TOKENS, assert_matches, unpacked

import hotcold
from benchmarks.quality.mixture_fidelity import NotingCpu, all_logits, differences
from hotcold.errors import ModelError
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Transformer
from hotcold.sources import families
from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.header import Header
from hotcold.sources.reader import Checkpoint
from hotcold.sources.settings import Settings
from hotcold.sources.source import locate

CONVERTER = os.environ.get("HOTCOLD_TEST_CONVERTER") or os.environ.get("HOTCOLD_LLAMA_CPP")
needs_converter = pytest.mark.skipif(not CONVERTER, reason="HOTCOLD_TEST_CONVERTER is not set")
WIDE = SIZES | {"vocab_size": 304}  # the converter rounds a vocabulary up to a multiple of 8


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """For each name, its model and its folder."""
    models = {name: create_nemotron(name, WIDE) for name in NEMOTRON}
    return {
        name: (model, save_as_published(model, tmp_path_factory.mktemp(name)))
        for name, model in models.items()
    }


@pytest.mark.parametrize("spelling", ["published", "held"])
@pytest.mark.parametrize("name", NEMOTRON)
def test_packed_files_match_transformers_at_f16(published, tmp_path, name, spelling):
    model, folder = published[name]
    if spelling == "held":
        folder = save_as_held(model, tmp_path / "held")
    names = " ".join(load_file(folder / "model.safetensors"))
    assert ("backbone." in names) == (spelling == "published")
    assert (".experts.7." in names) == (spelling == "published" and name != "dense")
    (text := tmp_path / "calibration.txt").write_text(" ".join(map(str, TOKENS[:160])))
    packed = PackedFile(hotcold.prepare(folder, weights="f16", text=text, threads=1, quiet=True))

    def exact():
        return Transformer(NotingCpu(1), packed.config, packed.outer(), packed.layers())

    assert_matches(exact(), model, 0.02)
    freely = differences(all_logits(exact(), TOKENS), torch.tensor(truth_of(model)(TOKENS)))
    assert freely["kl"] < 0.001


@pytest.mark.parametrize(
    "settings",
    [
        {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "mlp_hidden_act": "gelu"},
        {"time_step_limit": (0.2, 0.5), "tie_word_embeddings": True, "layer_norm_epsilon": 0.1},
    ],
)
def test_other_arithmetic_is_followed(tmp_path, settings):
    model = create_nemotron("latent", hybrid_override_pattern="*M-E", **settings)
    save_as_published(model, tmp_path)
    edit_tensors(tmp_path / "model.safetensors", {"mtp.layers.0.enorm.weight": torch.ones(96)})
    assert_matches(unpacked(Checkpoint(locate(tmp_path))), model, 0.02)


def config_of(**values):
    return families.describe(Settings(values | {"model_type": "nemotron_h"}, "config.json")).config


def test_older_keys_override_the_newer():
    newer = {"n_groups": 2, "conv_kernel": 3, "time_step_limit": [0.1, 2.0]}
    older = {"mamba_n_groups": 4, "mamba_d_conv": 2, "mamba_dt_limit": [0.2, math.inf]}
    config = config_of(layers_block_type=["mamba", "attention"], **newer, **older)
    (mamba,), (attention,) = (layer.parts for layer in config.layer_specs)
    assert (mamba.groups, mamba.taps, mamba.least_step, mamba.most_step) == (4, 2, 0.2, 0)
    assert not any(attention.frequencies)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_group": 3, "topk_group": 2}, "experts cannot form 3 groups"),
        ({"hybrid_override_pattern": "EM*X"}, r"hybrid_override_pattern = 'EM\*X' is not"),
        ({"hybrid_override_pattern": "M" * 5000}, "is 5000; the most is 4096"),
        ({"layers_block_type": ["moe", "conv"]}, "layers_block_type = .* is not supported"),
        ({"mamba_hidden_act": "relu"}, "mamba_hidden_act = 'relu' is not supported"),
        ({"time_step_limit": [0.5, 0.1]}, "time_step_limit = .* is not supported"),
        ({"time_step_limit": [0, 0]}, "time_step_limit: greatest must be a positive number"),
        ({"n_groups": 4}, "6 Mamba heads cannot form 4 groups"),
        ({"moe_latent_size": 96}, "moe_latent_size = 96 is not supported"),
        ({"mamba_num_heads": 10**15}, "in_proj.weight' has shape"),
        ({"use_conv_bias": False}, "does not account for: 'backbone.layers.1.mixer.conv1d.bias'"),
    ],
)
def test_a_bad_checkpoint_is_refused(published, tmp_path, settings, message):
    folder = shutil.copytree(published["latent"][1], tmp_path / "model")
    edit_json(folder / "config.json", **settings)
    with pytest.raises(ModelError, match=message):
        Checkpoint(locate(folder))


@pytest.fixture(scope="module")
def converted(published):
    convert(Path(CONVERTER), [folder for _, folder in published.values()])
    return {name: folder for name, (_, folder) in published.items()}


@needs_converter
@pytest.mark.parametrize("name", NEMOTRON)
def test_llama_cpps_files_give_the_checkpoints_logits(converted, name):
    folder = converted[name]
    assert not (error := folder / "error.txt").exists(), error.read_text()[-1000:]
    architecture = Header(folder / "plain.gguf").metadata["general.architecture"]
    assert architecture == ("nemotron_h" if name == "dense" else "nemotron_h_moe")
    truth = all_logits(unpacked(Checkpoint(locate(folder))), TOKENS[:200])
    for way in ("plain", "fused"):
        logits = all_logits(unpacked(open_gguf(folder / f"{way}.gguf")), TOKENS[:200])
        assert np.abs(logits - truth).max() < 0.001


@needs_converter
@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({"expert_group_count": 3}, {}, "experts cannot form 3 groups"),
        ({"expert_used_count": [3, 0, 0, 2]}, {}, "expert_used_count = .*the same in all layers"),
        ({"feed_forward_length": [72]}, {}, "a count for each of the 4 layers"),
        ({"feed_forward_length": [0] * 4}, {}, "use the original weights"),
        ({"moe_latent_size": None}, {}, "blk.0.ffn_up_exps.weight' has shape"),
        ({}, {"blk.1.ssm_a": np.ones((6, 1))}, "the state would grow"),
    ],
)
def test_a_bad_gguf_file_is_refused(converted, tmp_path, keys, changes, message):
    path = converted["latent"] / "plain.gguf"
    header, file = Header(path), GgufFile([path])
    metadata = header.metadata | {f"nemotron_h_moe.{key}": value for key, value in keys.items()}
    write(tmp_path / "m.gguf", metadata, {n: file.stack(n) for n in header.entries} | changes)
    with pytest.raises(ModelError, match=message):
        open_gguf(tmp_path / "m.gguf")
