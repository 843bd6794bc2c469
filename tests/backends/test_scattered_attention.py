"""Indexed and latent attention: the kernels against NumPy, and the index against transformers."""

from dataclasses import replace

import numpy as np
import pytest

from hotcold.backends import _native
from hotcold.backends.cpu import PAGE, CpuBackend
from hotcold.backends.reference import ReferenceBackend
from hotcold.backends.reference_attention import Indexed, index_mask
from hotcold.errors import ModelError
from hotcold.parts.attention import AttentionSpec, IndexSpec
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.rows.encode import byte_rows, exact_rows

TOKENS = 290  # more than two segments
SPEEDS = (1.0, 0.3, 0.05, 0.01)
INDEXED = AttentionSpec(64, 10, 2, 24, SPEEDS + (0.0,) * 8, index=IndexSpec(3, 16, 136, 4))
LATENT = LatentAttentionSpec(64, 37, 40, 12, 10, SPEEDS, 1e-6)
SPECS = {
    "indexed": INDEXED,
    "groups across pages": replace(INDEXED, index=IndexSpec(1, 8, 15, 5)),
    "groups of one": replace(INDEXED, kv_heads=1, index=IndexSpec(5, 32, 7, 1)),
    "latent": LATENT,
    "one latent head": replace(LATENT, heads=1, rank=64, still_dim=40),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Run:
    """One sequence of random inputs."""

    def __init__(self, backend, spec, seed=0):
        self.cache = backend.new_cache(spec.kv, TOKENS)
        if isinstance(spec, LatentAttentionSpec):
            encode = exact_rows if spec.heads == 1 else byte_rows
            matrices = (encode(0.2 * normal(*shape)) for shape in spec.matrices.values())
            self.kernel, self.attend = backend.load_latent(spec, *matrices), backend.attend_latent
            widths = spec.queries, spec.cached
        else:
            norm = 1 + 0.2 * normal(spec.index.head_dim)
            self.kernel, self.attend = (
                backend.load_indexed(spec, norm, 1e-6),
                backend.attend_indexed,
            )
            widths = spec.sites[0].outputs, spec.matrices["index.projection"][0]
        self.inputs = [normal(TOKENS, width, seed=seed + width) for width in widths]
        self.out = np.full((TOKENS, spec.sites[-1].inputs), np.nan, np.float32)

    def over(self, *cuts):
        for start, end in zip(cuts[:-1], cuts[1:], strict=True):
            inputs = (x[start:end] for x in self.inputs)
            self.attend(self.kernel, *inputs, self.cache, start, self.out[start:end])
        return self.out[cuts[0] : cuts[-1]].copy()


@pytest.mark.parametrize("kernels", _native.instruction_sets())
@pytest.mark.parametrize("kv_cache", ["f16", "q8"])
@pytest.mark.parametrize("name", SPECS)
def test_the_kernels_match_the_reference_whatever_the_chunks_and_threads(name, kv_cache, kernels):
    def run(threads):
        return Run(CpuBackend(threads, kernels, kv_cache), SPECS[name])

    whole = run(1).over(0, TOKENS)
    expected = Run(ReferenceBackend(kv_cache), SPECS[name]).over(0, 41, TOKENS)
    errors = np.linalg.norm(whole - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < (3e-3 if kv_cache == "q8" else 3e-4)  # a last bit can turn a rounding
    assert np.array_equal(run(3).over(0, 1, 2, 31, 33, 139, 140, 257, 289, TOKENS), whole)


@pytest.mark.parametrize("name", SPECS)
def test_a_sequence_can_go_back_to_any_token(name):
    cpu = CpuBackend(1)
    run, other = Run(cpu, SPECS[name]), Run(cpu, SPECS[name], seed=1)
    whole, other.cache = run.over(0, 170), run.cache
    for length in (161, 160, 158, 157):
        other.over(length, 170)
        assert np.array_equal(run.over(*range(length, 171)), whole[length:])


def test_past_the_budget_a_token_reads_only_index_keys_and_chosen_positions():
    cpu, spec = CpuBackend(1), replace(INDEXED, index=IndexSpec(3, 16, 8, 4))
    run, last = Run(cpu, spec), TOKENS - 1
    expected, before = run.over(0, TOKENS)[last:], cpu.bytes_read
    queries, keys = np.split(run.inputs[1], [-16], axis=1)
    kernel = Indexed(spec, 1 + 0.2 * normal(16), 1e-6)
    unseen = np.flatnonzero(index_mask(kernel, queries[last:], keys)[0])
    assert TOKENS - len(unseen) == 8 + TOKENS % 4
    for page, slot in zip(*np.divmod(unseen, PAGE), strict=True):
        heads = run.cache[page, 0, 0, : PAGE * 2 * spec.keys].view(np.float16)
        heads.reshape(spec.kv_heads, PAGE, -1)[:, slot] = np.nan
    assert np.array_equal(run.over(last, TOKENS), expected)
    read = 10 * spec.kv.position_bytes + TOKENS // 4 * 2 * 16
    assert cpu.bytes_read - before == read == pytest.approx(spec.kv.bytes_read(TOKENS), abs=16)


@pytest.mark.parametrize("backend", [CpuBackend(2), ReferenceBackend()], ids=["cpu", "reference"])
def test_of_equal_groups_the_earlier_are_chosen(backend):
    run = Run(backend, replace(INDEXED, index=IndexSpec(3, 16, 8, 4)))
    qkv, index = run.inputs
    qkv[:], index[:, :-16] = 0, 0
    qkv[:, -INDEXED.keys :] = np.arange(TOKENS)[:, None]  # the values
    assert run.over(0, 102)[-1] == pytest.approx(np.mean([*range(8), 100, 101]))


def test_a_token_caches_only_its_latent_and_its_rotary_key():
    spec = LatentAttentionSpec(7168, 128, 512, 128, 128, (0.5,) * 32, 1e-6, query_rank=1536)
    assert CpuBackend(1).new_cache(spec.kv, 4096).nbytes == 4096 * 2 * (512 + 64)
    assert CpuBackend(1, kv_cache="q8").cache_bytes(spec.kv, 4096) == 4096 * (512 + 64 + 2 * 4)
    assert spec.kv.position_bytes == 2 * (512 + 64)


@pytest.mark.parametrize("name", ["indexed", "latent"])
def test_arrays_that_do_not_fit_are_refused(name):
    run = Run(cpu := CpuBackend(1), SPECS[name])
    first, second = run.inputs
    for arguments, message in (
        ((first, second, run.cache, 31), "too short"),
        ((first, second, cpu.new_cache(replace(INDEXED, index=None).kv, TOKENS), 0), "not fit"),
        ((first, second[:, 1:], run.cache, 0), "wrong width"),
        ((first, second[1:], run.cache, 0), "wrong shape"),
    ):
        with pytest.raises(ValueError, match=message):
            run.attend(run.kernel, *arguments, run.out)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: IndexSpec(2, 12, 8, 4), "multiple of 8"),
        (lambda: IndexSpec(2, 16, 10, 4), "must divide its budget"),
        (lambda: IndexSpec(2, 16, 512, 256), "at most 128"),
        (lambda: replace(INDEXED, frequencies=(1.0,) * 12), "cannot rotate 24"),
        (lambda: replace(INDEXED, window=9), "plain attention"),
        (lambda: replace(LATENT, rank=36), "latent of size 36"),
        (lambda: replace(LATENT, frequencies=()), "rotary key of size 0"),
    ],
)
def test_shapes_that_cannot_run_are_refused(make, message):
    with pytest.raises(ModelError, match=message):
        make()


