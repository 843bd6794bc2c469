"""Tables and JSON on stdout, and generated text as it arrives."""

import json
import os
import sys
from collections.abc import Iterable, Sequence

from hotcold.engine.usage import Usage
from hotcold.formats.manifest import Quality
from hotcold.generation import Stream
from hotcold.progress import printable, say
from hotcold.system.console import allow_escapes, is_terminal


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Plain columns, never wrapped or cut, so that a name can be copied out whole."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return printable("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def quality_table(
    levels: Sequence[Quality], auto: float | None, rival: Quality | None = None
) -> str:
    by_neuron = any(level.neurons_skipped for level in levels)

    def row(name: str, q: Quality) -> list[str]:
        shares = [q.skipped, q.neurons_skipped] if by_neuron else [q.skipped]
        scores = [f"{q.kl:.4f}", f"{q.top1:.1%}", f"{q.perplexity:.3f}"]
        return [name, *(f"{share:.1%}" for share in shares), *scores]

    rows = [row(f"{q.sparsity:g}{' (auto)' if q.sparsity == auto else ''}", q) for q in levels]
    if rival:
        rows.append(row("llama.cpp", rival))
    skipped = ["skipped", "neurons ruled out"] if by_neuron else ["skipped"]
    return table(["sparsity", *skipped, "KL", "top-1", "perplexity"], rows)


def print_stream(stream: Stream) -> None:
    """The answer goes to stdout, and any thinking to stderr. Lines end even when interrupted."""
    terminal, is_thinking = is_terminal(sys.stdout), False
    try:
        for kind, piece in stream.with_reasoning():
            if kind == "reasoning":
                is_thinking = True
                _print_dimmed(piece)
                continue
            if is_thinking:
                is_thinking = False
                say("\n")
            print(printable(piece) if terminal else piece, end="", flush=True)
    finally:
        stream.close()
        if is_thinking:
            say("")
        print(flush=True)


def _print_dimmed(text: str) -> None:
    """Each piece restores the brightness, so that no way of ending leaves the terminal dim."""
    text = printable(text)
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if not plain and allow_escapes(sys.stderr):
        text = f"\x1b[2m{text}\x1b[22m"
    print(text, end="", file=sys.stderr, flush=True)


def closing_line(usage: Usage) -> str:
    fresh = usage.prompt_tokens - usage.cached_tokens
    line = f"prefill {fresh} tokens"
    if usage.prefill_seconds:
        line += f" at {fresh / usage.prefill_seconds:.1f}/s"
    if usage.cached_tokens:
        line += f" ({usage.cached_tokens} cached)"
    if usage.decode_seconds:
        rate = usage.decode_steps / usage.decode_seconds
        line += f", decode {usage.decode_steps} tokens at {rate:.1f}/s"
        line += f", {usage.skipped:.0%} of block weights skipped"
    if usage.hit_rate is not None:
        line += f", {usage.hit_rate:.0%} RAM hits"
    if usage.disk_bytes or usage.hit_rate is not None:
        line += f", {usage.disk_bytes / 1e6:,.0f} MB from disk"
    return f"[{line}]"
