"""Sets the cost model's predictions beside measured CPU decode, and times the largest solve.

Run it with nothing else running. Each round measures the machine, then decodes with every model,
so that drift in the memory's speed meets both alike. With no packed files, it makes three
synthetic models, which take 2.7 GB of temporary space.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median

from benchmarks.common.synthetic_relu import SyntheticModel
from hotcold.backends.cpu import CpuBackend
from hotcold.formats.packed import PackedFile
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions
from hotcold.measure.speed import _Ours
from hotcold.offline.text.corpus import built_in
from hotcold.placement import hardware
from hotcold.placement.blank import shape_demand
from hotcold.placement.costs import CostModel
from hotcold.placement.demand import packed_demand
from hotcold.placement.index import place_demand
from hotcold.placement.timings import time_cpu
from hotcold.sources import shapes
from hotcold.sources.synthetic import relu_llama
from hotcold.text.tokenizer import Tokenizer

TOLERANCE = 0.2
SOLVE_SECONDS = 30
LEAD = 8  # tokens of untimed prompt


def ungated(part):
    return replace(part, neurons=replace(part.neurons, gated=False)) if part.neurons else part


SYNTHETIC = {
    "narrow": SyntheticModel(relu_llama(1024, 4096, 24), predictor_width=256),
    "wide": SyntheticModel(relu_llama(4096, 11008, 10), predictor_width=1024),
    "f16": SyntheticModel(relu_llama(2048, 8192, 6).changed(ungated), 0.04, 0.08, weights="f16"),
}


class Case:
    def __init__(self, packed: PackedFile, cpu: CpuBackend, sparsity: float | str, tokens: int):
        self.name = {"model": packed.manifest.source, "sparsity": sparsity}
        loading = LoadOptions(context=LEAD + tokens, sparsity=sparsity, device="cpu")
        self.runner = _Ours(LoadedModel(packed, loading, cpu))
        self.demand = packed_demand(packed, sparsity)
        documents = built_in("eval", Tokenizer(packed.tokenizer_files()))
        self.text = list(islice(cycle(chain.from_iterable(documents)), LEAD + tokens))
        self.measured, self.predicted = [], []

    def run(self, machine: hardware.Hardware) -> None:
        position = (LEAD + len(self.text) + 1) // 2
        self.cost = CostModel(self.demand, machine, position).cpu_only()
        self.runner.prefill(self.text[:LEAD])
        start = time.perf_counter()
        for token in self.text[LEAD:]:
            self.runner.decode(token)
        self.measured.append((len(self.text) - LEAD) / (time.perf_counter() - start))
        self.predicted.append(1 / self.cost.seconds)

    def report(self) -> dict:
        errors = [p / m - 1 for p, m in zip(self.predicted, self.measured, strict=True)]
        return self.name | {
            "predicted_tokens_per_second": median(self.predicted),
            "measured_tokens_per_second": median(self.measured),
            "error": median(errors),
            "errors": [round(error, 3) for error in errors],
            "predicted_mb_per_token": self.cost.cpu_bytes / 1e6,
            "measured_mb_per_token": self.runner.usage.bytes_per_step / 1e6,
        }


def decode(paths: list[Path], cpu: CpuBackend, rounds: int, tokens: int) -> dict:
    files = [PackedFile(path) for path in paths]
    cases = [Case(packed, cpu, level, tokens) for packed in files for level in (0, "auto")]
    bandwidths = []
    for turn in range(rounds):
        timings = time_cpu(cpu)
        bandwidths.append(timings.bandwidth)
        for case in cases[:: -1 if turn % 2 else 1]:
            case.run(hardware.Hardware("this machine", timings.bandwidth, timings=timings))
    return {"gb_per_second": bandwidths, "decode": [case.report() for case in cases]}


def solve(machine: str) -> dict:
    """From the shape to the placement, with no cache. The first call also imports SciPy."""
    start, described = time.perf_counter(), hardware.NAMED[machine]
    demand = shape_demand(shapes.NAMED["opt-175b"])
    placement = place_demand(demand, described, described.default_budget, 2048, reset=True)
    return {
        "hardware": machine,
        "seconds": time.perf_counter() - start,
        "layers_in_the_program": sum(layer.on_gpu for layer in placement.layers),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="packed models")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-r", "--rounds", type=int, default=7)
    parser.add_argument("-n", "--tokens", type=int, default=32, help="decoded in each run")
    given = parser.parse_args()
    cpu = CpuBackend(given.threads)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HOTCOLD_HOME"] = folder
        paths = given.files or [model.save(Path(folder, name)) for name, model in SYNTHETIC.items()]
        report = {"threads": cpu.threads, "kernels": cpu.kernels}
        report |= decode(paths, cpu, given.rounds, given.tokens)
        report["opt_175b_solve"] = [solve("a100"), solve("pc-high")]
    print(json.dumps(report, indent=2))
    if any(abs(case["error"]) > TOLERANCE for case in report["decode"]):
        sys.exit(f"a prediction is off by more than {TOLERANCE:.0%}")
    if any(run["seconds"] > SOLVE_SECONDS for run in report["opt_175b_solve"]):
        sys.exit(f"a solve took more than {SOLVE_SECONDS} s")
