"""Every kernel through Triton's compiler, at real models' sizes and with a real card's tiles.

By default, every variant is compiled for one kind of card, and one of each kernel for the others.
HOTCOLD_TEST_ALL_KERNELS=1 compiles them all for all, which takes some minutes.
"""

import os
import re
import subprocess

import numpy as np
import pytest
import torch
from gpu_parts import new_backend, new_device
from random_weights import FORMATS, floats, random_rows, random_site

from hotcold.backends.gpu import attention
from hotcold.backends.gpu import table as columns
from hotcold.backends.gpu.delta import GpuDelta
from hotcold.backends.gpu.device import tiles_for
from hotcold.backends.gpu.expert_stream import ExpertStream, Streamed
from hotcold.backends.gpu.experts import ExpertShape, ExpertSlots
from hotcold.backends.gpu.layout import pool_planes
from hotcold.parts.attention import AttentionSpec, IndexSpec
from hotcold.parts.common.operators import Picks
from hotcold.parts.common.specs import NeuronSpec, Routing
from hotcold.parts.common.weights import Cutoff, Expert, Norm, Router
from hotcold.parts.delta import DeltaSpec
from hotcold.parts.latent_attention import LatentAttentionSpec
from hotcold.rows.float16 import Float16
from hotcold.rows.q8_row import Q8Row
from hotcold.rows.rotated import Rotated

KERNELS = {
    *("axpy", "select", "matmul", "finish", "rotate", "dot", "halve", "dot_many"),
    *("store", "attend", "combine", "convolve", "recur", "norm", "activate", "route", "group"),
    *("add_to_tokens", "judge", "store_keys", "rank_groups"),
    *("store_latents", "by_head", "attend_latents"),
}
WIDTH = 4096


def launch_products(gpu, random):
    ffn = NeuronSpec(WIDTH, 32, "silu")
    for kind in ("rotated", *FORMATS[:-1], "mxfp4_t"):
        site = gpu.load_site(random_site(random, kind, 32, WIDTH))
        for tokens in (1, 9, 40)[: 3 if kind == "rotated" else 2]:
            sparse, x = gpu.flags(tokens, True), gpu.empty((tokens, 64))
            y = gpu.project_activated(site, x, ffn, Cutoff(1), sparse, None)
            if not kind.endswith("_t"):
                gpu.dot(site, y, gpu.empty((tokens, 32)) > 0, x)
    spec, routing = NeuronSpec(64, 32, "clamped_glu"), Routing(128, 8)
    like = Expert(random_site(random, "rotated", 64, 64), random_site(random, "rotated", 32, 64))
    slots = ExpertSlots(gpu.products, gpu.arena, ExpertShape.of(spec, like, 128), 2)
    router = gpu.load_router(Router(random_rows(random, "f16", 128, 64, 1)), routing)
    for tokens in (1, 9):
        x, cutoffs = gpu.empty((tokens, 64)), (Cutoff(1),) * 2
        slots.mix(x, gpu.route(router, x), cutoffs, gpu.flags(tokens, True), None, gpu.counters)
    stream = ExpertStream(gpu.products, gpu.arena, 1 << 16, 72)
    picks = Picks(np.zeros((9, 1), np.int32), np.ones((9, 1), np.float32))
    shape, sparse = ExpertShape.of(spec, like, 128), gpu.flags(9, True)
    stream.mix(Streamed(shape, x, picks, cutoffs, sparse, x, gpu.counters), [{0: like}], 9)
    x, weight = gpu.empty((1, 8192)), gpu.empty([8192])
    gpu.norm_for(site, Cutoff(1, 0.5), gpu.flags(1, True), x, Norm(weight, weight), 1e-5)
    gpu.activate(x, x, "gelu")
    gpu.project(
        gpu.load_site(random_site(random, "rotated", 32, WIDTH)),
        x[:, :32],
        Cutoff(1, 0.5),
        gpu.flags(1, True),
    )
    routing = Routing(256, 8, "sigmoid", groups=8, kept_groups=4)  # DeepSeek-V3's
    router = Router(random_rows(random, "f16", 256, 64, 1), floats(random, 256))
    gpu.route(gpu.load_router(router, routing), x[:, :64])


