"""Each family reads the keys of config.json that transformers reads for it, and no others."""

import dataclasses
import importlib
import inspect
import re

import numpy as np
import pytest
from families import SIZES, WINDOW, YARN, create, edit_json, truth_of
from mixture_families import create_mixture
from recurrent_families import create_recurrent
from test_mixture_families import TOKENS, assert_matches, logits_of
from tiny_transformers import save_model
from transformers import AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from benchmarks.common.synthetic_qwen4 import FLASH_NEXT
from hotcold.sources import families
from hotcold.sources.reader import Checkpoint
from hotcold.sources.settings import Settings
from hotcold.sources.source import locate

KINDS = [kind for kind in families.FAMILIES if kind in CONFIG_MAPPING]
# Read for every family by transformers' loader, its masks or its rotary positions.
GENERAL = {"model_type", "architectures", "quantization_config", "is_causal", "per_layer_config"}
GENERAL |= {"rope_scaling", "rope_theta", "partial_rotary_factor"}
GENERAL |= {"original_max_position_embeddings"}
# Keys that only we read: MLX's mark of quantized weights, ReluFalcon's activation, and the list
# that makes AutoConfig take a Mistral for a Ministral.
OURS = {"*": {"quantization"}, "falcon": {"hidden_act"}, "mistral": {"layer_types"}}
for _kind in ("qwen3_5_moe_text", "qwen4_exp_text", "qwen4_moe_text"):
    OURS[_kind] = {"intermediate_size"}  # of dense layers, of which it has none
# The makers' own code reads the first three, which transformers would pass over at any value.
OURS["deepseek_v3"] = {"scoring_func", "topk_method", "moe_layer_freq"}
OURS["glm4_moe_lite"] = OURS["deepseek_v3"] | {"num_nextn_predict_layers"}
# For training, for other heads or for speed. None changes a logit.
NO_ARITHMETIC = re.compile(
    r"drop|^initializer_range$|^init_std$|^use_cache$|^(bos|pad)_token_id$|^summary_"
    r"|^(output_router_logits|router_aux_loss_coef|router_jitter_noise|pretraining_tp)$"
)
UNREAD = {
    "deepseek_v3": {"num_mtp_layers"},  # they draft tokens
    "falcon": {"head_dim"},  # a property, which no file can set
    "gemma3_text": {"attn_logit_softcapping"},  # stored, and never given to the attention
    "gemma4_text": {"vocab_size_per_layer_input"},  # a shape, which is checked in the files
    "glm4_moe": {"num_mtp_layers", "num_nextn_predict_layers"},  # they draft tokens
    "gpt2": {"reorder_and_upcast_attn"},  # the precision of scores
    "gpt_oss": {"hidden_act"},  # its experts have an activation of their own
    "nemotron_h": {
        *("attention_bias", "mamba_proj_bias", "n_shared_experts", "sliding_window"),  # unused
        *("expand", "mamba_expand", "num_logits_to_keep", "rescale_prenorm_residual"),  # likewise
        *("time_step_min", "time_step_max", "time_step_floor"),  # they initialize training
        *("mamba_dt_min", "mamba_dt_max", "mamba_dt_init_floor"),  # their older names
        *(
            "chunk_size",
            "mamba_chunk_size",
            "use_mamba_kernels",
            "moe_shared_expert_overlap",
        ),  # speed
        *("mamba_ssm_cache_dtype", "residual_in_fp32"),  # precision
        *("num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern"),
    },
    "olmoe": {"sliding_window"},  # the mask has no window
    # How a table of n-grams is padded and cut into shards, which the files themselves show.
    "qwen4_exp_text": {"make_ngram_vocab_size_divisible_by", "split_ngram_parts"},
}
UNREAD["qwen4_moe_text"] = UNREAD["qwen4_exp_text"] | {
    *("mtp", "mtp_layer_types", "mtp_num_hidden_layers", "num_mtp_layers")  # they draft tokens
}
SIZE_KEYS = SIZES | {"hidden_size": 512, "num_hidden_layers": 12, "num_attention_heads": 32}
# Settings under which a family reads further keys.
SWITCHES = {"use_sliding_window": True, "new_decoder_architecture": True}
SWITCHES |= {"attention_k_eq_v": True, "num_kv_shared_layers": 2, "ffn_dim": 8}
EXPERTS = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 2}
EXPERTS |= {"moe_intermediate_size": 8, "num_global_key_value_heads": 1}
OWN_NAMES = {"vocab_size": 300, "n_embd": 512, "n_layer": 2, "n_head": 32}


