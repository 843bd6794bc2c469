"""The families whose GGUF files differ from Llama's, against transformers past position 1,000.

The files are written here. test_llama_cpp_files.py has llama.cpp's own converter write them.
"""

import gguf
import numpy as np
import pytest
from families import BIASES, LINEAR, WINDOW, YARN, create, longrope, truth_of
from gguf_files import HEAD, NEURONS, VOCABULARY, WIDTH, metadata_of, open_gguf, write

from hotcold.backends.reference import ReferenceBackend
from hotcold.errors import ModelError
from hotcold.model.transformer import Chunk, Transformer

TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, 1050).tolist()
SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 2048, "pad_token_id": None}
LLAMA = {"intermediate_size": NEURONS, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
GEMMA = LLAMA | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
GEMMA_KEYS = {"attention.key_length": 32, "attention.sliding_window": WINDOW}
YARN_KEYS = {"rope.freq_base": 3e4, "rope.scaling.type": "yarn", "rope.scaling.factor": 8.0}
YARN_KEYS |= {"rope.scaling.original_context_length": 256}
LAYER_NORM = {"attention.layer_norm_epsilon": 1e-5}
# By architecture: the type in transformers, its settings, and the file's keys.
CASES = {
    "gemma2": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
        GEMMA_KEYS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"layer_types": ["full_attention", "sliding_attention"]}
        | {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_theta": 500.0}}},
        GEMMA_KEYS
        | YARN_KEYS
        | {"attention.sliding_window_pattern": [False, True], "rope.freq_base_swa": 500.0},
    ),
    "phi3": (
        "phi3",
        LLAMA | {"sliding_window": WINDOW} | longrope(6, partial_rotary_factor=0.75),
        {"attention.sliding_window": WINDOW, "rope.dimension_count": 12}
        | {"rope.scaling.original_context_length": 256, "rope.scaling.attn_factor": 1.375**0.5},
    ),
    "smollm3": (
        "smollm3",
        LLAMA | BIASES | {"no_rope_layers": [0, 1], "rope_parameters": YARN},
        YARN_KEYS | {"attention.rope_pattern": [False, True]},
    ),
    "arcee": ("arcee", LLAMA | {"rope_parameters": YARN}, YARN_KEYS),
    "nemotron": (
        "nemotron",
        LLAMA | BIASES | {"rope_parameters": LINEAR | {"partial_rotary_factor": 0.5}},
        LAYER_NORM | {"rope.dimension_count": 8, "rope.freq_base": 2e4, "rope.scaling.factor": 4.0},
    ),
    "falcon": ("falcon", {"ffn_hidden_size": NEURONS}, {"attention.head_count_kv": 1}),
    "gpt2": ("gpt2", {"n_inner": NEURONS}, LAYER_NORM | {"attention.head_count_kv": None}),
}


