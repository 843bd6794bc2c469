"""Each family's logits against the true ones, beyond its window and past position 1,000."""

import numpy as np
import pytest
from families import FAMILIES, RECTIFIED, YARN, create, edit_json, edit_tensors, truth_of
from tiny_transformers import save_model
from transformers import AutoModelForCausalLM

import hotcold
from benchmarks.common.checkpoints import cached
from hotcold.backends.reference import ReferenceBackend
from hotcold.model.transformer import Chunk, Transformer
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import locate
from hotcold.text.tokenizer import Tokenizer

TOKENS = np.random.default_rng(0).integers(3, 290, 1050).tolist()
# A neuron within rounding of FATReLU's threshold, or of a predictor's, jumps at a few tokens.
JUMPY = ("prosparse", "turbosparse")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """About the least that `prepare` accepts, to keep it short."""
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(" ".join(map(str, TOKENS[:160])))
    return path


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family") / "modèle à essayer"
    return request.param, folder, FAMILIES[request.param](folder)(TOKENS)


def errors(logits, truth):
    return np.abs(logits - truth).max(axis=1)


def unpacked_logits(checkpoint, tokens):
    config = checkpoint.config.for_context(len(tokens))
    layers = [checkpoint.weights(index) for index in range(config.layers)]
    model = Transformer(ReferenceBackend(), config, checkpoint.outer(), layers)
    return model.step([Chunk(model.new_state(len(tokens)), tokens, 0, len(tokens))])


def test_f16_logits_match(family, text):
    name, folder, truth = family
    checkpoint = Checkpoint(locate(folder))
    assert checkpoint.config.rectified == (name in RECTIFIED)
    assert checkpoint.config.masked == (checkpoint.predictor(0) is not None)
    path = hotcold.prepare(folder, weights="f16", text=text, threads=1, quiet=True)
    sparsity = "auto" if name == "turbosparse" else 0  # which would turn off its predictors
    logits = hotcold.load(path, threads=1, context=2048, sparsity=sparsity).logits(TOKENS, 10)
    error = errors(logits, truth)
    if name in JUMPY:
        assert np.median(error[:50]) < 0.03 and np.median(error[1000:]) < 0.03
    else:
        assert error.max() < 0.05


# TurboSparse's sparsity is that of its own predictors, which the test above runs.
@pytest.mark.parametrize("family", [n for n in FAMILIES if n != "turbosparse"], indirect=True)
def test_decodes_at_q4_with_sparsity(family, text):
    _, folder, truth = family
    path = hotcold.prepare(folder, text=text, threads=1, quiet=True)
    llm = hotcold.load(path, threads=1, context=2048, sparsity=0.3)
    assert len(llm.generate(TOKENS[:60], 8, ignore_eos=True).token_ids) == 8
    logits = llm.logits(TOKENS[:120], 20)
    assert not np.array_equal(logits, llm.logits(TOKENS[:120], 120))
    assert np.corrcoef(logits[20:].ravel(), truth[20:120].ravel())[0, 1] > 0.8
    model = llm.loaded.transformer  # one token alone may take another path through a layer
    cache = model.new_state(120)
    model.step([Chunk(cache, TOKENS[:119], 20, 0)])
    assert np.array_equal(model.step([Chunk(cache, TOKENS[119:120])])[0], logits[-1])


def test_the_published_gpt2():
    """Downloaded on first use (550 MB)."""
    checkpoint = Checkpoint(cached(name := "openai-community/gpt2"))
    tokens = Tokenizer(checkpoint.tokenizer_files).encode("A few neurons are hot, and most cold.")
    truth = truth_of(AutoModelForCausalLM.from_pretrained(name))(tokens)
    assert errors(unpacked_logits(checkpoint, tokens), truth).max() < 0.1


@pytest.mark.parametrize("kind", ["gemma3_text", "nemotron"])
def test_yarn_scales_only_what_it_turns(tmp_path, kind):
    """Gemma 3 has it in some layers and behind a norm; Nemotron, in half of each head."""
    settings = {"rope_parameters": YARN, "head_dim": 32}
    if kind == "gemma3_text":
        settings["rope_parameters"] = {"full_attention": YARN}
        settings["layer_types"] = ["sliding_attention", "full_attention"]
    model = create(kind, **settings)
    logits = unpacked_logits(Checkpoint(locate(save_model(model, tmp_path))), TOKENS[:100])
    assert errors(logits, truth_of(model)(TOKENS[:100])).max() < 0.01


def test_queries_and_keys_of_40_at_head_size_64(tmp_path, text):
    model = create("gpt2", {"vocab_size": 300, "n_embd": 128, "n_head": 2, "n_layer": 1})
    qkv = model.transformer.h[0].attn.c_attn
    qkv.weight.data[:, :256], qkv.bias.data[:256] = 0, 40  # each product is 102,400
    folder = save_model(model, tmp_path / "model")
    llm = hotcold.load(hotcold.prepare(folder, weights="f16", text=text, quiet=True), sparsity=0)
    assert errors(llm.logits(TOKENS[:50], 10), truth_of(model)(TOKENS[:50])).max() < 0.05


def test_longrope_is_chosen_by_the_context(tmp_path, text):
    truth = FAMILIES["phi4-mini"](tmp_path / "model")(TOKENS[:200])
    path = hotcold.prepare(tmp_path / "model", weights="f16", text=text, quiet=True)
    short, long = (hotcold.load(path, context=context, sparsity=0) for context in (256, 257))
    assert errors(short.logits(TOKENS[:200], 10), truth).max() < 0.05
    assert errors(long.logits(TOKENS[:200], 10), truth).max() > 1


def test_the_activation_can_be_overridden(tmp_path):
    truth = FAMILIES["falcon-40b"](tmp_path)(TOKENS[:40])
    edit_json(tmp_path / "config.json", activation=None)  # as ReluFalcon may have it
    source = locate(tmp_path)
    assert errors(unpacked_logits(Checkpoint(source), TOKENS[:40]), truth).max() > 0.3
    assert errors(unpacked_logits(Checkpoint(source, "relu"), TOKENS[:40]), truth).max() < 0.02
    for wrong in ("ReLU", "drelu", ""):  # the second needs a gated FFN
        with pytest.raises(hotcold.errors.InputError, match=f"one of silu, .*relu2, not '{wrong}'"):
            Checkpoint(source, wrong)


def test_an_override_drops_fatrelus_threshold(tmp_path):
    FAMILIES["prosparse"](tmp_path)
    configs = [Checkpoint(locate(tmp_path), name).config for name in (None, "relu")]
    assert [config.first_neurons.relu_threshold for config in configs] == [0.3, 0]


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("matrix", ["fc1", "fc2"])
def test_a_predictor_is_whole_in_every_layer(tmp_path, layer, matrix):
    FAMILIES["turbosparse"](tmp_path)
    name = f"model.layers.{layer}.mlp.predictor.{matrix}.weight"
    edit_tensors(tmp_path / "model.safetensors", {name: None})
    with pytest.raises(hotcold.Error, match=f"missing the tensor '{name}'"):
        Checkpoint(locate(tmp_path))
