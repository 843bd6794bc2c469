"""The sampling settings that a model recommends reach its packed file."""

import json

import numpy as np
import pytest
from commands import save_small
from gguf_files import write_ordinary

import hotcold
from hotcold.formats.manifest import SamplingDefaults
from hotcold.formats.packed import PackedFile
from hotcold.sources.sampling import read_sampling


def test_usable_advice_is_packed_and_the_rest_is_passed_over(tmp_path):
    folder = save_small(tmp_path / "model")
    advice = {"temperature": 0.6, "top_k": 20, "top_p": 7, "min_p": "low", "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(advice))
    manifest = PackedFile(hotcold.prepare(folder, quiet=True)).manifest
    assert manifest.sampling == SamplingDefaults(temperature=0.6, top_k=20)


def test_gguf_keys_give_the_numbers_that_were_typed():
    values = {"general.sampling.temp": float(np.float32(0.6)), "general.sampling.top_k": -1}
    assert read_sampling(values) == SamplingDefaults(temperature=0.6)


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_suppressed_tokens_are_never_picked(kind, tmp_path):
    suppressed = [*range(3, 290, 2), 100_000]  # the last is past the vocabulary
    if kind == "gguf":
        source = tmp_path / "model.gguf"
        write_ordinary(source, metadata={"tokenizer.ggml.suppress_tokens": suppressed})
    else:
        source = save_small(tmp_path / "model")
        (source / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    with hotcold.load(source, quiet=True) as llm:
        picked = llm.generate([5], 40, temperature=9, seed=0, ignore_eos=True).token_ids
    assert len(set(picked)) > 20 and not set(picked) & set(suppressed)
