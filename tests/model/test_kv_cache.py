"""The 8-bit KV cache as users choose it. test_kernels.py has its arithmetic."""

import numpy as np
import pytest
from commands import call
from comparisons import TOKENS, in_chunks, kl, transformer

import hotcold
from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.model.transformer import Chunk


def test_it_changes_logits_a_little_and_shrinks_what_is_read(tiny_packed):
    models = [hotcold.load(tiny_packed, sparsity=0, kv_cache=kind) for kind in ("f16", "q8")]
    assert 0 < kl(*(llm.logits(TOKENS[:80], 80) for llm in models)).mean() < 0.01
    halves, narrow = (llm.generate(TOKENS[:80], 2, ignore_eos=True).usage for llm in models)
    vectors = 81 * 2 * 2 * 2  # positions, layers, heads, keys and values
    assert halves.bytes_per_step - narrow.bytes_per_step == vectors * (2 * 24 - (24 + 4))


def test_no_batch_thread_count_truncation_or_copy_changes_a_bit(tiny_packed):
    packed = PackedFile(tiny_packed)
    one, many = (transformer(packed, CpuBackend(n, kv_cache="q8")) for n in (1, 5))
    expected = in_chunks(one, TOKENS[:90], range(1, 90), 50)[45:]
    first = many.new_state(100)
    many.step([Chunk(first, TOKENS[:45] + TOKENS[500:550], 50)])
    second = first.fork(45, 200)
    first.rewind(45)
    both = many.step([Chunk(cache, TOKENS[45:90], 50, 45) for cache in (first, second)])
    assert np.array_equal(both, np.concatenate([expected, expected]))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_cache": "q8_0"}, "f16 or q8, not 'q8_0'"),
        ({"kv_cache": None}, "f16 or q8"),
        ({"kv_cache": "q8", "device": "cuda"}, "only on the CPU"),
        ({"kv_cache": "q8", "device": "emulated"}, "only on the CPU"),
    ],
)
def test_a_cache_that_cannot_be_had_is_refused_before_the_model_is_opened(settings, cause):
    with pytest.raises(hotcold.Error, match=cause):
        hotcold.load("absent.hotcold", **settings)


@pytest.mark.parametrize("command", ["run -p a", "serve --port 0", "bench"])
def test_each_command_takes_the_flag(tiny_packed, command, capsys):
    flags = ["--kv-cache", "q8", "--device", "emulated"]
    assert "only on the CPU" in call(capsys, *command.split(), tiny_packed, *flags).error()


def test_under_auto_it_leaves_a_gpu_unused_and_says_so(tiny_packed, monkeypatch, capsys):
    assert hotcold.load(tiny_packed, device="cpu", kv_cache="q8").device == "cpu"
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(gpu, "has_driver", lambda: True)
    assert hotcold.load(tiny_packed, kv_cache="q8").device == "cpu"
    assert capsys.readouterr().err == "A GPU has no q8 KV cache, so the model runs on the CPU.\n"
