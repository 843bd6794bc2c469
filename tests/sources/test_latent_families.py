"""DeepSeek-V3 and GLM-4.7-Flash from every kind of file, against transformers."""

import gguf
import numpy as np
import pytest
import torch
from families import edit_tensors, longrope, truth_of
from gguf_files import metadata_of, open_gguf, write
from latent_families import LATENT, create_latent
from mixture_families import create_mixture
from nemotron_families import create_nemotron, save_as_published
from test_fp8 import BLOCKS, assert_same_logits, in_fp8
from test_mixture_families import GGUF_SIZES, TOKENS, assert_matches, logits_of
from tiny_transformers import save_model

from hotcold.errors import ModelError
from hotcold.sources import families
from hotcold.sources.families import deepseek_gguf
from hotcold.sources.reader import Checkpoint
from hotcold.sources.settings import Settings
from hotcold.sources.source import locate

KEYS = {"rope.dimension_count": 8, "attention.kv_lora_rank": 32, "attention.q_lora_rank": 40}
KEYS |= {"context_length": 2048, "feed_forward_length": 200, "leading_dense_block_count": 1}
KEYS |= {"expert_count": 8, "expert_used_count": 3, "expert_feed_forward_length": 40}
KEYS |= {"expert_shared_count": 1, "expert_weights_scale": 2.5, "expert_weights_norm": True}
KEYS |= {"expert_group_count": 4, "expert_group_used_count": 2, "rope.freq_base": 3e4}
KEYS |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0}
KEYS |= {"rope.scaling.original_context_length": 256, "rope.scaling.yarn_log_multiplier": 0.07}
JOINED = {"attention.key_length": 28, "attention.value_length": 12}
SPLIT = {f"{key}_mla": size for key, size in JOINED.items()}
SPLIT |= {"attention.key_length": 40, "attention.value_length": 32, "attention.head_count_kv": 1}


@pytest.mark.parametrize("name", LATENT)
def test_checkpoints_give_transformers_logits(tmp_path, name):
    model = create_latent(name)
    assert_matches(Checkpoint(locate(save_model(model, tmp_path))), model)


def test_all_layers_may_be_dense(tmp_path):
    model = create_latent("deepseek_v3", first_k_dense_replace=3)
    logits = logits_of(Checkpoint(locate(save_model(model, tmp_path))))
    assert np.abs(logits - truth_of(model)(TOKENS)).max() < 0.02


def test_earlier_families_route_in_groups_too(tmp_path):
    groups = {"n_group": 2, "topk_group": 1}
    glm, nemotron = create_mixture("glm4_moe", **groups), create_nemotron("latent", **groups)
    assert_matches(Checkpoint(locate(save_model(glm, tmp_path / "glm"))), glm)
    assert_matches(Checkpoint(locate(save_as_published(nemotron, tmp_path / "nemotron"))), nemotron)


def test_fp8_blocks_are_decoded_and_a_layer_that_drafts_is_passed_over(tmp_path):
    folder = save_model(create_latent("deepseek_v3"), tmp_path / "model")
    plain = in_fp8(folder, BLOCKS, (32, 64), "_scale_inv", chosen=lambda name: "_proj" in name)
    draft = {"model.layers.2.eh_proj.weight": torch.ones(96, 192)}
    edit_tensors(folder / "model.safetensors", draft)
    assert_same_logits(folder, plain)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "group_limited_greedy"}, "topk_method"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 192}, "head_dim"),
        ({"qk_rope_head_dim": 20}, "qk_rope_head_dim"),
        ({"kv_lora_rank": 100}, "latent of size 100"),
        ({"n_group": 3, "topk_group": 1}, "64 experts cannot form 3 groups"),
        ({"n_group": 32, "topk_group": 1}, "cannot pick 4 experts in 1 of 32 groups"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        (longrope(32), "rope_type = 'longrope'"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(changes, message):
    values = GGUF_SIZES | {"model_type": "glm4_moe_lite"} | changes
    with pytest.raises(ModelError, match=f"^config.json.*{message}"):
        families.describe(Settings(values, "config.json"))


def write_deepseek2(path, model, keys):
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, 2), {}
    for name, tensor in model.state_dict().items():
        name, values = name.replace("correction_bias", "correction.bias"), tensor.numpy()
        parts = {name: values}
        if name.endswith("experts.gate_up_proj"):
            halves = zip(("gate", "up"), np.split(values, 2, axis=1), strict=True)
            parts = {name.replace("gate_up", half): rows for half, rows in halves}
        elif "kv_b_proj" in name and "attention.key_length_mla" in keys:
            still, heads = np.split(values.reshape(4, -1, 32), [20], axis=1)
            parts = {name.replace("kv_b", "k_b"): still.mT, name.replace("kv_b", "v_b"): heads}
        for part, array in parts.items():
            whole = f"{part}.weight" if part.endswith("_proj") else part
            tensors[names.get_name(whole, (".weight", ".bias"))] = array
    write(path, metadata_of("deepseek2", **KEYS | keys), tensors)
    return path


@pytest.fixture(scope="module")
def deepseek():
    return create_latent("deepseek_v3", GGUF_SIZES)


@pytest.mark.parametrize("keys", [JOINED, SPLIT], ids=["joined", "split"])
def test_gguf_files_give_transformers_logits(tmp_path, deepseek, keys):
    assert_matches(open_gguf(write_deepseek2(tmp_path / "m.gguf", deepseek, keys)), deepseek)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention.temperature_scale": 0.1}, "temperature_scale"),
        ({"expert_gating_func": 3}, "expert_gating_func = 3"),
        ({"expert_gating_func": 1}, "expert_group_count = 4"),
        ({"expert_group_used_count": None}, "expert_group_used_count is missing"),
        ({"rope.dimension_count": 32}, "dimension_count = 32"),
        ({"attention.value_length_mla": 16}, "has shape"),
    ],
)
def test_a_bad_gguf_file_is_refused(tmp_path, deepseek, keys, message):
    with pytest.raises(ModelError, match=message):
        open_gguf(write_deepseek2(tmp_path / "m.gguf", deepseek, SPLIT | keys))


def test_a_file_of_deepseek_v3s_shape_gets_the_groups_that_it_leaves_out(
    tmp_path, deepseek, monkeypatch
):
    stated = open_gguf(write_deepseek2(tmp_path / "stated.gguf", deepseek, SPLIT)).config
    groups = {key: KEYS[key] for key in deepseek_gguf._V3_GROUPS}
    silent = write_deepseek2(tmp_path / "silent.gguf", deepseek, SPLIT | dict.fromkeys(groups))
    assert open_gguf(silent).config != stated
    monkeypatch.setattr(deepseek_gguf, "_V3_SHAPE", (stated.width, KEYS["expert_count"]))
    monkeypatch.setattr(deepseek_gguf, "_V3_GROUPS", groups)
    assert open_gguf(silent).config == stated
