"""Right answers at the default level, beside llama.cpp's or those of sparsity 0 in the same file.

Each question follows one worked example of its template, and is answered at temperature 0. Replies
are kept in the work folder, so a stopped run goes on, and a larger --count asks only the new ones.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

import hotcold
from benchmarks.common.ledger import Ledger, engine_version
from benchmarks.quality.questions import KINDS, draw
from hotcold.chat.prompt import Chat
from hotcold.formats.packed import PackedFile
from hotcold.llm import Model
from hotcold.measure.baseline import LlamaCpp
from hotcold.text.tokenizer import Tokenizer

MAX_TOKENS = 32
CONTEXT = 512  # holds any example, question and reply
TEMPLATES = sum(map(len, KINDS.values()))
METHOD = (
    "The interval is Agresti and Min's for paired proportions: Wald's, after adding a half to each "
    "of the four cells. p is McNemar's exact test."
)

Row = dict[str, Any]
Messages = list[dict[str, str]]


class Ours:
    def __init__(self, llm: Model, ledger: Ledger) -> None:
        self._llm = llm
        self.name = "Own predictors" if llm.sparsity is None else f"Sparsity {llm.sparsity:g}"
        self.identity = ledger.checksum(llm.path), engine_version(), llm.sparsity

    def reply(self, messages: Messages) -> Row:
        made = self._llm.chat(messages, max_tokens=MAX_TOKENS, temperature=0)
        return {"text": made.text, "tokens": len(made.token_ids)}


class Theirs:
    """llama.cpp, given the very tokens that we get, and stopped by the same ones."""

    name = "llama.cpp"

    def __init__(self, gguf: Path, packed: PackedFile, threads: int, ledger: Ledger) -> None:
        self._model = LlamaCpp(gguf, packed.config.vocab_size, threads, CONTEXT)
        self._tokenizer = Tokenizer(packed.tokenizer_files())
        self._ends = {*packed.config.end_tokens, self._tokenizer.eos_token_id}
        self.identity = ledger.checksum(gguf), self._model.version

    def reply(self, messages: Messages) -> Row:
        endless = self._model.llama.generate(Chat(self._tokenizer).encode(messages), temp=0)
        tokens = list(takewhile(lambda t: t not in self._ends, islice(endless, MAX_TOKENS)))
        return {"text": self._tokenizer.decode(tokens), "tokens": len(tokens)}


def ask(models: dict[str, Ours | Theirs], each: int, ledger: Ledger) -> Iterator[Row]:
    """A template at a time, so that the KV cache holds its example."""
    for kind, template in ((kind, t) for kind, templates in KINDS.items() for t in templates):
        example, *questions = draw(template, 1 + each)
        for question in questions:
            turns = ("user", example.text), ("assistant", example.answer), ("user", question.text)
            messages = [{"role": role, "content": content} for role, content in turns]
            row = {"kind": kind, "template": template.__name__}
            row |= {"question": question.text, "answer": question.answer}
            for name, model in models.items():
                key = "reply", model.identity, MAX_TOKENS, messages
                if (reply := ledger.get(key)) is None:
                    ledger.put(key, reply := model.reply(messages))
                row[name] = reply | {"right": question.accepts(reply["text"])}
            yield row
        print(f"{kind}: {template.__name__} is done", file=sys.stderr, flush=True)


def paired(pairs: Sequence[tuple[bool, bool]]) -> Row:
    """From whether (the baseline, ours) were right. The difference is ours less the baseline's."""
    count, lost, won = len(pairs), pairs.count((True, False)), pairs.count((False, True))
    padded = count + 2
    centre = (won - lost) / padded
    margin = 1.96 * ((won + lost + 1) / padded - centre**2) ** 0.5 / padded**0.5
    return {
        "questions": count,
        "baseline": sum(baseline for baseline, _ in pairs) / count,
        "ours": sum(ours for _, ours in pairs) / count,
        "difference": (won - lost) / count,
        "interval": [max(-1, centre - margin), min(1, centre + margin)],
        "only_baseline": lost,
        "only_ours": won,
        "p": binomtest(won, won + lost).pvalue if won + lost else 1.0,
    }


def summarize(rows: list[Row]) -> Row:
    def figures(group: Sequence[Row]) -> Row:
        return paired([(row["baseline"]["right"], row["ours"]["right"]) for row in group])

    def by(field: str) -> Row:
        return {name: figures(list(g)) for name, g in groupby(rows, lambda row: row[field])}

    return {
        "kinds": by("kind") | {"all": figures(rows)},
        "templates": by("template"),
        "same_reply": sum(r["baseline"]["text"] == r["ours"]["text"] for r in rows) / len(rows),
        "tokens_per_reply": sum(row["ours"]["tokens"] for row in rows) / len(rows),
    }


def table(summary: Row, baseline: str, ours: str) -> str:
    lines = [
        f"| | Questions | {baseline} | {ours} | Difference, points | 95% interval "
        "| Only the first right | Only the second | p |",
        "|---" * 9 + "|",
    ]
    for kind, f in summary["kinds"].items():
        low, high = (100 * end for end in f["interval"])
        lines.append(
            f"| {kind.capitalize()} | {f['questions']} | {f['baseline']:.1%} | {f['ours']:.1%} "
            f"| {100 * f['difference']:+.1f} | {low:+.1f} to {high:+.1f} "
            f"| {f['only_baseline']} | {f['only_ours']} | {f['p']:.2f} |"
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
    parser.add_argument("--against", type=Path, help="a GGUF file, in place of sparsity 0")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be at least 1")
    ledger, threads = Ledger(options.work / "ledger"), options.threads
    level = "auto" if options.sparsity is None else options.sparsity
    llm = hotcold.load(options.model, threads, sparsity=level, device="cpu")
    if options.against:
        baseline = Theirs(options.against, PackedFile(llm.path, check=False), threads, ledger)
    elif llm.sparsity == 0:
        raise SystemExit("both levels are 0: name another with --sparsity, or use --against")
    else:
        baseline = Ours(hotcold.load(llm.path, threads, sparsity=0, device="cpu"), ledger)
    ours = Ours(llm, ledger)
    rows = list(ask({"baseline": baseline, "ours": ours}, -(-options.count // TEMPLATES), ledger))
    summary, output = summarize(rows), options.work / f"{llm.path.stem}-answers.json"
    results = {"model": options.model, "sparsity": llm.sparsity, "baseline": baseline.name}
    output.write_text(
        json.dumps(results | {"method": METHOD, **summary, "replies": rows}, indent=2)
    )
    print(table(summary, baseline.name, ours.name), f"Every reply is in {output}.", sep="\n")
