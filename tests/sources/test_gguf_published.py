"""Small random files with the keys and tensor names of published ones load, prepare and run."""

import json
from pathlib import Path

import numpy as np
import pytest
from gguf_files import open_gguf
from gguf_headers import WORDS, write_small

import hotcold

PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "data" / "published"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason=f"{PUBLISHED} is absent")
HEADERS = (
    "GLM-4.5-Air",
    "mistralai--Ministral-3-3B-Instruct-2512-Q4_K_M",
    "unsloth--Qwen3.6-35B-A3B-MTP-UD-Q4_K_S",
    "unsloth--gemma-4-E2B-it-Q4_K_M",
)
SIZES = {"block_count": 3, "context_length": 256, "embedding_length": 64}
SIZES |= {"attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 32}
SIZES |= {"attention.layer_norm_rms_epsilon": 1e-6, "feed_forward_length": 64}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
EXPERTS |= {"nextn_predict_layers": 1, "rope.dimension_count": 16}
# By architecture: its own keys, and its tokenizer's.
MADE_UP = {
    "glm4moe": (
        EXPERTS | {"expert_shared_count": 1, "leading_dense_block_count": 1},
        {"model": "gpt2", "pre": "glm4"},
    ),
    "mistral3": ({}, {"model": "gpt2", "pre": "tekken", "scores": [0]}),
    "qwen35moe": (
        EXPERTS
        | {"full_attention_interval": 2, "ssm.conv_kernel": 4, "ssm.state_size": 8}
        | {"ssm.group_count": 1, "ssm.time_step_rank": 2, "ssm.inner_size": 16},
        {"model": "gpt2", "pre": "qwen35"},
    ),
    "gemma4": (
        {"attention.sliding_window_pattern": [False, True, False], "attention.sliding_window": 8}
        | {"attention.key_length_swa": 16, "attention.shared_kv_layers": 1}
        | {"embedding_length_per_layer_input": 32},
        {"model": "gemma4", "token_type": [3, 1], "bos_token_id": 2},
    ),
}


def assert_header_runs(header, folder):
    write_small(path := folder / "m.gguf", header)
    (text := folder / "calibration.txt").write_text(" ".join(map(str, range(100, 260))))
    packed = hotcold.prepare(path, weights="f16", text=text, threads=1, quiet=True)
    with hotcold.load(packed, threads=1, sparsity=0, context=64) as llm:
        assert len(llm.generate("Hello", 3, ignore_eos=True).token_ids) == 3
        assert np.isfinite(llm.logits([40, 41, 42], 3)).all()
    if header["general.architecture"] == "gemma4":  # <eos>, which has the type of text, and <turn|>
        assert open_gguf(path).config.end_tokens == (1, WORDS - 4)


@needs_published
@pytest.mark.parametrize("name", HEADERS)
def test_published_headers(tmp_path, name):
    header = json.loads((PUBLISHED / "gguf" / f"{name}.json").read_text())
    assert len(write_small(whole := tmp_path / "whole.gguf", header)) == header["_tensor_count"]
    assert open_gguf(whole).config.layers > 25
    if (architecture := header["general.architecture"]) != "gemma4":  # its lists fix its depth
        header[f"{architecture}.block_count"] = 5  # every kind of layer, in a tenth of the time
    assert_header_runs(header, tmp_path)


@pytest.mark.parametrize("name", MADE_UP)
def test_made_up_headers(tmp_path, name):
    own, tokenizer = MADE_UP[name]
    header = {f"{name}.{key}": value for key, value in (SIZES | own).items()}
    header |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    assert_header_runs(header | {"general.architecture": name}, tmp_path)