def keys_that_we_read(kind, monkeypatch):
    read, get, contains = set(), Settings._get, Settings.__contains__

    def noting(method):
        def noted(settings, key, *rest):
            if settings.where == "config.json":  # and not a section of it
                read.add(key)
            return method(settings, key, *rest)

        return noted

    monkeypatch.setattr(Settings, "_get", noting(get))
    monkeypatch.setattr(Settings, "__contains__", noting(contains))
    variants = [SIZE_KEYS | {"ffn_dim": 8}, SIZE_KEYS | SWITCHES | EXPERTS | {"rope_scaling": YARN}]
    if kind == "gpt2":
        variants.append(OWN_NAMES)
    if kind.startswith("qwen4"):
        variants = [values | FLASH_NEXT | {"indexer_head_dim": 256} for values in variants]
    if kind == "phi3":  # for which "yarn" is an old name of LongRoPE
        del variants[-1]["rope_scaling"]
    for values in variants:
        families.describe(Settings(values | {"model_type": kind}, "config.json"))
    return read


def keys_that_transformers_reads(kind):
    """The config's fields and other names for them, and what its code or the model's looks up."""
    config = CONFIG_MAPPING[kind]
    own = {field.name for field in dataclasses.fields(config)}
    own -= {field.name for field in dataclasses.fields(config.__base__)}
    model = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    # The files of models that read images and sound hold their towers' code too.
    classes = [
        found
        for name, found in vars(model).items()
        if inspect.isclass(found)
        and found.__module__ == model.__name__
        and not re.search("Vision|Audio|Multimodal|Classification", name)
    ]
    source = inspect.getsource(model)
    code = "".join(
        re.findall(rf"(?s)\nclass {c.__name__}\b.*?(?=\n\S|\Z)", source)[0] for c in classes
    )
    looked_up = re.findall(r'getattr\((?:self\.)?config, "(\w+)"', code)
    taken = re.findall(r'kwargs\.(?:pop|get|setdefault)\(\s*"(\w+)"', inspect.getsource(config))
    return (
        own | {*config.attribute_map, *config.attribute_map.values()} | set(looked_up) | set(taken)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_we_read_the_keys_that_transformers_reads(kind, monkeypatch):
    theirs, ours = keys_that_transformers_reads(kind), keys_that_we_read(kind, monkeypatch)
    passed_over = {key for key in theirs - ours if not NO_ARITHMETIC.search(key)}
    assert passed_over == UNREAD.get(kind, set())
    assert ours - theirs - GENERAL <= OURS["*"] | OURS.get(kind, set())


# Each changes some other family.
FOREIGN = {
    "use_qk_norm": True,
    "qkv_bias": True,
    "clip_qkv": 0.1,
    "alibi": True,
    "attn_logit_softcapping": 0.5,
    "embedding_multiplier": 3.0,
    "partial_rotary_factor": 0.5,
    "n_group": 4,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "n_routed_experts": 5,
    "attn_output_gate": False,
    "auto_map": {"AutoModelForCausalLM": "own.Model"},
    "a_key_of_next_year": {"on": True},
}
LAYER_TYPES = {"layer_types": ["full_attention", "sliding_attention"]}


def truth_and_ours(folder, model, **changes):
    """transformers reads the edited config itself."""
    edit_json(save_model(model, folder) / "config.json", **changes)
    return AutoModelForCausalLM.from_pretrained(folder), Checkpoint(locate(folder))


@pytest.mark.parametrize(
    ("kind", "settings", "changes"),
    [
        ("llama", {}, LAYER_TYPES | {"sliding_window": WINDOW, "num_experts": 8}),
        ("phi3", {"sliding_window": WINDOW}, LAYER_TYPES | {"partial_rotary_factor": 1.0}),
        ("gemma3_text", {"head_dim": 32}, {"rope_parameters": {"rope_theta": 5.0}}),
        ("smollm3", {}, LAYER_TYPES | {"sliding_window": WINDOW}),
    ],
)
def test_foreign_keys_mean_what_they_mean_to_transformers(tmp_path, kind, settings, changes):
    theirs, ours = truth_and_ours(tmp_path, create(kind, **settings), **FOREIGN | changes)
    assert np.abs(logits_of(ours) - truth_of(theirs)(TOKENS)).max() < 0.02


@pytest.mark.parametrize(
    ("kind", "settings", "changes"),
    [
        ("qwen3_moe", {"rope_parameters": None}, FOREIGN | LAYER_TYPES),
        ("granitemoe", {}, FOREIGN | {"shared_intermediate_size": 40, "mlp_bias": True}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": WINDOW}, FOREIGN),
        ("glm4_moe", {}, {"n_group": 2, "topk_group": 2}),
        ("qwen3_5_moe_text", {}, FOREIGN | {"norm_topk_prob": False, "output_gate_type": "tanh"}),
    ],
)
def test_so_do_those_of_mixtures(tmp_path, kind, settings, changes):
    maker = create_recurrent if kind.startswith("qwen3_5") else create_mixture
    theirs, ours = truth_and_ours(tmp_path, maker(kind, **settings), **changes)
    assert_matches(ours, theirs)
