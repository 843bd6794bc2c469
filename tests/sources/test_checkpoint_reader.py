import shutil

import numpy as np
import pytest
import torch
from families import edit_json, edit_tensors
from tiny_transformers import save_pretrained_llama
from tokenizers import Tokenizer
from transformers import LlamaForCausalLM

from hotcold.errors import ModelError
from hotcold.sources import deferred
from hotcold.sources.reader import Checkpoint
from hotcold.sources.shards import Shards
from hotcold.sources.source import locate

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_pretrained_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "llama")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16", "shard": True, "attention_bias": True},
        {"dtype": "float16", "tie_word_embeddings": True, "mlp_bias": True},
        {"head_dim": 40, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    ],
)
def test_weights_match_transformers(tmp_path, options):
    checkpoint = Checkpoint(locate(save_pretrained_llama(tmp_path, **options)))
    oracle = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    outer = checkpoint.outer()
    assert (outer.head is outer.embedding) == oracle.config.tie_word_embeddings
    for ours, theirs in [
        (outer.embedding, oracle.model.embed_tokens),
        (outer.head, oracle.lm_head),
    ]:
        assert not isinstance(ours.data, np.ndarray)  # a table is read only when it is decoded
        np.testing.assert_array_equal(ours.decode(), theirs.weight)
        np.testing.assert_array_equal(ours.decode(np.array([7, 8, 2])), theirs.weight[[7, 8, 2]])
    np.testing.assert_array_equal(outer.final_norm.weight, oracle.model.norm.weight, strict=True)

    for index, block in enumerate(oracle.model.layers):
        attention, mlp = block.self_attn, block.mlp
        layer = checkpoint.weights(index)
        pairs = [
            (layer.norms["attention_norm"].weight, block.input_layernorm.weight),
            (layer.norms["ffn_norm"].weight, block.post_attention_layernorm.weight),
        ]
        for site, linears in {
            "qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
            "out": [attention.o_proj],
            "gate_up": [mlp.gate_proj, mlp.up_proj],
            "down": [mlp.down_proj],
        }.items():
            found = layer.sites[site]
            biases = [torch.zeros(len(x.weight)) if x.bias is None else x.bias for x in linears]
            pairs.append((found.rows.decode().T, torch.cat([linear.weight for linear in linears])))
            pairs.append((found.bias, torch.cat(biases)))
        for ours, theirs in pairs:
            np.testing.assert_array_equal(ours, theirs, strict=True)
            assert ours.flags.c_contiguous and ours.flags.writeable
    with pytest.raises(IndexError):
        checkpoint.weights(checkpoint.config.layers)


def test_tokenizer_files(folder):
    (folder / "special_tokens_map.json").unlink(missing_ok=True)
    names = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    expected = {name: (folder / name).read_bytes() for name in names}
    assert Checkpoint(locate(folder)).tokenizer_files == expected


def test_stray_files_are_never_opened(folder, original):
    strays = [".DS_Store", "._model.safetensors", "consolidated.safetensors", "training_args.bin"]
    strays += ["model.safetensors.index.json", "optimizer.pt", "model-q4.gguf", "tokenizer.model"]
    for name in strays:
        (folder / name).write_bytes(b"\xff junk")
    (folder / "modeling_own.py").write_text("raise SystemExit")
    (folder / "checkpoint-500").mkdir()
    (folder / "pytorch_model.bin").symlink_to("nowhere")
    ours, theirs = Checkpoint(locate(folder)), Checkpoint(locate(original))
    assert (ours.config, ours.tokenizer_files) == (theirs.config, theirs.tokenizer_files)


def test_a_tokenizer_in_two_files_is_converted(folder):
    whole = Tokenizer.from_file(str(folder / "tokenizer.json"))
    whole.model.save(str(folder))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    made = Tokenizer.from_buffer(Checkpoint(locate(folder)).tokenizer_files["tokenizer.json"])
    assert made.encode("the hot rows, café").ids == whole.encode("the hot rows, café").ids


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("adapter_config.json", "LoRA adapter: merge it into its base model"),
        ("quantize_config.json", "already quantized with GPTQ: use the original model"),
        ("quant_config.json", "already quantized with AWQ: use the original model"),
    ],
)
def test_what_to_use_instead(folder, name, advice):
    (folder / name).write_text("{}")
    with pytest.raises(ModelError, match=advice):
        Checkpoint(locate(folder))


