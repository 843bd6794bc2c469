"""config.json alone: defaults, old spellings, and what is refused before any download."""

import copy
import json
import math
from dataclasses import replace

import numpy as np
import pytest
from families import LINEAR, OWN_CODE, YARN
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hotcold.errors import ModelError
from hotcold.sources import families
from hotcold.sources.families import rotary
from hotcold.sources.settings import Settings

SIZES = {
    "vocab_size": 300,
    "hidden_size": 512,
    "intermediate_size": 200,
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
}
OWN_SIZES = {
    "gpt2": {"vocab_size": 300, "n_embd": 512, "n_layer": 30, "n_head": 32},
    "opt": SIZES | {"ffn_dim": 200},
    "gemma3": {"text_config": {"num_hidden_layers": 13}},
}
FACTORS = {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": [*range(2, 10)]}
LONGROPE = FACTORS | {"rope_type": "longrope", "original_max_position_embeddings": 256}
LONG = {"max_position_embeddings": 131072}
INDEX = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}  # no defaults
INDEX |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
ONLY_OURS = ("sparsellama", "bamboo")


def values_of(kind, changes):
    return OWN_SIZES.get(kind, SIZES) | {"model_type": kind} | changes


def config_of(values):
    return families.describe(Settings(values, "config.json")).config


def oracle_of(values):
    return AutoConfig.for_model(**copy.deepcopy(values))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *(
            (kind, INDEX if kind == "qwen4_exp_text" else {})
            for kind in [*families.FAMILIES, "gemma3"]
            if kind not in ONLY_OURS
        ),
        ("qwen4_moe_text", {"ple_layer_ids": [1], "eos_token_id": 2}),
        ("mistral", {"sliding_window": None, "rope_theta": 1e6, "torch_dtype": "bfloat16"}),
        ("qwen2", {"sliding_window": 64, "max_window_layers": 0}),
        ("qwen2", {"sliding_window": 64, "max_window_layers": 0, "use_sliding_window": True}),
        ("qwen3", {"use_sliding_window": True}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 1.0}}),
        ("phi3", LONG | {"rope_scaling": FACTORS | {"type": "su"}, "sliding_window": 262144}),
        ("phi3", LONG | {"rope_scaling": FACTORS | {"type": "yarn"}, "rope_theta": 25e4}),
        ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 2047}),
        ("gemma2", {"hidden_act": "gelu", "attn_logit_softcapping": None}),
        ("gemma3_text", {"sliding_window_pattern": 4, "rope_local_base_freq": 500.0}),
        ("gemma3_text", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 8}}),
        ("gemma3", {"text_config": {"rope_scaling": LINEAR, "sliding_window": 1024}}),
        ("falcon", {"n_embed": 256, "rope_theta": 5e5, "new_decoder_architecture": True}),
        ("gpt2", {"n_ctx": 1024, "n_inner": None}),
        ("gpt2", {"hidden_size": 256, "max_position_embeddings": 512}),
        ("qwen2_moe", {"use_sliding_window": True, "max_window_layers": 9}),
    ],
)
def test_a_config_means_what_transformers_would_save_for_it(kind, changes):
    values = values_of(kind, changes)
    saved = json.loads(oracle_of(values).to_json_string(use_diff=False))
    ours, theirs = (replace(config_of(found), end_tokens=()) for found in (values, saved))
    assert ours == theirs


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"factor": None},
        YARN | {"factor": 0.5},
        YARN | {"truncate": False, "beta_fast": 8, "beta_slow": 2},
        YARN | {"beta_fast": 1, "beta_slow": 1, "truncate": False},
        YARN | {"attention_factor": 0.9, "original_max_position_embeddings": 8},
        YARN | {"mscale": 1.0},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.7},
        LONGROPE,
        LONGROPE | {"factor": 3.0},
        LONGROPE | {"attention_factor": 1.3},
        LONGROPE | {"original_max_position_embeddings": 4096},
    ],
)
def test_scaled_positions_match_transformers(rope):
    values = values_of("llama", {"rope_parameters": rope})
    settings, plain = Settings(values, "config.json"), config_of(values_of("llama", {}))
    ours = rotary.read(settings, rotary.section(settings), 16, plain.context)
    long = ours.frequencies if ours.long_frequencies is None else ours.long_frequencies
    for length, frequencies in ((1, ours.frequencies), (10**6, long)):
        theirs, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](oracle_of(values), seq_len=length)
        np.testing.assert_allclose([*frequencies, ours.gain], [*theirs, gain], rtol=2e-6)


