"""Mixtures of experts from every kind of file, against transformers."""

import shutil

import numpy as np
import pytest
from families import create, edit_json, edit_tensors, truth_of
from gguf_files import NEURONS, VOCABULARY, WIDTH, open_gguf
from gguf_mixtures import write_mixture
from mixture_families import MIXTURES, MULTIPLIERS, create_mixture
from safetensors.torch import load_file, save_file
from tiny import DEFAULTS
from tiny_transformers import save_model

from benchmarks.quality.mixture_fidelity import FollowedPicks, NotingPicks, all_logits
from hotcold.backends.reference import ReferenceBackend
from hotcold.errors import ModelError
from hotcold.model.transformer import Transformer
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import locate

TOKENS = np.random.default_rng(0).integers(3, 290, 100).tolist()
GGUF_SIZES = DEFAULTS | {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "rms_norm_eps": 1e-5}
COUNTS = {"expert_count": 8, "expert_used_count": 3}
SCALES = {
    "embedding_scale": 3.0,
    "attention.scale": 0.11,
    "residual_scale": 0.6,
    "logit_scale": 1.7,
}
QWEN = COUNTS | {"expert_feed_forward_length": 72}
SHARED = {"expert_shared_feed_forward_length": 40}
WIDE_HEADS = {"attention.key_length": 32, "attention.sliding_window": 48}
# By model_type: what GGUF cannot say, the architecture, its keys, and how experts are stored.
GGUF = {
    "granitemoe": ({}, "granitemoe", COUNTS | SCALES, "stacked"),
    "granitemoeshared": ({}, "granitemoe", COUNTS | SCALES | SHARED, "fused"),
    "mixtral": ({}, "llama", COUNTS | WIDE_HEADS, "separate"),
    "olmoe": ({}, "olmoe", COUNTS, "stacked"),
    "glm4_moe": (
        {},
        "glm4moe",
        QWEN
        | {"attention.key_length": 32, "rope.dimension_count": 16, "leading_dense_block_count": 1}
        | {"expert_shared_count": 1, "expert_weights_scale": 1.5, "expert_weights_norm": True},
        "stacked",
    ),
    "qwen2_moe": ({"decoder_sparse_step": 1}, "qwen2moe", QWEN | SHARED, "stacked"),
    "qwen3_moe": (
        {"mlp_only_layers": [], "rope_parameters": None},
        "qwen3moe",
        QWEN | WIDE_HEADS | {"expert_gating_func": 1},
        "stacked",
    ),
}


class NotingReference(NotingPicks, ReferenceBackend):
    pass


def logits_of(source, backend=None):
    layers = [source.weights(index) for index in range(source.config.layers)]
    model = Transformer(backend or ReferenceBackend(), source.config, source.outer(), layers)
    return all_logits(model, TOKENS)


def assert_matches(source, model):
    """transformers follows our picks, which may differ from its own only in a near tie."""
    logits = logits_of(source, backend := NotingReference())
    with FollowedPicks(backend.noted) as followed:
        truth = truth_of(model)(TOKENS)
    assert len(followed.gaps) == len(backend.noted) > 0
    assert np.max(followed.gaps) < 0.003
    assert np.abs(logits - truth).max() < 0.02


@pytest.mark.parametrize("kind", MIXTURES)
def test_published_and_held_names_give_transformers_logits(tmp_path, kind):
    """All but Granite are published an expert at a time. transformers holds them stacked."""
    model = create_mixture(kind)
    published = save_model(model, tmp_path / "published")
    held = shutil.copytree(published, tmp_path / "held")
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, held / "model.safetensors")
    names = load_file(published / "model.safetensors").keys()
    assert any(".experts.7." in name or ".input_linear." in name for name in names)
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    assert_matches(Checkpoint(locate(published)), model)
    assert np.array_equal(*(logits_of(Checkpoint(locate(f))) for f in (published, held)))


