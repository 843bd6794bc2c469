"""Seeded damage to each kind of file ends in hotcold.Error or a load, within time and memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gguf_files import NEURONS, write_ordinary, write_powerinfer
from test_gguf_tokenizer import pair_metadata
from vocabularies import byte_pairs, sentencepiece_model

CASES = int(os.environ.get("HOTCOLD_CORRUPTIONS", 120))  # for each file
TARGETS = {
    "opt/m.gguf": "read_model",
    "llama/m.gguf": "read_model",
    "opt/activation/activation_0.pt": "read_model",
    "predictors/model_0.pt": "read_predictors",
    "predictors/model_1.pt": "read_predictors",
    "bpe/tokenizer.model": "read_tokenizer",
    "unigram/tokenizer.model": "read_tokenizer",
    "pairs/vocab.json": "read_tokenizer",
    "pairs/merges.txt": "read_tokenizer",
}


def write_targets(root):
    for name in TARGETS:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    write_powerinfer(root / "opt/m.gguf", "opt")
    metadata = pair_metadata("qwen2")
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        metadata[key] = metadata[key][:-3]  # what the embedding has room for
    write_ordinary(root / "llama/m.gguf", "Q8_0", metadata)
    for layer in range(2):
        torch.save(torch.arange(NEURONS), root / f"opt/activation/activation_{layer}.pt")
        matrices = {"fc1.weight": torch.ones(2, 4), "fc2.weight": torch.ones(8, 2)}
        path = root / f"predictors/model_{layer}.pt"
        torch.save(matrices, path, _use_new_zipfile_serialization=bool(layer))
    (root / "bpe/tokenizer.model").write_bytes(sentencepiece_model())
    unigram = sentencepiece_model(
        model_type="unigram", hard_vocab_limit=False, normalization_rule_name="nmt_nfkc"
    )
    (root / "unigram/tokenizer.model").write_bytes(unigram)
    words, merges = byte_pairs()
    (root / "pairs/vocab.json").write_text(json.dumps(words))
    (root / "pairs/merges.txt").write_bytes("\n".join(merges).encode())


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_damaged_files_end_in_an_error_or_a_load(tmp_path):
    write_targets(tmp_path)
    targets = [f"{reader}:{name}" for name, reader in TARGETS.items()]
    script = Path(__file__).with_name("corrupt.py")
    command = [
        sys.executable,
        "-W",
        "error::RuntimeWarning",
        script,
        tmp_path,
        str(CASES),
        *targets,
    ]
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # each reserves memory
    child = subprocess.run(command, capture_output=True, text=True, env=os.environ | threads)
    assert (child.returncode, child.stderr) == (0, "")
    ends = json.loads(child.stdout)
    assert ends.keys() == TARGETS.keys()
    for name, counts in ends.items():
        assert sum(counts.values()) == CASES and counts["refused"] > CASES / 4, name