@pytest.mark.parametrize("group", [3, 4])
def test_the_index_chooses_what_transformers_chooses(group):
    import torch
    from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen4

    index = IndexSpec(heads=12, head_dim=16, budget=24, group=group)  # so no score is zero
    sizes = {"n_heads": 12, "kv_heads": 1, "head_dim": 16, "budget": 24, "compress_ratio": group}
    config = qwen4.Qwen4ExpTextConfig(
        hidden_size=64,
        head_dim=32,
        partial_rotary_factor=0.25,
        **{f"indexer_{key}": size for key, size in sizes.items()},
    )
    torch.manual_seed(0)
    theirs, x = (
        qwen4.Qwen4ExpTextQSAIndexer(config, 0).requires_grad_(False),
        torch.randn(1, 70, 64),
    )
    theirs.k_layernorm.weight.normal_(0, 0.3)
    angles = (torch.arange(70)[:, None] * torch.tensor(SPEEDS)).tile(2)[None]
    chosen = theirs(x, (angles.cos(), angles.sin()), torch.arange(71)[None])[0].numpy()

    queries, keys = theirs.index_qk_proj(x[0]).split([index.queries, 16], dim=1)
    queries = theirs.q_layernorm(queries.reshape(70, 12, 16)).reshape(70, -1)
    norm = 1 + theirs.k_layernorm.weight.numpy()
    kernel = Indexed(replace(INDEXED, index=index), norm, config.rms_norm_eps)
    mask = index_mask(kernel, queries.numpy(), keys.numpy())
    assert [np.flatnonzero(row == 0).tolist() for row in mask] == [
        sorted(row[row >= 0].tolist()) for row in chosen
    ]
    assert np.count_nonzero(mask[-1] == 0) == 24 + 70 % group