@pytest.mark.parametrize("kind", GGUF)
def test_gguf_files_give_transformers_logits(tmp_path, kind):
    settings, architecture, keys, experts = GGUF[kind]
    model = create_mixture(kind, GGUF_SIZES, **settings)
    path = write_mixture(tmp_path / "m.gguf", model, architecture, keys, experts)
    assert_matches(open_gguf(path), model)


def test_dense_granite(tmp_path):
    settings = MULTIPLIERS | {
        "intermediate_size": NEURONS,
        "attention_bias": True,
        "mlp_bias": True,
    }
    model = create("granite", GGUF_SIZES, **settings)
    checkpoint = Checkpoint(locate(save_model(model, tmp_path / "model")))
    file = open_gguf(write_mixture(tmp_path / "m.gguf", model, "granite", SCALES))
    for source in (checkpoint, file):
        assert np.abs(logits_of(source) - truth_of(model)(TOKENS)).max() < 0.02


def test_a_layer_that_drafts_tokens_is_passed_over(tmp_path):
    model = create_mixture("glm4_moe")
    save_model(model, tmp_path)
    extra = {"model.layers.2.eh_proj.weight": model.lm_head.weight.detach()}
    edit_tensors(tmp_path / "model.safetensors", extra)
    assert_matches(Checkpoint(locate(tmp_path)), model)


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    return save_model(create_mixture("olmoe"), tmp_path_factory.mktemp("olmoe"))


@pytest.mark.parametrize(
    ("settings", "missing", "message"),
    [
        ({}, "0.up_proj", r"missing the tensor 'model.layers.1.mlp.experts.0.up_proj.weight'"),
        ({}, "7.down_proj", r"missing the tensor 'model.layers.1.mlp.experts.7.down_proj.weight'"),
        ({"num_experts": 6}, None, r"gate.weight' has shape \(8, 96\); the config implies \(6, 96"),
        ({"num_local_experts": 6}, None, "num_local_experts and num_experts disagree"),
        ({"num_experts": 10**9}, None, "num_experts = 1000000000 is not supported"),
        ({"num_experts_per_tok": 9}, None, "config.json: a token cannot pick 9 of 8 experts"),
        ({"num_experts_per_tok": 0}, None, "num_experts_per_tok must be a positive whole"),
        ({"clip_qkv": 8.0}, None, "clip_qkv = 8.0 is not supported"),
    ],
)
def test_a_bad_checkpoint_is_refused_in_one_line(olmoe, tmp_path, settings, missing, message):
    folder = shutil.copytree(olmoe, tmp_path / "model")
    edit_json(folder / "config.json", **settings)
    if missing:
        name = f"model.layers.1.mlp.experts.{missing}.weight"
        edit_tensors(folder / "model.safetensors", {name: None})
    with pytest.raises(ModelError, match=message) as raised:
        Checkpoint(locate(folder))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("keys", "changes", "message"),
    [
        ({}, {"blk.1.ffn_up.5.weight": None}, "missing the tensor 'blk.1.ffn_up.5.weight'"),
        ({"expert_count": 9}, {}, r"gate_inp.weight' has shape \(8, 64\); the model needs \(9, 64"),
        ({"expert_used_count": None}, {}, "expert_used_count is missing"),
        ({"expert_used_count": 9}, {}, "cannot pick 9 of 8 experts"),
        ({"expert_used_count": [2, 3]}, {}, "expert_used_count = .*the same in all layers"),
        ({"expert_group_count": 4}, {}, "expert_group_count = 4 is not supported"),
        ({}, {"blk.0.exp_probs_b.bias": np.ones(8)}, "not supported: 'blk.0.exp_probs_b.bias'"),
    ],
)
def test_a_bad_gguf_file_is_refused(tmp_path, keys, changes, message):
    model, keys = create_mixture("mixtral", GGUF_SIZES), COUNTS | WIDE_HEADS | keys
    path = write_mixture(tmp_path / "m.gguf", model, "llama", keys, "separate", changes)
    with pytest.raises(ModelError, match=message):
        open_gguf(path)
