"""Ordinary GGUF files, against the transformers models that they were made from."""

import gguf
import numpy as np
import pytest
from families import LINEAR, LLAMA3, YARN, create, truth_of
from gguf_files import (
    HEAD,
    NEURONS,
    VOCABULARY,
    WIDTH,
    assert_same_model,
    metadata_of,
    open_gguf,
    write,
    write_ordinary,
)
from platforms import needs_links

import hotcold
from hotcold.errors import ModelError
from hotcold.sources.protocol import StoredModel
from hotcold.sources.source import locate

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": NEURONS,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
}
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, 1100).tolist()
YARN_KEYS = {
    "rope.freq_base": 3e4,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 8.0,
    "rope.scaling.original_context_length": 256,
}
LINEAR_KEYS = {"rope.freq_base": 2e4, "rope.scaling.factor": 4.0}
# The type in transformers and its settings, then the architecture in the file and its keys.
CASES = {
    "llama 3": ("llama", {"rope_parameters": LLAMA3}, "llama", {"rope.freq_base": 5e4}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}, "llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}, "llama", {"expert_count": 0}),
    "linear": ("llama", {"rope_parameters": LINEAR}, "llama", LINEAR_KEYS),
    "sliding": ("mistral", {"sliding_window": 48}, "llama", {"attention.sliding_window": 48}),
    "mistral 3": ("mistral", {"head_dim": 32}, "mistral3", {"attention.key_length": 32}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}, "qwen2", YARN_KEYS),
    "qwen3": (
        "qwen3",
        {"head_dim": 32, "rope_parameters": YARN | {"beta_fast": 8.0, "attention_factor": 1.5}},
        "qwen3",
        YARN_KEYS
        | {"attention.key_length": 32, "attention.value_length": 32}
        | {"rope.scaling.yarn_beta_fast": 8.0, "rope.scaling.yarn_attn_factor": 1.5},
    ),
}