def test_yarn_lengthens_a_context_that_was_left_as_it_was():
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert config_of(values_of("qwen2", {"rope_scaling": rope})).context == 131072


def test_yarns_attn_factor_is_ignored_as_transformers_ignores_it():
    rope = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419}  # DeepSeek's
    values = values_of("qwen3", {"rope_scaling": rope})
    settings = Settings(values, "config.json")
    found = rotary.read(settings, rotary.section(settings), 128, config_of(values).context)
    assert found.gain == pytest.approx(1 + 0.1 * math.log(4))


@pytest.mark.parametrize("kind", ["falcon", "phi3", "gpt2", "mistral", "qwen2", "gemma3"])
def test_a_checkpoints_own_code_is_passed_over(kind):
    assert config_of(values_of(kind, {"auto_map": OWN_CODE})) == config_of(values_of(kind, {}))


def test_another_model_that_borrows_a_familys_type_is_refused():
    renamed = {"architectures": ["MiniCPMForCausalLM"]}
    assert config_of(values_of("llama", renamed)) == config_of(values_of("llama", {}))
    with pytest.raises(ModelError, match="MiniCPMForCausalLM.* own code"):
        config_of(values_of("llama", renamed | {"auto_map": OWN_CODE}))


def test_quantization_is_also_found_in_the_text_config():
    values = values_of("gemma3", {})
    values["text_config"]["quantization_config"] = {"quant_method": "awq"}
    with pytest.raises(ModelError, match="'awq' .* already quantized"):
        config_of(values)


def test_other_names_for_a_rectifier():
    assert config_of(values_of("falcon", {"hidden_act": "relu"})).activation == "relu"
    plain = config_of(values_of("sparsellama", {"hidden_act": "relu", "hidden_act_param": 0.01}))
    assert (plain.activation, plain.first_neurons.relu_threshold) == ("relu", 0)


@pytest.mark.parametrize("kind", ["deepseek_v2", "llama4", "phimoe"])
def test_other_mixtures_of_experts_are_refused_as_such(kind):
    with pytest.raises(ModelError, match=f"'{kind}' with .* is a mixture of experts"):
        config_of(AutoConfig.for_model(kind).to_dict())


@pytest.mark.parametrize("method", ["gptq", "awq", "mxfp4", "bitsandbytes", "compressed-tensors"])
@pytest.mark.parametrize("kind", ["qwen3", "gemma3"])
def test_quantized_repositories_point_to_the_original(kind, method):
    with pytest.raises(ModelError, match=f"'{method}' .* already quantized: use the original"):
        config_of(values_of(kind, {"quantization_config": {"quant_method": method}}))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        *((kind, {}, f"model_type = '{kind}'") for kind in ("bert", "t5", "phi", "gemma", "bloom")),
        ("falcon", {"alibi": True}, "alibi = True"),
        ("falcon", {"new_decoder_architecture": True, "parallel_attn": False}, "parallel_attn"),
        ("falcon", {"num_ln_in_parallel_attn": 2}, "num_ln_in_parallel_attn"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"architectures": ["GPT2Model"]}, "GPT2Model"),
        ("gpt2", {"n_layer": 10**9}, "n_layer is 1000000000"),
        ("gpt2", {"n_head": 128}, "head size 4"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ("sparsellama", {"hidden_act": "shiftrelu"}, "hidden_act = 'shiftrelu'"),
        ("sparsellama", {"hidden_act": "fatrelu"}, "hidden_act_param is missing"),
        ("bamboo", {"hidden_act": "silu"}, "hidden_act = 'silu'"),
        ("llama", {"per_layer_config": {"3": {"intermediate_size": 8}}}, "per_layer_config"),
        ("llama", {"rope_scaling": LINEAR | {"factor": 1e-300}}, "out of range"),
        ("mistral", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("qwen2", {"partial_rotary_factor": 0.5, "rope_scaling": YARN}, "partial_rotary_factor"),
        ("qwen3", {"layer_types": ["linear_attention"] * 30}, "layer_types"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "architectures"),
        ("nemotron", {"partial_rotary_factor": 0.2}, "partial_rotary_factor"),  # an odd number
        ("phi3", {"rope_scaling": LONGROPE | {"long_factor": [1]}}, "long_factor must be 8"),
        ("glm4_moe", {"n_group": 5, "topk_group": 2}, "cannot form 5 groups"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"head_dim": 16, "rope_scaling": LONGROPE}, "rope_scaling"),
    ],
)
def test_refused_by_name(kind, changes, message):
    with pytest.raises(ModelError, match=f"^config.json.*{message}"):
        config_of(values_of(kind, changes))