def test_quantized_weights_that_the_config_does_not_mention(folder):
    packed = {KEYS: None, KEYS.replace(".weight", ".qweight"): torch.zeros(12, 48).int()}
    edit_tensors(folder / "model.safetensors", packed)
    with pytest.raises(ModelError, match="already quantized .*qweight.*use the original model"):
        Checkpoint(locate(folder))


def test_end_tokens_come_from_both_configs(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 0, 7, -1, 300])
    assert Checkpoint(locate(folder)).config.end_tokens == (0, 2, 7)
    (folder / "generation_config.json").unlink()
    assert Checkpoint(locate(folder)).config.end_tokens == (2,)


@pytest.mark.parametrize(
    ("embedding", "head", "tied"), [(1, None, True), (None, 1, True), (1, 1, True), (1, 2, False)]
)
def test_ways_to_store_a_tied_head(folder, embedding, head, tied):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    values = {EMBEDDING: embedding, HEAD: head}
    tables = {name: value and value * torch.ones(300, 96) for name, value in values.items()}
    edit_tensors(folder / "model.safetensors", tables)
    checkpoint = Checkpoint(locate(folder))
    assert checkpoint.config.tied_head == tied
    outer = checkpoint.outer()
    assert (outer.embedding.decode()[0, 0], outer.head.decode()[0, 0]) == (1, head or 1)


def test_stored_frequencies_are_passed_over(folder, original):
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(folder / "model.safetensors", {name: torch.ones(12)})
    assert Checkpoint(locate(folder)).config == Checkpoint(locate(original)).config


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (KEYS, None, "missing"),
        (HEAD, None, "missing"),
        (KEYS, torch.zeros(96, 48), r"shape \(96, 48\); the config implies \(48, 96\)"),
        (KEYS, torch.zeros(48, 96, dtype=torch.int8), "is int8"),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(24), "not supported"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(96), "does not account for"),
    ],
)
def test_wrong_tensors_are_named_on_opening(folder, name, tensor, cause):
    edit_tensors(folder / "model.safetensors", {name: tensor})
    with pytest.raises(ModelError, match=cause) as caught:
        Checkpoint(locate(folder))
    assert name in str(caught.value)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_non_finite_weights_are_named(folder, value, dtype):
    keys = torch.zeros(48, 96, dtype=dtype)
    keys[17, 5] = value
    edit_tensors(folder / "model.safetensors", {KEYS: keys})
    with pytest.raises(ModelError, match=f"{KEYS}' holds NaN or infinity"):
        Checkpoint(locate(folder)).weights(1).sites["qkv"].rows.decode()


def test_a_site_is_read_when_it_is_used_and_kept_only_while_there_is_room(folder, monkeypatch):
    checkpoint, stack, read = Checkpoint(locate(folder)), Shards.stack, []

    def noted(shards, *names):
        read.extend(name.split(".")[-2] for name in names if "_proj.weight" in name)
        return stack(shards, *names)

    monkeypatch.setattr(Shards, "stack", noted)
    attention = sum(site.weights for site in checkpoint.config.layer_specs[0].fixed_sites)
    monkeypatch.setattr(deferred, "KEPT_BYTES", 4 * attention)
    sites = checkpoint.weights(0).sites
    assert not read
    for name in ("out", "down"):
        np.testing.assert_array_equal(sites[name].rows.decode(), sites[name].rows.decode())
    assert read == ["o_proj", "down_proj", "down_proj"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("config.json", b'{"model_type": ', "is not valid JSON"),
        ("config.json", b"\xff\xfe\xfd", "is not valid JSON"),
        ("config.json", b"[]", "does not hold a JSON object"),
        ("generation_config.json", b"", "is not valid JSON"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        ("model.safetensors", b"<html></html>", "is an HTML page"),
    ],
)
def test_damaged_files_are_named(folder, name, text, cause):
    (folder / name).write_bytes(text)
    with pytest.raises(ModelError, match=f"{name} {cause}"):
        Checkpoint(locate(folder))


def test_shards_that_overlap_or_vanish(tmp_path):
    source = locate(save_pretrained_llama(tmp_path, shard=True))
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    for shard in (first, second):
        edit_tensors(shard, {KEYS: torch.zeros(48, 96)})
    with pytest.raises(ModelError, match=f"{KEYS}' is in both .*{first.name} and {second.name}"):
        Checkpoint(source)
    second.unlink()
    with pytest.raises(ModelError, match=f"missing the shard '{second.name}'"):
        Checkpoint(source)
