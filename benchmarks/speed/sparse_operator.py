"""The sparse operators against the dense ones, on random 4096 x 4096 matrices out of cache."""

import argparse
import json
import mmap
import time
from statistics import median

import numpy as np
from gguf import GGMLQuantizationType, quants

from hotcold.backends.cpu import CpuBackend
from hotcold.rows.base import Rows
from hotcold.rows.encode import quantized_rows
from hotcold.rows.float16 import Float16
from hotcold.rows.q4_0 import Q4_0
from hotcold.rows.widths import Widths

SIZE = 4096
POOL = 1 << 30  # bytes of copies: even a tenth of them is more than any cache holds
SKIPPED = (0, 0.2, 0.5, 0.8, 0.9)


def copies(cpu: CpuBackend, rows: Rows) -> list:
    """On huge pages, as a packed file's rows are where the system allows."""
    memory = mmap.mmap(-1, POOL, access=mmap.ACCESS_COPY)
    memory.madvise(mmap.MADV_HUGEPAGE)
    tensors = rows.tensors()
    ((name, bits),) = (item for item in tensors.items() if item[1].dtype == np.uint8)
    pool = np.frombuffer(memory, np.uint8, POOL - POOL % bits.size).reshape(-1, *bits.shape)
    pool[:] = bits
    return [cpu.load_rows(rows.of_tensors(SIZE, tensors | {name: data}))[0] for data in pool]


def seconds(cpu: CpuBackend, operator: str, matrices: list, skipped: float, seed: int) -> float:
    """For one call, made from Python, with a new random selection each time."""
    random = np.random.default_rng(seed)
    masks = random.random((len(matrices), 1, SIZE)) >= skipped
    x, out = random.standard_normal((1, SIZE), np.float32), np.empty((1, SIZE), np.float32)
    if operator == "dot":
        calls = [
            (m, x, mask if skipped else None, out) for m, mask in zip(matrices, masks, strict=True)
        ]
    else:
        calls = [(m, x * mask, out) for m, mask in zip(matrices, masks, strict=True)]
    function, start = getattr(cpu.native, operator), time.perf_counter()
    for arguments in calls:
        function(*arguments)
    return (time.perf_counter() - start) / len(calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    cpu, matrix = (
        CpuBackend(options.threads),
        np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32),
    )
    blocks = Q4_0(SIZE, quants.quantize(matrix, GGMLQuantizationType.Q4_0))
    rotated, results = quantized_rows(matrix, Widths(four=SIZE)), {}
    for rows in (rotated, blocks, Float16.encode(matrix), blocks.transposed()):
        matrices = copies(cpu, rows)
        for operator in reversed(rows.cpu_operators):
            rounds = [
                [seconds(cpu, operator, matrices, share, turn) for share in SKIPPED]
                for turn in range(options.rounds)
            ]
            speedups = {
                f"{share:.0%}": round(median(times[0] / times[i] for times in rounds), 2)
                for i, share in enumerate(SKIPPED)
                if share
            }
            dense = round(1e6 * median(times[0] for times in rounds))
            results[f"{rows.name} {operator}"] = {"dense_microseconds": dense, **speedups}
    print(json.dumps(results, indent=2))
