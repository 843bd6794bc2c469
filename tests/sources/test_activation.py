"""`prepare` finds the activation that a model was trained with, whatever its files say."""

import shutil

import numpy as np
import pytest
import torch
from commands import call, edit_json
from gguf_files import write
from mixture_families import create_mixture
from newer_families import create_newer
from recurrent_families import create_recurrent
from tiny import DEFAULTS, byte_pair_tokenizer
from tiny_transformers import save_model
from transformers import LlamaConfig, LlamaForCausalLM

import hotcold
from hotcold.formats.packed import PackedFile
from hotcold.offline import activation, spill
from hotcold.offline.activation import fitting_activation, measure_losses
from hotcold.offline.text.corpus import built_in
from hotcold.sources.opening import open_model
from hotcold.sources.source import locate
from hotcold.text.tokenizer import Tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 32}
BYTES_ONLY = 259


def windows_of(model):
    return [window[:32] for window in built_in("fit", Tokenizer(model.tokenizer_files))]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A small ReLU Llama that has learned how the calibration documents begin."""
    torch.manual_seed(0)
    config = LlamaConfig(**DEFAULTS | SIZES | {"vocab_size": BYTES_ONLY, "hidden_act": "relu"})
    model, folder = LlamaForCausalLM(config), tmp_path_factory.mktemp("trained") / "model"
    tokens = torch.tensor(windows_of(open_model(locate(save_model(model, folder)))))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(80):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return save_model(model, folder)


def named(trained, folder, hidden_act):
    edit_json(shutil.copytree(trained, folder) / "config.json", hidden_act=hidden_act)
    return folder


def logits(path):
    with hotcold.load(path) as llm:
        return llm.logits(list(range(40, 70)), 10)


@pytest.fixture(scope="module")
def right(trained):
    return hotcold.prepare(trained, trained.with_suffix(".hotcold"), quiet=True)


@pytest.mark.parametrize("hidden_act", ["relu", "silu", "gelu", "relu2"])
def test_any_config_gives_the_model_of_the_right_one(trained, right, hidden_act, tmp_path, capsys):
    path = hotcold.prepare(named(trained, tmp_path / "model", hidden_act))
    assert PackedFile(path).config.activation == "relu"
    assert np.array_equal(logits(path), logits(right))
    assert ("trained with relu" in capsys.readouterr().err) == (hidden_act != "relu")


def test_a_corrected_model_is_found_in_the_cache_and_can_be_evaluated(trained, tmp_path, capsys):
    folder = named(trained, tmp_path / "model", "silu")
    assert "trained with relu" in call(capsys, "run", folder, "Hi", "-n", 1).err
    assert "Preparing" not in call(capsys, "run", folder, "Hi", "-n", 1).err
    assert call(capsys, "eval", folder, "--windows", 2, "--json").json()["levels"][0]["kl"] < 0.3


def test_a_download_is_corrected_too(trained, right, hub, home, tmp_path, capsys):
    hub.commit("owner/model", named(trained, tmp_path / "model", "silu"))
    path = hotcold.prepare("owner/model")
    assert "trained with relu" in capsys.readouterr().err
    assert np.array_equal(logits(path), logits(right)) and list(path.parent.iterdir()) == [path]


def test_a_gguf_file_that_implies_silu_is_corrected(trained, tmp_path):
    source = open_model(locate(trained))
    config, outer = source.config, source.outer()
    spec = config.layer_specs[0].parts[0]
    tensors = {"token_embd": outer.embedding.decode(), "output": outer.head.decode()}
    tensors["output_norm"] = outer.final_norm.weight
    for index in range(config.layers):
        layer = source.weights(index)
        qkv, out, gate_up, down = (site.rows.decode().T for site in layer.sites.values())
        q, k, v = np.split(qkv, np.cumsum([spec.heads, spec.kv_heads]) * spec.head_dim)
        # llama.cpp rotates neighbouring elements, where transformers pairs a head's halves.
        q, k = (m.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(-1, 64) for m in (q, k))
        own = {"attn_q": q, "attn_k": k, "attn_v": v, "attn_output": out, "ffn_down": down}
        own |= dict(zip(("ffn_gate", "ffn_up"), np.split(gate_up, 2), strict=True))
        own |= {
            "attn_norm": layer.norms["attention_norm"].weight,
            "ffn_norm": layer.norms["ffn_norm"].weight,
        }
        tensors |= {f"blk.{index}.{name}": values for name, values in own.items()}
    metadata = {
        "general.architecture": "llama",
        "llama.context_length": config.context,
        "llama.embedding_length": config.width,
        "llama.feed_forward_length": config.ffn_units,
        "llama.block_count": config.layers,
        "llama.attention.head_count": spec.heads,
        "llama.attention.head_count_kv": spec.kv_heads,
        "llama.attention.layer_norm_rms_epsilon": config.norm_eps,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": list(
            map(byte_pair_tokenizer(BYTES_ONLY).id_to_token, range(BYTES_ONLY))
        ),
        "tokenizer.ggml.token_type": [3] * 3 + [1] * 256,
        "tokenizer.ggml.merges": ["Ġ Ġ"],
    }
    metadata["tokenizer.ggml.tokens"][-1] = "ĠĠ"
    write(tmp_path / "m.gguf", metadata, {f"{name}.weight": v for name, v in tensors.items()})
    assert open_model(locate(tmp_path / "m.gguf")).config.activation == "silu"
    assert PackedFile(hotcold.prepare(tmp_path / "m.gguf")).config.activation == "relu"


def test_the_users_own_word_is_final(trained):
    assert PackedFile(hotcold.prepare(trained, activation="silu")).config.activation == "silu"


def test_an_untrained_model_keeps_its_activation(tiny_folder):
    for kind in ("silu", "gelu", "relu", "relu2", "drelu"):
        model = open_model(locate(tiny_folder), kind)
        assert fitting_activation(model, windows_of(model)) == kind


def test_a_gain_that_is_hardly_better_than_guessing_changes_nothing(tiny_folder, monkeypatch):
    model = open_model(locate(tiny_folder))
    guessing = np.full(500, np.log(model.config.vocab_size))
    monkeypatch.setattr(
        activation,
        "measure_losses",
        lambda model, kinds, windows: dict.fromkeys(kinds, guessing) | {"relu": 0.95 * guessing},
    )
    assert fitting_activation(model, windows_of(model)) == "silu"


def test_two_that_fit_alike_are_refused_by_name(tiny_folder, monkeypatch):
    means = {"silu": 6, "gelu_tanh": 6, "relu": 3, "relu2": 9, "drelu": 3}
    random = np.random.default_rng(0)
    monkeypatch.setattr(
        activation,
        "measure_losses",
        lambda model, kinds, windows: {kind: random.normal(means[kind], 1, 500) for kind in kinds},
    )
    with pytest.raises(hotcold.Error, match="silu, but .* relu or drelu .* --activation"):
        hotcold.prepare(tiny_folder)


@pytest.mark.parametrize(
    "create",
    [
        lambda: create_mixture("qwen2_moe"),
        lambda: create_recurrent("qwen3_5_moe_text"),
        lambda: create_newer("gemma4"),
    ],
    ids=["shared expert", "gated attention", "shared KV"],
)
def test_one_batch_gives_each_activation_its_own_losses(create, tmp_path, monkeypatch):
    monkeypatch.setattr(activation, "_LOGIT_SCALES", (1,))  # a random model's best is 0
    source, kinds = locate(save_model(create(), tmp_path)), ["gelu_tanh", "silu", "drelu"]
    windows = [list(range(40, 60)), list(range(100, 111))]
    together = measure_losses(open_model(source), kinds, windows)
    assert np.abs(together["silu"] - together["drelu"]).mean() > 0.05
    for kind in kinds:
        alone = measure_losses(open_model(source, kind), [kind], windows)[kind]
        np.testing.assert_allclose(together[kind], alone, atol=0.01)

    monkeypatch.setattr(spill, "GROUP_BYTES", 1)  # one expert at a time
    (text := tmp_path / "text").write_text(" ".join(map(str, range(180))))
    packed = PackedFile(hotcold.prepare(tmp_path, weights="f16", text=text, activation="silu"))
    for kind, losses in activation.packed_losses(packed, 1, kinds, windows).items():
        assert np.median(np.abs(losses - together[kind])) < 0.01