def converted(model, architecture):
    """The tensors as llama.cpp's converter names and arranges them."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    tensors, size = {}, model.model.layers[0].self_attn.head_dim
    for name, parameter in model.named_parameters():  # which leaves out a tied head
        values = parameter.detach().numpy()
        if not architecture.startswith("qwen") and ("q_proj" in name or "k_proj" in name):
            halves = values.reshape(len(values) // size, 2, size // 2, -1)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = values
    if model.config.rope_parameters["rope_type"] == "llama3":
        plain = 5e4 ** (-np.arange(0, HEAD, 2) / HEAD)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq.numpy()
    return tensors


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(tmp_path, case):
    family, settings, architecture, keys = CASES[case]
    original = create(family, SIZES, **settings)
    metadata = metadata_of(architecture, context_length=2048, **keys)
    write(tmp_path / "m.gguf", metadata, converted(original, architecture))
    model = open_gguf(tmp_path / "m.gguf")
    assert not isinstance(model, StoredModel) and not model.notes
    packed = hotcold.prepare(tmp_path / "m.gguf", weights="f16", threads=1, quiet=True)
    ours = hotcold.load(packed, threads=1, sparsity=0).logits(TOKENS, 10)
    assert np.abs(ours - truth_of(original)(TOKENS)).max() < 0.03


def test_a_quantized_file_chats_after_a_warning(tmp_path, capsys):
    write_ordinary(tmp_path / "m.gguf", "Q4_0", {"tokenizer.chat_template": "Q: {{ messages }}"})
    llm = hotcold.load(tmp_path / "m.gguf", threads=1, sparsity=0.3)
    assert "already quantized (Q4_0)" in capsys.readouterr().err
    assert llm.loaded.packed.manifest.recipe.bits == 5.4  # 0.9 more than the source has
    answer = llm.chat([{"role": "user", "content": "é"}], 4, ignore_eos=True)
    assert len(answer.token_ids) == 4 and answer.usage.skipped > 0.1


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_1"])
def test_each_type_gives_the_files_values(tmp_path, kind):
    held = write_ordinary(tmp_path / "m.gguf", kind)
    model = open_gguf(tmp_path / "m.gguf")
    down = model.weights(1).sites["down"].rows.decode()
    assert np.array_equal(down.T, held["blk.1.ffn_down.weight"])
    np.testing.assert_allclose(model.outer().head.decode(), held["output.weight"], rtol=1e-3)
    if kind.startswith("Q"):
        (note,) = model.notes
        assert f"already quantized ({kind})" in note and "The original weights" in note
    else:
        assert not model.notes


def test_a_split_file_opens_from_any_part_or_its_folder(tmp_path):
    held = write_ordinary(tmp_path / "modèle à part.gguf", split_max_tensors=8)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    assert {locate(path).revision for path in (tmp_path, *parts)} == {locate(tmp_path).revision}
    down = open_gguf(parts[2]).weights(1).sites["down"].rows.decode()
    assert np.array_equal(down.T, held["blk.1.ffn_down.weight"])

    parts[0].rename(tmp_path / "renamed.gguf")
    with pytest.raises(ModelError, match="missing the part 'modèle à part-00001-of-00003.gguf'"):
        locate(parts[1])
    with pytest.raises(ModelError, match="renamed.gguf says that the model has 3 parts"):
        open_gguf(tmp_path / "renamed.gguf")
    with pytest.raises(ModelError, match="has several GGUF files: give one of .*renamed.gguf"):
        locate(tmp_path)


@needs_links
def test_a_linked_file_keeps_its_name_and_follows_its_target(tmp_path):
    write_ordinary(tmp_path / "blob")
    (tmp_path / "m.gguf").symlink_to(tmp_path / "blob")
    assert open_gguf(tmp_path / "blob").config == open_gguf(tmp_path / "m.gguf").config
    before = locate(tmp_path / "m.gguf")
    write_ordinary(tmp_path / "blob", "Q8_0")
    assert before.name.endswith("m.gguf") and locate(before.name).revision != before.revision


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported"),
        ({"general.architecture": "phimoe"}, {}, "architecture 'phimoe' is not supported"),
        (
            {"general.architecture": "mistral3", "mistral3.expert_count": 8},
            {},
            "is a mixture of experts",
        ),
        ({"general.type": "adapter"}, {}, "is a LoRA adapter"),
        ({"llama.classifier_free_guidance": True}, {}, "classifier_free_guidance = True"),
        ({"llama.rope.section_order": "zyxt"}, {}, "rope.section_order = 'zyxt'"),
        ({"llama.attention.causal": False}, {}, "attention.causal = False"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope.scaling.type = 'longrope'"),
        ({"llama.rope.dimension_count": 8}, {}, "rope.dimension_count = 8"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv = .*the same in all layers"),
        ({"llama.attention.head_count_kv": 3}, {}, "4 heads cannot share 3"),
        ({"llama.block_count": 2**30}, {}, "too few for 1073741824 layers"),
        ({"llama.block_count": 1}, {}, "tensors that are not supported: 'blk.1"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model = 't5'"),
        ({"tokenizer.ggml.model": "gpt2"}, {}, "tokenizer.ggml.pre is missing"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "odd"}, {}, "pre = 'odd'"),
        (
            {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.metaspace.prepend_scheme": "first"},
            {},
            "prepend_scheme = 'first'",
        ),
        ({}, {"token_embd.weight": np.ones((600, WIDTH))}, "640 tokens.* an embedding of 600"),
        ({"tokenizer.ggml.scores": [0.5]}, {}, "640 token types and 1 scores"),
        ({}, {"rope_freqs.weight": np.zeros(HEAD // 2)}, "holds a factor of 0"),
        ({}, {"output_norm.weight": np.full(WIDTH, np.nan)}, "output_norm.weight' holds NaN"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, metadata, tensors, message):
    write_ordinary(tmp_path / "m.gguf", metadata=metadata, tensors=tensors)
    with pytest.raises(ModelError, match=f"m.gguf.*{message}"):
        open_gguf(tmp_path / "m.gguf")


def first_queries(path, **own):
    write_ordinary(path, metadata={f"llama.{key}": value for key, value in own.items()})
    return open_gguf(path).weights(0).sites["qkv"].rows.decode()[:, 0]


YARNS_OWN_GAIN = 1 + 0.1 * np.log(4)


@pytest.mark.parametrize(
    ("key", "written", "gain"),
    [
        ("yarn_attn_factor", 0.8782488562869419, YARNS_OWN_GAIN),
        ("yarn_attn_factor", 1.0, YARNS_OWN_GAIN),
        ("yarn_attn_factor", 1.25, 1.25),
        ("attn_factor", 0.5, 0.5 * YARNS_OWN_GAIN),
    ],
)
def test_the_gain_on_queries_and_keys(tmp_path, key, written, gain):
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, f"rope.scaling.{key}": written}
    plain, scaled = first_queries(tmp_path / "a.gguf"), first_queries(tmp_path / "b.gguf", **yarn)
    np.testing.assert_allclose(scaled, plain * gain**2, rtol=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        {"a_key_of_next_year": 7, "vision.block_count": 2, "pooling_type": 0},
        # Other architectures follow these.
        {"final_logit_softcapping": 5.0, "attn_logit_softcapping": 5.0, "logit_scale": 8.0},
        {"attention.temperature_scale": 0.1, "attention.max_alibi_bias": 8.0},
        {"attention.scale": 0.5, "rope.freq_base_swa": 500.0, "leading_dense_block_count": 1},
        # Each size may be listed by layer.
        {"attention.head_count": [4, 4], "attention.head_count_kv": [2, 2]},
        {"feed_forward_length": [NEURONS] * 2},
    ],
)
def test_keys_that_change_nothing_in_llama_cpp_change_nothing(tmp_path, keys):
    plain, other = tmp_path / "plain.gguf", tmp_path / "other.gguf"
    write_ordinary(plain)
    write_ordinary(other, metadata={f"llama.{key}": value for key, value in keys.items()})
    assert_same_model(other, plain)
