"""lm-evaluation-harness through `hotcold serve`, against its own `hf` back end. Prints JSON.

    pip install 'lm-eval[api]' accelerate
    python -m benchmarks harness [HUB_ID] [--packed F16.hotcold]

The task is local: which of four endings belongs to a passage of the built-in evaluation text.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path

import numpy as np

import hotcold
from benchmarks.serving.served import TEXT, Server
from hotcold.offline.text.corpus import built_in

_CONTEXT, _ENDING, _CHOICES = 14, 5, 4  # words, words, endings


def write_task(folder: Path, words: list[str], items: int) -> None:
    starts = np.linspace(0, len(words) - _CONTEXT - _ENDING, items).astype(int)
    endings = [" ".join(words[at + _CONTEXT :][:_ENDING]) for at in starts]
    with (folder / "items.jsonl").open("w") as file:
        for i, at in enumerate(starts):
            label = i % _CHOICES
            choices = [endings[(i + j - label) % items] for j in range(_CHOICES)]
            item = {"text": " ".join(words[at : at + _CONTEXT]), "choices": choices, "label": label}
            print(json.dumps(item), file=file)
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "endings.yaml").write_text(json.dumps(task))


def evaluate(folder: Path, back_end: str, **arguments: object) -> tuple[np.ndarray, float]:
    """Each ending's log-likelihood, and the accuracy."""
    # Late, because `datasets` reads its settings when imported.
    import lm_eval
    from lm_eval.tasks import TaskManager

    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    with redirect_stdout(sys.stderr):
        report = lm_eval.simple_evaluate(
            back_end, arguments, ["endings"], batch_size=_CHOICES, device="cpu", task_manager=tasks
        )
    samples = sorted(report["samples"]["endings"], key=lambda sample: sample["doc_id"])
    values = [value for sample in samples for value, _ in sample["filtered_resps"]]
    return np.array(values), report["results"]["endings"]["acc,none"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--packed", help="the model, already prepared with --weights f16")
    parser.add_argument("--items", type=int, default=20)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    packed = options.packed or hotcold.prepare(options.model, weights="f16")
    tokenizer = hotcold.load(packed).loaded.tokenizer
    words = " ".join(map(tokenizer.decode, built_in("eval", tokenizer))).split()

    with tempfile.TemporaryDirectory() as name:
        # Otherwise `datasets` reports each use of its JSON loader to a counter on the internet.
        os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_DATASETS_CACHE": f"{name}/cache"}
        write_task(folder := Path(name), words, options.items)
        truth, expected = evaluate(folder, "hf", pretrained=options.model, dtype="float32")
        with Server(packed, "--sparsity", 0, "-t", options.threads) as server:
            url = f"http://127.0.0.1:{server.port}{TEXT}"
            ours, accuracy = evaluate(
                folder, "local-completions", model=options.model, base_url=url
            )
    errors = np.abs(ours / truth - 1)
    report = {
        "model": options.model,
        "lm_eval": version("lm_eval"),
        "log_likelihoods": len(truth),
        "largest_relative_difference": errors.max(),
        "mean_relative_difference": errors.mean(),
        "accuracy": {"hf": expected, "hotcold": accuracy},
    }
    print(json.dumps(report, indent=2))
