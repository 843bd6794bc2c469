"""The time and memory of `prepare` on synthetic sources of published shapes, cut to a few layers.

Each is prepared twice: with a tiny vocabulary, which gives the cost of its layers, and with its
own, which adds that of the embedding and the head. It is downloaded from a stand-in for the Hub,
whose time does not count. The 27B needs 13 GB of disk.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.common.processes import Run, watch
from benchmarks.common.stand_in_hub import StandInHub
from benchmarks.common.synthetic_sources import CONFIGS, LEAST_VOCABULARY, write_source
from hotcold.formats.packed import PackedFile
from hotcold.offline.duration import preparing_seconds
from hotcold.offline.job import Job
from hotcold.offline.memory import preparing_bytes

_GGUF, _REPO = "-gguf", "stand-in/model"
# With the number of layers that each has by default.
SHAPES = {
    "llama-3-8b": 4,
    "qwen3.5-27b": 4,
    f"qwen3.5-27b{_GGUF}": 4,
    "qwen3-30b-a3b": 2,
    f"qwen3-30b-a3b{_GGUF}": 2,
}


def prepare(shape: str, options: argparse.Namespace, vocabulary: int) -> tuple[Run, Job]:
    name, layers = shape.removesuffix(_GGUF), options.layers or SHAPES[shape]
    with tempfile.TemporaryDirectory(dir=options.work) as temporary:
        folder, output = Path(temporary) / "source", Path(temporary) / "out.hotcold"
        source = write_source(folder, name, layers, gguf=name != shape, vocab_size=vocabulary)
        with StandInHub() as hub:
            hub.commit(_REPO, folder)
            place = str(source) if options.local else _REPO
            arguments = ["prepare", place, "-o", str(output), "-t", str(options.threads)]
            run = watch(arguments, hub.environment(Path(temporary)))
        size = sum(file.stat().st_size for file in folder.iterdir())
        manifest = PackedFile(output, check=False).manifest
    recipe, threads = manifest.recipe, options.threads
    job = Job(
        name=shape,
        config=manifest.config,
        recipe=recipe,
        threads=threads,
        usual_bits=recipe.bits,
        source_bytes=size,
        download_bytes=0 if options.local else size,
    )
    return run, job


def figures(run: Run, job: Job) -> dict[str, float]:
    billions = job.config.parameters / 1e9
    return {
        "billion_parameters": billions,
        "cpu_seconds": run.cpu_seconds,
        "cpu_seconds_a_billion": run.cpu_seconds / billions,
        "seconds": run.seconds,
        "predicted_seconds": preparing_seconds(job),
        "peak_mb": run.resident / 1e6,
        "predicted_mb": preparing_bytes(job) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=list(SHAPES))
    parser.add_argument("--layers", type=int)
    parser.add_argument("--only-layers", action="store_true", help="skip the second run")
    parser.add_argument("--local", action="store_true", help="read the source from its folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for shape in options.shape:
        layers = figures(*prepare(shape, options, LEAST_VOCABULARY))
        print(json.dumps({"shape": shape, "of": "layers", **layers}), flush=True)
        if options.only_layers:
            continue
        vocabulary = CONFIGS[shape.removesuffix(_GGUF)]["vocab_size"]
        whole = figures(*prepare(shape, options, vocabulary))
        seconds, billions = (whole[k] - layers[k] for k in ("cpu_seconds", "billion_parameters"))
        whole["tables_cpu_seconds_a_billion"] = seconds / billions
        print(json.dumps({"shape": shape, "of": "all", **whole}), flush=True)
