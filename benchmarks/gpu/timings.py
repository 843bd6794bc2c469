"""The GPU engine's timings, on synthetic models. A part that fails stops no other."""

import argparse
import json
import tempfile
import traceback
from pathlib import Path

from benchmarks.gpu import default_format, prompts, relu_modes
from hotcold.backends.cpu import thread_count
from hotcold.backends.gpu import open_device

PARTS = {
    "dense": default_format.time_dense,
    "mixture": default_format.time_mixture,
    "prompt": prompts.time_prompt,
    "cpu_threads": default_format.time_threads,
    "relu": relu_modes.measure,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "emulated"], default="cuda")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--shape", choices=relu_modes.SHAPES, help="of the ReLU model: 13b, or tiny if emulated")
    add("--budget", type=float, default=0.6, help="a share of the ReLU model's file")
    add("--threads", type=int, default=min(8, thread_count(None)))
    add("--modes", nargs="+", choices=relu_modes.MODES, default=relu_modes.MODES)
    add("--batches", nargs="+", type=int, default=[1, 8, 32])
    add("--prompt", type=int, help="tokens at batch 1")
    add("--steps", type=int, help="the most that are timed")
    add("--json", type=Path, default=Path("build/gpu-check/results.json"))
    args = parser.parse_args(arguments)
    real = args.device == "cuda"
    args.shape = args.shape or ("13b" if real else "tiny")
    args.prompt, args.steps = args.prompt or (128 if real else 2), args.steps or (12 if real else 1)
    report = {"timings_are_real": real, "failures": {}}

    def save():
        unfinished = args.json.with_suffix(".partial")
        unfinished.write_text(json.dumps(report, indent=2) + "\n")
        unfinished.replace(args.json)

    args.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in args.parts:
            try:
                if name != "cpu_threads":
                    report["device"] = open_device(args.device).name
                # The ReLU model's figures lie at the top, where they always have.
                own = report if name == "relu" else report.setdefault(name, {})
                PARTS[name](args, Path(folder), own, save)
            except Exception as error:
                traceback.print_exc()
                report["failures"][name] = repr(error)
            save()
    print(f"Wrote {args.json}" + ("" if real else "; the emulated device's timings mean nothing"))
    return f"Failed: {', '.join(report['failures'])}" if report["failures"] else 0
