"""Fits predictors to real ReLU weights: the six FFNs of T5-small's encoder.

Documents are dealt into three sets: to train on, to choose widths and thresholds, and to report.
Needs PyTorch and transformers, and takes a few minutes on two cores.
"""

import argparse
import ast
import sysconfig
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoTokenizer, T5EncoderModel

import hotcold
from hotcold.offline.profiling.skew import skew
from hotcold.offline.selectors.predictors.judge import RECALL, threshold_for
from hotcold.offline.selectors.predictors.problem import Fitted, Problem
from hotcold.offline.selectors.predictors.sizing import fit_predictor
from hotcold.parts.common.specs import NeuronSpec
from hotcold.rows.encode import quantized_rows
from hotcold.rows.widths import Widths

MODEL = "google-t5/t5-small"
MOST_WIDTH = 128
WINDOW = 192  # tokens of each document


def texts() -> Iterator[str]:
    """The built-in calibration text, Python's language reference and its library's docstrings."""
    for name in ("fit", "check"):
        source = Path(hotcold.__file__).parent / "offline/text/texts" / f"{name}.toml"
        for document in tomllib.loads(source.read_text("utf-8"))["document"]:
            yield "\n\n".join(document.get("turns") or [document["text"]])
    yield from sorted(topics.values(), key=len)
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        kinds = ast.Module | ast.ClassDef | ast.FunctionDef
        yield "\n\n".join(ast.get_docstring(n) or "" for n in nodes if isinstance(n, kinds))


def document_sets() -> list[list[list[int]]]:
    """Tokens for training, choosing and reporting. No paragraph comes twice."""
    tokenizer, seen, documents = AutoTokenizer.from_pretrained(MODEL), set(), []
    for text in texts():
        paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
        fresh = " ".join(part for part in paragraphs if part not in seen)
        seen.update(paragraphs)
        tokens = tokenizer(fresh[: 16 * WINDOW], truncation=True, max_length=WINDOW).input_ids
        if len(tokens) >= WINDOW // 3:
            documents.append(tokens)
    return [[d for i, d in enumerate(documents) if i % 7 > 1], documents[::7], documents[1::7]]


@torch.inference_mode()
def record() -> list[tuple[Problem, np.ndarray]]:
    """Each layer's problem, and its inputs on the documents for reporting."""
    model = T5EncoderModel.from_pretrained(MODEL).eval()
    ffns = [block.layer[1].DenseReluDense for block in model.encoder.block]
    inputs = {ffn: [] for ffn in ffns}
    for ffn in ffns:
        ffn.register_forward_pre_hook(lambda ffn, x: inputs[ffn][-1].append(x[0][0].numpy()))
    for documents in document_sets():
        for sets in inputs.values():
            sets.append([])
        for tokens in documents:
            model(torch.tensor([tokens]))

    spec = NeuronSpec(model.config.d_model, model.config.d_ff, "relu", gated=False)
    layers = []
    for ffn in ffns:
        train, held_out, report = map(np.concatenate, inputs.pop(ffn))
        weight, norms = ffn.wi.weight.detach().numpy(), ffn.wo.weight.norm(dim=0).numpy()
        bias = np.zeros(spec.count, np.float32)
        layers.append((Problem(spec, weight, bias, norms, train, held_out), report))
    return layers


def rounded(matrix: np.ndarray, bias: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A matrix at 4.25 bits, and its bias with the product of the median input kept exact."""
    centre = np.median(x, axis=0)
    importance = np.mean((x - centre) ** 2, axis=0) * np.sum(matrix**2, axis=0)
    order = np.argsort(-importance)
    rows = quantized_rows(matrix.T[order], Widths.by_importance(importance[order], 4.25))
    stored = rows.decode(np.argsort(order)).T
    return stored, bias + (matrix - stored) @ centre


def quantized(fitted: Fitted, x: np.ndarray) -> Fitted:
    first = rounded(fitted.first, fitted.first_bias, x)
    second = rounded(fitted.second, fitted.second_bias, fitted.hidden(x))
    return Fitted(*first, *second, fitted.relu, fitted.resting)


def measure(problem: Problem, fitted: Fitted, x: np.ndarray) -> tuple[float, float, float]:
    """Recall, neurons selected over those that fire, and accuracy."""
    chosen_on = problem.held_out
    threshold = threshold_for(fitted.scores(chosen_on), problem.fires(chosen_on), RECALL)
    selected, fired = fitted.scores(x) >= threshold, problem.fires(x)
    return selected[fired].mean(), selected.mean() / fired.mean(), np.mean(selected == fired)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-t", "--threads", type=int, default=2)
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    layers = record()
    first, report = layers[0]
    print(f"Tokens: {len(first.train)} to train, {len(first.held_out)} to choose, {len(report)}")
    print("to report. Selected is in multiples of the true share.\n")
    columns = "Layer,Firing,Skew,Effort,Width,Recall,Selected,Accuracy,Recall at 4.25 bits"
    columns = [*columns.split(","), "Selected at 4.25 bits", "Seconds"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for index, (problem, report) in enumerate(layers):
        fired = problem.fires(report)
        for effort in ("quick", "full"):
            start = time.perf_counter()
            fitted = fit_predictor(problem, effort, MOST_WIDTH, threads)
            seconds = time.perf_counter() - start
            row = f"| {index} | {fired.mean():.1%} | {skew(fired.sum(axis=0)):.0%} | {effort} |"
            if fitted is None:
                print(row, "none |", flush=True)
                continue
            row += " {} | {:.1%} | {:.2f} | {:.1%} |".format(
                fitted.width, *measure(problem, fitted, report)
            )
            recall, excess, _ = measure(problem, quantized(fitted, problem.held_out), report)
            print(row, f"{recall:.1%} | {excess:.2f} | {seconds:.0f} |", flush=True)
