"""Qwen4 against transformers past its index's budget, from checkpoints and from GGUF files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from comparisons import TOKENS, kl
from families import SIZES, edit_json, edit_tensors, truth_of
from gguf_files import convert, open_gguf, write
from qwen4_families import END, QWEN4, create_qwen4
from safetensors.torch import load_file
from streaming import WEIGHTS, prepare
from test_nemotron_h import CONVERTER, needs_converter
from test_recurrent_families import unpacked
from tiny_transformers import save_model

from benchmarks.common.synthetic_qwen4 import FLASH_NEXT
from benchmarks.quality.mixture_fidelity import FollowedPicks, NotingCpu, all_logits
from hotcold.errors import ModelError
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Transformer
from hotcold.sources import families
from hotcold.sources.gguf.file import GgufFile
from hotcold.sources.gguf.header import Header
from hotcold.sources.reader import Checkpoint
from hotcold.sources.settings import Settings
from hotcold.sources.source import locate

TEXT = [*TOKENS[:90], END, *TOKENS[90:140], END, END, 9, END, *TOKENS[140:200]]
TABLE = "model.language_model.layers.1.ple.ple_embedding."


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each type, its model and its folder."""
    models = {kind: create_qwen4(kind, SIZES | {"vocab_size": 304}) for kind in QWEN4}
    return {k: (m, save_model(m, tmp_path_factory.mktemp(k))) for k, m in models.items()}


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved["qwen4_exp"][1], tmp_path / "copy")


def unpacked_logits(folder):
    return all_logits(unpacked(Checkpoint(locate(folder))), TEXT)


@pytest.mark.parametrize("kind", QWEN4)
def test_packed_files_match_transformers_at_f16(saved, kind):
    model, folder = saved[kind]
    packed = PackedFile(prepare(folder, weights="f16"))
    ours = Transformer(NotingCpu(1), packed.config, packed.outer(), packed.layers())
    logits = all_logits(ours, TEXT)
    with FollowedPicks(ours.backend.noted) as followed:  # they differ only in near ties
        truth = truth_of(model)(TEXT)
    assert np.max(followed.gaps, initial=0) < 0.003
    assert kl(truth, logits).mean() < 0.001
    # Rounding can also turn a near tie between two groups of positions, but only at a few tokens.
    assert np.quantile(np.abs(logits - truth).max(axis=1), 0.9) < 0.02
    assert np.quantile(np.abs(unpacked_logits(folder) - truth).max(axis=1), 0.9) < 0.02


def test_the_outer_configs_end_token_does_not_end_ngrams(saved, copy):
    edit_json(copy / "config.json", eos_token_id=[TEXT[5]])
    assert np.array_equal(unpacked_logits(copy), unpacked_logits(saved["qwen4_exp"][1]))


def test_a_table_may_be_whole_or_in_fp8_with_one_scale(copy):
    stored, name = load_file(copy / WEIGHTS), f"{TABLE}ngram_embedding"
    small = {n: (4 * t).to(torch.float8_e4m3fn) for n, t in stored.items() if n.startswith(name)}
    assert len(small) == 5
    edit_tensors(copy / WEIGHTS, small | {f"{name}.weight_scale": torch.tensor([0.25])})
    in_fp8, whole = unpacked_logits(copy), torch.cat([small[n].float() / 4 for n in sorted(small)])
    gone = dict.fromkeys([*small, f"{name}.weight_scale"])
    edit_tensors(copy / WEIGHTS, gone | {f"{name}.weight": whole})
    assert np.array_equal(unpacked_logits(copy), in_fp8)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("ngram_embedding.shard_3.weight", None, "missing the tensor .*shard_3"),
        ("ngram_embedding.shard_3.weight", torch.ones(9, 8), "shard_3.weight' has shape"),
        ("ngram_embedding.weight", torch.ones(9, 40), "embedding.weight' has shape"),
        ("layer_multipliers", torch.tensor([3, 5, 7]), "multipliers' does not follow from .*seed"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(copy, name, tensor, message):
    edit_tensors(copy / WEIGHTS, {TABLE + name: tensor})
    with pytest.raises(ModelError, match=message):
        Checkpoint(locate(copy))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("output_gate_type", "gelu"),
        ("hidden_act", "relu"),
        ("hc_count", 1),
        ("indexer_kv_heads", 2),
        ("indexer_n_heads", None),
        ("indexer_budget", 2047),
        ("indexer_head_dim", 32),
        ("layer_types", ["sliding_attention"] * 48),
        ("ple_layer_ids", [0]),
        ("ple_layer_ids", [49]),
        ("ple_embed_dim", 2561),
        ("ple_conv_kernel_size", 1),
        ("ngram_size", 1),
        ("heads_per_ngram", 10**6),
        ("ngram_vocab_size_base", 2**40),
        ("eos_token_id", None),
    ],
)
def test_settings_are_refused_by_name(key, value):
    with pytest.raises(ModelError, match=key):
        families.describe(Settings(FLASH_NEXT | {key: value}, "config.json"))


def test_the_published_shape_has_its_published_sizes():
    config = families.describe(Settings(FLASH_NEXT, "config.json")).config
    assert config.parameters == pytest.approx(125e9, rel=0.01)
    table = config.layer_specs[1].ngrams
    assert table.count + -table.count % 128 == 128 * 2_500_012  # its shards
    assert config.ngram_weights == pytest.approx(51.2e9, rel=0.001)


@pytest.fixture(scope="module")
def converted(saved, tmp_path_factory):
    folder = shutil.copytree(saved["qwen4_exp"][1], tmp_path_factory.mktemp("gguf") / "qwen4_exp")
    convert(Path(CONVERTER), [folder])
    assert not (error := folder / "error.txt").exists(), error.read_text()[-1000:]
    return folder


@needs_converter
@pytest.mark.parametrize("way", ["plain", "fused"])
def test_llama_cpps_files_give_the_checkpoints_logits(converted, way):
    logits = all_logits(unpacked(open_gguf(converted / f"{way}.gguf")), TEXT)
    assert np.abs(logits - unpacked_logits(converted)).max() < 0.001


def rewritten(converted, path, keys):
    header, file = Header(plain := converted / "plain.gguf"), GgufFile([plain])
    metadata = header.metadata | {f"qwen4exp.{key}": value for key, value in keys.items()}
    multipliers = "qwen4exp.ple.layer_multipliers"
    metadata[multipliers] = [value % 2**31 for value in metadata[multipliers]]  # `write` has int32
    write(path, metadata, {name: file.stack(name) for name in header.entries})
    return open_gguf(path)


@needs_converter
def test_a_gguf_files_keys_are_followed_or_refused(converted, tmp_path):
    source = rewritten(converted, tmp_path / "m.gguf", {"attention.compress_ratios": [0, 0, 8]})
    assert source.config.layer_specs[-1].parts[0].index.group == 8
    wrong = {"ple.head_offsets": [0, 1, 2, 3], "ple.layers": [0, 1], "hyper_connection.count": 1}
    for key, value in wrong.items():
        with pytest.raises(ModelError, match=key):
            rewritten(converted, tmp_path / f"{key}.gguf", {key: value})


@needs_converter
def test_a_gguf_file_is_prepared_as_its_checkpoint_is(converted):
    sources = converted / "plain.gguf", converted
    ours, theirs = (PackedFile(prepare(source)) for source in sources)
    (name,) = ours.ngram_tensors
    assert np.array_equal(ours.file.array(name), theirs.file.array(name))
