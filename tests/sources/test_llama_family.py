import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import DEFAULTS
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from hotcold.errors import ModelError
from hotcold.sources.families import describe
from hotcold.sources.settings import Settings

BASE = DEFAULTS | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}


def config_of(changes):
    return describe(Settings(BASE | changes, "config.json")).config


def frequencies_of(config):
    return config.layer_specs[0].kv.rope.frequencies


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_theta": 1e3, "rope_parameters": {"rope_theta": 5e5}},
        {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 2e4}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3, "head_dim": 128},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}},
        {"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}},
        {"rope_scaling": LLAMA3 | {"mscale": 2}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_parameters": {"partial_rotary_factor": 0.5}},
        {"partial_rotary_factor": 0.5, "rope_interleaved": True},
        {"rope_scaling": LLAMA3, "original_max_position_embeddings": 128},
    ],
)
def test_frequencies_match_transformers(changes):
    oracle = LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(DEFAULTS | changes)))
    np.testing.assert_allclose(frequencies_of(config_of(changes)), oracle.inv_freq, rtol=2e-6)


def test_defaults_match_transformers():
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    given = {key: DEFAULTS[key] for key in (*sizes, "num_attention_heads")}
    ours, oracle = config_of(dict.fromkeys(DEFAULTS) | given), LlamaConfig(**given)
    kv = ours.layer_specs[0].kv
    assert (kv.kv_heads, kv.head_dim) == (oracle.num_key_value_heads, oracle.head_dim)
    assert (ours.context, ours.norm_eps) == (oracle.max_position_embeddings, oracle.rms_norm_eps)
    assert (ours.activation, ours.tied_head) == (oracle.hidden_act, oracle.tie_word_embeddings)


def test_relu_is_followed():
    assert config_of({"hidden_act": "relu"}).activation == "relu"


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["LLaMAForCausalLM"]},
        {"architectures": ["LlamaForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.Model"}},
        {"sliding_window": 128},
        {"sliding_window": 16, "use_sliding_window": False},
        {"rope_interleaved": False, "partial_rotary_factor": 1.0, "quantization_config": None},
        {"pretraining_tp": 2, "attention_dropout": 0.1},
        {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}},
    ],
)
def test_settings_that_change_nothing(changes):
    assert config_of(changes) == config_of({})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type = 'mamba' is not supported"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaModel"]}, "architectures = .*LlamaModel"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"is_causal": False}, "is_causal = False"),
        ({"partial_rotary_factor": 0.5, "rope_scaling": LLAMA3}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "axial"}}, "rope_type = 'axial'"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 0.5}}, "high_freq_factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"hidden_size": "96"}, "hidden_size must be a positive whole number, not '96'"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"num_hidden_layers": True}, "num_hidden_layers must be"),
        ({"head_dim": 10**12}, "head_dim"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"eos_token_id": [2, "</s>"]}, "eos_token_id must be"),
    ],
)
def test_refused_by_name(changes, message):
    with pytest.raises(ModelError, match=message):
        config_of(changes)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(sorted(LLAMA3)), inner),
    max_leaves=4,
)
KEYS = [*BASE, "head_dim", "rope_scaling", "rope_theta", "sliding_window", "auto_map", "mlp_bias"]


@settings(deadline=None)
@given(key=st.sampled_from(KEYS), value=JSON)
def test_any_value_is_accepted_or_one_line(key, value):
    try:
        config = config_of({key: value})
    except ModelError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert np.isfinite(frequencies_of(config)).all()
