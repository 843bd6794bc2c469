"""Does sparsity cost right answers? The default level against sparsity 0, in the same file.

Each question follows one worked example of its template, and is answered at temperature 0. Replies
are kept in the work folder, so a stopped run goes on, and a larger --count asks only the new ones.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

import hotcold
from benchmarks.common.ledger import Ledger, engine_version
from benchmarks.quality.questions import KINDS, draw
from hotcold.api import Model

MAX_TOKENS = 32
TEMPLATES = sum(map(len, KINDS.values()))
METHOD = (
    "The interval is Agresti and Min's for paired proportions: Wald's, after adding a half to each "
    "of the four cells. p is McNemar's exact test."
)

Row = dict[str, Any]


def ask(models: dict[str, Model], each: int, ledger: Ledger) -> Iterator[Row]:
    """A template at a time, so that the KV cache holds its example."""
    checksum = ledger.checksum(models["dense"].path)
    for kind, template in ((kind, t) for kind, templates in KINDS.items() for t in templates):
        example, *questions = draw(template, 1 + each)
        for question in questions:
            turns = ("user", example.text), ("assistant", example.answer), ("user", question.text)
            messages = [{"role": role, "content": content} for role, content in turns]
            row = {"kind": kind, "template": template.__name__}
            row |= {"question": question.text, "answer": question.answer}
            for name, llm in models.items():
                key = "reply", checksum, engine_version(), llm.sparsity, MAX_TOKENS, messages
                if (reply := ledger.get(key)) is None:
                    made = llm.chat(messages, max_tokens=MAX_TOKENS, temperature=0)
                    ledger.put(key, reply := {"text": made.text, "tokens": len(made.token_ids)})
                row[name] = reply | {"right": question.accepts(reply["text"])}
            yield row
        print(f"{kind}: {template.__name__} is done", file=sys.stderr, flush=True)


def paired(pairs: Sequence[tuple[bool, bool]]) -> Row:
    """From whether (dense, sparse) were right. The difference is sparse less dense."""
    count, lost, won = len(pairs), pairs.count((True, False)), pairs.count((False, True))
    padded = count + 2
    centre = (won - lost) / padded
    margin = 1.96 * ((won + lost + 1) / padded - centre**2) ** 0.5 / padded**0.5
    return {
        "questions": count,
        "dense": sum(dense for dense, _ in pairs) / count,
        "sparse": sum(sparse for _, sparse in pairs) / count,
        "difference": (won - lost) / count,
        "interval": [max(-1, centre - margin), min(1, centre + margin)],
        "only_dense": lost,
        "only_sparse": won,
        "p": binomtest(won, won + lost).pvalue if won + lost else 1.0,
    }


def summarize(rows: list[Row]) -> Row:
    def figures(group: Sequence[Row]) -> Row:
        return paired([(row["dense"]["right"], row["sparse"]["right"]) for row in group])

    def by(field: str) -> Row:
        return {name: figures(list(g)) for name, g in groupby(rows, lambda row: row[field])}

    return {
        "kinds": by("kind") | {"all": figures(rows)},
        "templates": by("template"),
        "same_reply": sum(r["dense"]["text"] == r["sparse"]["text"] for r in rows) / len(rows),
        "tokens_per_reply": sum(row["sparse"]["tokens"] for row in rows) / len(rows),
    }


def table(summary: Row, sparsity: float | None) -> str:
    level = "Own predictors" if sparsity is None else f"Sparsity {sparsity:g}"
    lines = [
        f"| | Questions | Sparsity 0 | {level} | Difference, points | 95% interval "
        "| Only 0 right | Only sparse right | p |",
        "|---" * 9 + "|",
    ]
    for kind, f in summary["kinds"].items():
        low, high = (100 * end for end in f["interval"])
        lines.append(
            f"| {kind.capitalize()} | {f['questions']} | {f['dense']:.1%} | {f['sparse']:.1%} "
            f"| {100 * f['difference']:+.1f} | {low:+.1f} to {high:+.1f} "
            f"| {f['only_dense']} | {f['only_sparse']} | {f['p']:.2f} |"
        )
    same, tokens = summary["same_reply"], summary["tokens_per_reply"]
    return "\n".join(
        [
            *lines,
            "",
            METHOD,
            f"{same:.0%} of replies, of {tokens:.1f} tokens on average, are identical.",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="or a packed file"
    )
    parser.add_argument(
        "--count", type=int, default=300, help=f"rounded up to a multiple of {TEMPLATES}"
    )
    parser.add_argument("--sparsity", type=float, help="in place of the default level")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be at least 1")
    levels = {"dense": 0, "sparse": "auto" if options.sparsity is None else options.sparsity}
    models = {
        name: hotcold.load(options.model, options.threads, sparsity=level, device="cpu")
        for name, level in levels.items()
    }
    if (sparsity := models["sparse"].sparsity) == 0:
        raise SystemExit("both levels are 0: name another with --sparsity")
    rows = list(ask(models, -(-options.count // TEMPLATES), Ledger(options.work / "ledger")))
    summary, output = summarize(rows), options.work / f"{models['dense'].path.stem}-answers.json"
    results = {"model": options.model, "sparsity": sparsity, "method": METHOD, **summary}
    output.write_text(json.dumps(results | {"replies": rows}, indent=2))
    print(table(summary, sparsity), f"Every reply is in {output}.", sep="\n")
