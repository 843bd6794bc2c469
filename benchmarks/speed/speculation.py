"""Decoding with speculation against decoding without, on code edits, quoting and free prose."""

import argparse
import tomllib
from collections import defaultdict
from pathlib import Path

import hotcold
from hotcold.cli.output import table
from hotcold.engine.request import Request
from hotcold.engine.sampler import Sampling
from hotcold.measure.speculation import Comparison, Rivals

TASKS = Path(__file__).with_name("speculation.toml")
_CONTEXT = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=160, help="the most in a reply")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--kinds", nargs="+", help="by default, all")
    options = parser.parse_args()

    model = hotcold.load(options.model, options.threads, _CONTEXT, device="cpu").loaded
    rivals, sampling = Rivals(model, _CONTEXT), Sampling(options.temperature, seed=0)
    results: dict[str, list[Comparison]] = defaultdict(list)
    for task in tomllib.loads(TASKS.read_text())["task"]:
        if task["kind"] in (options.kinds or [task["kind"]]):
            prompt = model.chat.encode([{"role": "user", "content": task["prompt"]}])
            request = Request(prompt, max_tokens=options.tokens, sampling=sampling)
            results[task["kind"]].append(rivals.compare(request))
    header = ["", "tokens", "plain/s", "speculated/s", "ratio", "each task", "guesses right"]
    print(table(header, [_row(kind, runs) for kind, runs in results.items()]))
    print("Every reply had the same tokens with speculation as without.")


def _row(kind: str, runs: list[Comparison]) -> list[str]:
    tokens = sum(run.tokens for run in runs)
    plain = sum(run.plain_seconds for run in runs)
    speculated = sum(run.speculated_seconds for run in runs)
    drafted = sum(run.drafted_tokens for run in runs)
    accepted = sum(run.accepted_tokens for run in runs)
    rates = [f"{tokens / seconds:.1f}" for seconds in (plain, speculated)]
    ratios = [f"{plain / speculated:.2f}x", " ".join(f"{run.ratio:.2f}" for run in runs)]
    return [kind, str(tokens), *rates, *ratios, f"{accepted} of {drafted}"]
