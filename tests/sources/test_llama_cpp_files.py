"""GGUF files that llama.cpp made: its converter's for each family, and its vocabularies.

HOTCOLD_LLAMA_CPP names a copy of its source. None of its files is in this repository.
"""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from families import BIASES, LINEAR, LLAMA3, SIZES, WINDOW, YARN, create, longrope, truth_of
from gguf_files import VOCABULARY, convert, open_gguf
from latent_families import create_latent
from mixture_families import MULTIPLIERS, create_mixture
from newer_families import create_newer
from recurrent_families import create_recurrent
from tiny_transformers import save_model
from vocabularies import sentencepiece_model

import hotcold
from benchmarks.quality.mixture_fidelity import FollowedPicks, NotingCpu, all_logits
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Transformer
from hotcold.sources.gguf.architectures import ORDINARY
from hotcold.sources.gguf.header import Header
from hotcold.sources.gguf.tokenizer import EmbeddedTokenizer
from hotcold.sources.opening import open_model
from hotcold.sources.settings import Settings
from hotcold.sources.source import locate
from hotcold.text.tokenizer import Tokenizer

SOURCE = Path(os.environ.get("HOTCOLD_LLAMA_CPP", ""))
pytestmark = pytest.mark.skipif(not SOURCE.name, reason="HOTCOLD_LLAMA_CPP is not set")