def tensors_of(model, architecture):
    """As llama.cpp's converter arranges them with --fuse-qkv."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if architecture in ("smollm3", "arcee") and ("q_proj" in name or "k_proj" in name):
            halves = values.reshape(len(values) // HEAD, 2, HEAD // 2, -1)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if architecture.startswith(("gemma", "nemotron")) and name.endswith("norm.weight"):
            values = values + 1
        tensors[names.get_name(name, (".weight", ".bias"))] = values.T if ".c_" in name else values
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    for length in ("short", "long") if architecture == "phi3" else ():
        factors = model.config.rope_parameters[f"{length}_factor"]
        tensors[f"rope_factors_{length}.weight"] = np.array(factors)
    return tensors


def written(folder, architecture, more_settings=None, more_keys=None):
    family, settings, keys = CASES[architecture]
    model = create(family, SIZES, **settings | (more_settings or {}))
    metadata = metadata_of(architecture, context_length=2048, **keys | (more_keys or {}))
    write(folder / "m.gguf", metadata, tensors_of(model, architecture))
    return model, folder / "m.gguf"


def assert_matches(model, path, tokens):
    source = open_gguf(path)
    layers = [source.weights(index) for index in range(source.config.layers)]
    ours = Transformer(
        ReferenceBackend(), source.config.for_context(len(tokens)), source.outer(), layers
    )
    logits = ours.step([Chunk(ours.new_state(len(tokens)), tokens, 0, len(tokens))])
    assert np.abs(logits - truth_of(model)(tokens)).max() < 0.02


@pytest.mark.parametrize("architecture", CASES)
def test_logits_match_transformers(tmp_path, architecture):
    assert_matches(*written(tmp_path, architecture), TOKENS)


def test_early_files_of_gemma_2_leave_its_window_and_caps_unsaid(tmp_path):
    keys = ("attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
    model = create("gemma2", SIZES, **GEMMA)
    own = GEMMA_KEYS | dict.fromkeys(keys) | {"context_length": 8192}
    write(tmp_path / "m.gguf", metadata_of("gemma2", **own), tensors_of(model, "gemma2"))
    config = open_gguf(tmp_path / "m.gguf").config
    found = [(layer.parts[0].window, layer.parts[0].cap) for layer in config.layer_specs]
    assert (found, config.logit_cap) == ([(4096, 50), (0, 50)], 30)


def test_sliding_layers_share_the_scaling_in_all_but_gemma_3_and_4(tmp_path):
    keys = YARN_KEYS | {"rope.freq_base_swa": YARN_KEYS["rope.freq_base"]}
    assert_matches(*written(tmp_path, "gemma2", {"rope_parameters": YARN}, keys), TOKENS[:200])


def test_longrope_keeps_its_short_factors_for_a_short_context(tmp_path):
    assert_matches(*written(tmp_path, "phi3"), TOKENS[:200])


def test_gemma_27b_is_known_by_its_depth(tmp_path):
    """No key holds its scale of scores, nor in most files which layers slide or how those turn."""
    rope = {"full_attention": YARN, "sliding_attention": {"rope_theta": 10_000.0}}
    settings = {"num_hidden_layers": 62, "layer_types": None, "rope_parameters": rope}
    settings["query_pre_attn_scalar"] = WIDTH // 4
    keys = {"block_count": 62, "attention.sliding_window_pattern": None, "rope.freq_base_swa": None}
    model, path = written(tmp_path, "gemma3", settings, keys)
    caches = [layer.kv for layer in open_gguf(path).config.layer_specs]
    assert [kv.window for kv in caches] == (([WINDOW] * 5 + [0]) * 11)[:62]
    np.testing.assert_allclose(
        caches[0].rope.frequencies, model.model.rotary_emb.sliding_attention_inv_freq, rtol=1e-6
    )
    ours = open_gguf(path).weights(0).norms["query_norm"].weight
    theirs = model.model.layers[0].self_attn
    expected = (1 + theirs.q_norm.weight.detach().numpy()) * theirs.scaling
    np.testing.assert_allclose(ours * caches[0].head_dim ** -0.5, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        ("gemma3", {"attention.sliding_window_pattern": [True]}, "a flag for each of the 2 layers"),
        ("smollm3", {"attention.rope_pattern": ["a", "b"]}, "a flag for each of the 2 layers"),
        ("phi3", {"rope.scaling.original_context_length": None}, "context_length is missing"),
        ("phi3", {"rope.dimension_count": 16}, "rope_factors_short.weight' has shape"),
        ("gemma3", {"rope.scaling.attn_factor": 1.5}, "attn_factor = 1.5 is not supported"),
        ("gemma2", {"rope.dimension_count_swa": 8}, "dimension_count_swa = 8 is not supported"),
    ],
)
def test_bad_keys_are_named(tmp_path, architecture, keys, message):
    with pytest.raises(ModelError, match=message):
        open_gguf(written(tmp_path, architecture, more_keys=keys)[1])