def launch_mixers(gpu, random):
    for size, cap in ((128, 0), (64, 0), (256, 50), (512, 0)):
        spec = AttentionSpec(WIDTH, 16, 4, size, (0,) * (size // 2), cap=cap)
        pool = gpu.arena.zeros((8, 64, size), torch.float16)
        for tokens in (1, 9):
            held = gpu.device.empty((4096, 2), torch.int32)
            table, rope = gpu.load(columns.blank(tokens)), gpu.empty((tokens, size + 1))
            qkv, cache = (
                gpu.empty((tokens, 24 * size)),
                attention.LayerCache(pool, table, held, rope),
            )
            gpu.attend(spec, qkv, cache, 0, qkv)
    spec = DeltaSpec(WIDTH, 2, 4, 128, 128, 4)
    vectors = {name: floats(random, *shape) for name, shape in spec.vectors.items()}
    delta, x = GpuDelta(gpu.arena, spec, vectors, 2), gpu.empty((9, 2048))
    delta.run(x, x, table, x)


def launch_scattered(gpu):
    """One token of Qwen3.8-Flash-Next, DeepSeek-V3 and GLM-4.7-Flash. More launch the same."""

    def cache(spec):
        pool = gpu.arena.zeros((pool_planes(spec.kv), 64, spec.kv.head_dim), torch.float16)
        held, table = gpu.device.empty((4096, 2), torch.int32), gpu.load(columns.blank(1))
        return attention.LayerCache(pool, table, held, gpu.empty((1, 257)), held)

    spec = AttentionSpec(2560, 24, 2, 256, (1,) * 32 + (0,) * 96, index=IndexSpec(4, 128, 2048, 4))
    kernel, x = gpu.load_indexed(spec, np.ones(128, np.float32), 1e-6), gpu.empty((1, 13312))
    gpu.attend_indexed(kernel, x, gpu.empty((1, 640)), cache(spec), 0, x)
    for heads, still, value, kind in ((128, 128, 128, Q8Row), (20, 192, 256, Float16)):
        spec = LatentAttentionSpec(WIDTH, heads, 512, still, value, (1,) * 32, 1e-6)
        kernel = gpu.load_latent(spec, *(kind.blank(*shape) for shape in spec.matrices.values()))
        queries, latents, out = (gpu.empty((1, n)) for n in (spec.queries, 576, spec.values))
        gpu.attend_latent(kernel, queries, latents, cache(spec), 0, out)


def variants(capability):
    device, random, found = new_device(), np.random.default_rng(0), {}

    def note(kernel, grid, *args, **options):
        found[kernel.__name__, *options.items()] = kernel, args, options

    device.tiles, device.launch = tiles_for(divmod(capability, 10), 128), note
    with device.working():
        gpu = new_backend(device, 1 << 26)
        launch_products(gpu, random)
        launch_mixers(gpu, random)
        launch_scattered(gpu)
    return list(found.values())


@pytest.fixture(autouse=True)
def kept_between_runs(request, monkeypatch):
    """Triton's key has a kernel's source, all that it calls, its options and the compiler. So only
    what has changed is compiled again, and everything is still inspected."""
    folder = os.environ.get("TRITON_CACHE_DIR") or request.config.cache.mkdir("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))


def compiled_for(capability, kernel, args, options):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    constants = {name: value for name, value in options.items() if name.isupper()}
    types = dict(zip(kernel.arg_names, map(mangle_type, args), strict=False))
    aligned = {  # as a launch finds them
        (index,): [["tt.divisibility", 16]]
        for index, (arg, parameter) in enumerate(zip(args, kernel.params, strict=False))
        if isinstance(arg, torch.Tensor)
        or (type(arg) is int and arg % 16 == 0 and not parameter.do_not_specialize)
    }
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    settings = {name: options[name] for name in options.keys() - constants.keys()}
    settings["enable_fp_fusion"] = True
    return triton.compile(source, GPUTarget("cuda", capability, 32), settings)


@pytest.mark.parametrize("capability", [75, 86, 89, 90, 120])
def test_every_kernel_compiles_ahead_of_time_with_no_spills(capability, tmp_path):
    from triton import knobs

    launches, faults = variants(capability), []
    if capability != 89 and not os.environ.get("HOTCOLD_TEST_ALL_KERNELS"):
        launches = list({launch[0]: launch for launch in reversed(launches)}.values())
    assert {kernel.__name__ for kernel, _, _ in launches} == KERNELS
    for kernel, args, options in launches:
        compiled, cubin = compiled_for(capability, kernel, args, options), tmp_path / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.check_output(command, text=True)
        spilled, shared = int(re.search(r"STACK:(\d+)", usage)[1]), compiled.metadata.shared
        if spilled or shared > 64 << 10:  # the least shared memory that any of these cards has
            faults.append(f"{kernel.__name__} {options}: {spilled} spilled, {shared} shared")
        lines = compiled.asm["ptx"].splitlines()
        atomics = [line for line in lines if "atom." in line or " red." in line]
        assert all("u64" in line and "relaxed" in line for line in atomics), "only counters"
        assert "tf32" not in compiled.asm["ptx"], "tensor cores round; the interpreter does not"
        if kernel.__name__ in ("axpy", "dot") and options["FORMAT"] == Rotated.gpu_kernel:
            loads = re.findall(r"tt\.load .*x\d+x!tt\.ptr<i32>, (#\w+)", compiled.asm["ttgir"])
            assert len(set(loads)) == 1, "one layout for the words of every kind of row"
            if options["PAIRS"] == WIDTH // 2:
                assert sum("ld.global.v4.b32" in line for line in lines) >= len(loads)
    assert not faults, "\n".join(faults)