TOKENS = np.random.default_rng(0).integers(3, 290, 1050).tolist()
WIDE = SIZES | {"vocab_size": VOCABULARY}
UNGROUPED = {k: v for k, v in WIDE.items() if k not in ("num_key_value_heads", "intermediate_size")}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
GEMMA_ROPE = {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 500.0}}
# Only with settings that a GGUF file can hold.
MODELS = {
    "llama": partial(create, "llama", WIDE, rope_parameters=LLAMA3, **BIASES),
    "qwen2": partial(create, "qwen2", WIDE, rope_parameters=YARN, tie_word_embeddings=True),
    "qwen3": partial(create, "qwen3", WIDE, head_dim=32, rope_parameters=YARN),
    "smollm3": partial(create, "smollm3", WIDE, no_rope_layers=[0, 1], rope_parameters=YARN),
    "arcee": partial(create, "arcee", WIDE, rope_parameters=YARN),
    "nemotron": partial(create, "nemotron", WIDE, head_dim=32, **BIASES),
    "gemma2": partial(
        create, "gemma2", WIDE, attn_logit_softcapping=2.0, final_logit_softcapping=5.0, **GEMMA
    ),
    "gemma3": partial(
        create, "gemma3_text", WIDE, num_hidden_layers=6, rope_parameters=GEMMA_ROPE, **GEMMA
    ),
    "phi3": partial(
        create, "phi3", WIDE, sliding_window=WINDOW, **longrope(9, partial_rotary_factor=0.75)
    ),
    "gpt2": partial(create, "gpt2", UNGROUPED, n_ctx=2048),
    "falcon": partial(create, "falcon", UNGROUPED, new_decoder_architecture=True, num_kv_heads=2),
    "granite": partial(create, "granite", WIDE, **MULTIPLIERS),
    "granitemoe": partial(create_mixture, "granitemoe", WIDE),
    "granitemoeshared": partial(create_mixture, "granitemoeshared", WIDE),
    "mixtral": partial(create_mixture, "mixtral", WIDE, sliding_window=None),
    "olmoe": partial(create_mixture, "olmoe", WIDE),
    "qwen2_moe": partial(create_mixture, "qwen2_moe", WIDE, decoder_sparse_step=1),
    "qwen3_moe": partial(
        create_mixture, "qwen3_moe", WIDE, mlp_only_layers=[], use_sliding_window=False
    ),
    "glm4_moe": partial(create_mixture, "glm4_moe", WIDE),
    **{
        name: partial(create_latent, name, WIDE)
        for name in ("deepseek_v3", "glm4_moe_lite", "plain queries")
    },
    "qwen3_5": partial(create_recurrent, "qwen3_5", WIDE),
    "qwen3_5_moe": partial(create_recurrent, "qwen3_5_moe", WIDE),
    **{
        name: partial(create_newer, name, WIDE)
        for name in ("gemma4", "gemma4-experts", "gemma4-unified", "gpt-oss", "ministral3-vision")
    },
    "qwen3_next": partial(
        create_recurrent, "qwen3_next", WIDE, mlp_only_layers=[], norm_topk_prob=True
    ),
}
SENTENCEPIECE = ("gemma2", "gemma3", "gemma4", "phi3", "nemotron")
GEMMA_TOKENIZER = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
VOCABULARIES = (
    *("command-r", "deepseek-coder", "falcon", "gemma-4", "gpt-2", "llama-bpe", "llama-spm"),
    *("mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each family, its model and its folder."""
    found = {name: (build(), tmp_path_factory.mktemp(name)) for name, build in MODELS.items()}
    for name, (model, folder) in found.items():
        save_model(model, folder)
        if name.startswith(SENTENCEPIECE):
            (folder / "tokenizer.json").unlink()
            (folder / "tokenizer.model").write_bytes(sentencepiece_model())
        if name.startswith("gemma4"):  # it has such pieces as merges
            (folder / "tokenizer_config.json").write_text(json.dumps(GEMMA_TOKENIZER))
            files = open_model(locate(folder)).tokenizer_files
            (folder / "tokenizer.json").write_bytes(files["tokenizer.json"])
        if name == "gemma4-unified":  # the converter knows it only by its wrapper's name
            config = folder / "config.json"
            config.write_text(config.read_text().replace("CausalLM", "ConditionalGeneration"))
    convert(SOURCE, [folder for _, folder in found.values()])
    return found


@pytest.mark.parametrize("family", MODELS)
def test_converted_files_give_transformers_logits_and_decode(converted, family):
    model, folder = converted[family]
    assert not (error := folder / "error.txt").exists(), error.read_text()[-1000:]
    (text := folder / "calibration.txt").write_text(" ".join(map(str, TOKENS[:160])))
    prepare = partial(hotcold.prepare, folder / "fused.gguf", text=text, threads=1, quiet=True)
    packed = PackedFile(prepare(weights="f16"))
    config = packed.config.for_context(len(TOKENS))
    exact = Transformer(NotingCpu(1), config, packed.outer(), packed.layers())
    logits = all_logits(exact, TOKENS)
    with FollowedPicks(exact.backend.noted) as followed:  # they differ only in near ties
        truth = truth_of(model)(TOKENS)
    assert np.max(followed.gaps, initial=0) < 0.003
    assert np.abs(logits - truth).max() < 0.05

    plain, fused = (open_gguf(folder / f"{name}.gguf") for name in ("plain", "fused"))
    for layer in range(config.layers):
        for name, site in plain.weights(layer).sites.items():
            other = fused.weights(layer).sites[name]
            assert np.array_equal(site.rows.decode(), other.rows.decode())
            assert np.array_equal(site.bias, other.bias)

    llm = hotcold.load(prepare(), threads=1, context=2048, sparsity=0.3)
    assert llm.generate(TOKENS[:60], 8, ignore_eos=True).usage.skipped > 0.1
    assert np.corrcoef(llm.logits(TOKENS[:120], 20)[20:].ravel(), truth[20:120].ravel())[0, 1] > 0.8


@pytest.mark.parametrize("name", VOCABULARIES)
def test_vocabularies_give_the_expected_ids(name):
    path = SOURCE / "models" / f"ggml-vocab-{name}.gguf"
    metadata = Settings(Header(path).metadata, name)
    size = len(metadata.values["tokenizer.ggml.tokens"])
    # Some are of models that we cannot run, and have the tokenizer of one that we can.
    architecture = ORDINARY.get(metadata.text("general.architecture"), ORDINARY["llama"])
    files = EmbeddedTokenizer(metadata, architecture, size).files()
    if (
        name == "qwen35"
    ):  # its own tokenizer composes accents first, as ours does; llama.cpp does not
        composed = Tokenizer(files)
        assert composed.encode("e\u0301") == composed.encode("\u00e9")
        plain = json.loads(files["tokenizer.json"]) | {"normalizer": None}
        files |= {"tokenizer.json": json.dumps(plain).encode()}
    ours, divider = Tokenizer(files), "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(divider).split(divider)
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = ours.encode(text)[len(ours.start_tokens) :]
        assert ids == list(map(int, line.split())), text
        assert ours.decode(ids) == text
