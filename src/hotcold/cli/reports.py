"""`hotcold bench` and `eval`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Option

from hotcold.api import open_packed
from hotcold.cli import options
from hotcold.cli.output import print_json, quality_table, table
from hotcold.loading.options import LoadOptions
from hotcold.measure import quality, speed
from hotcold.progress import printable
from hotcold.text.files import read_text


@options.with_load_flags(without=("context", "sparse_prefill", "speculate"))
def bench(
    model: options.ModelArgument = None,
    model_option: options.ModelOption = None,
    against: options.Against = None,
    rounds: Annotated[int, Option("-r", "--rounds", min=1, help="Runs of each engine.")] = 5,
    prefill: Annotated[
        int, Option("-p", "--prefill", min=0, help="Tokens to prefill; 0: none.")
    ] = 512,
    decode: Annotated[int, Option("-n", "--decode", min=1, help="Tokens to decode.")] = 128,
    as_json: options.Json = False,
    depth: Annotated[
        int, Option("-d", "--depth", min=0, help="Tokens of context before each run.")
    ] = 0,
    without_flash: Annotated[
        bool, Option("--without-flash", help="Also time llama.cpp without flash attention.")
    ] = False,
    speculate: Annotated[
        str, Option(help="auto also times speculation, on quoting a passage; or off.")
    ] = "off",
    *,
    loading: LoadOptions,
) -> None:
    """Time prefill and decode, dense and sparse, beside the memory's bandwidth."""
    loading = replace(loading, speculate=speculate)
    name = options.chosen_model(model, model_option)
    packed = open_packed(name, loading.threads, loading.bits, check=False)
    report = speed.benchmark(
        packed,
        loading,
        rounds=rounds,
        prefill_tokens=prefill,
        decode_tokens=decode,
        against=against,
        depth=depth,
        without_flash=without_flash,
    )
    if as_json:
        print_json(asdict(report))
        return
    gpu = "" if report.device == "cpu" else f", and the {report.device} device"
    print(printable(f"{report.model}, {report.threads} threads, {report.kernels} kernels{gpu}"))
    if depth or loading.kv_cache != "f16":
        print(f"Each run starts after {depth} tokens; hotcold's KV cache is {loading.kv_cache}")
    print(f"Medians of {rounds} alternating runs; memory reads at {report.bandwidth:.1f} GB/s")
    if report.llama_cpp:
        print(report.llama_cpp)
    header = ["", "", "tokens/s", "range", "skipped", "MB/token", "GB/s", "of bandwidth"]
    rows = [_row(f"prefill {prefill}", rate, report.bandwidth) for rate in report.prefill]
    rows += [_row(f"decode {decode}", rate, report.bandwidth) for rate in report.decode]
    print(table([*header, "vs llama.cpp" if against else ""], rows))
    for rate in report.decode:
        if rate.disk_bytes_per_token is not None:
            print(
                f"Decoding had {rate.hit_rate:.0%} RAM hits, and read "
                f"{rate.disk_bytes_per_token / 1e6:,.1f} MB a token from disk"
            )
    if quoted := report.speculation:
        print(
            f"Quoting a passage, speculation gives {quoted.tokens / quoted.speculated_seconds:.1f} "
            f"tokens/s, {quoted.ratio:.2f}x plain decoding, "
            f"with {quoted.accepted_tokens} of {quoted.drafted_tokens} guesses right"
        )
    elif speculate != "off":
        print("Speculation is timed only with --device cpu, and outside a RAM budget")


def _row(phase: str, rate: speed.Rate, bandwidth: float) -> list[str]:
    memory = [""] * 4
    if rate.bytes_per_token and rate.gb_per_second:
        memory = [
            f"{rate.skipped:.1%}",
            f"{rate.bytes_per_token / 1e6:.0f}",
            f"{rate.gb_per_second:.1f}",
            f"{rate.gb_per_second / bandwidth:.0%}",
        ]
    spread = f"{min(rate.runs):.1f} to {max(rate.runs):.1f}"
    ratio = f"{rate.ratio:.2f}x" if rate.ratio else ""
    return [phase, rate.name, f"{rate.tokens_per_second:.1f}", spread, *memory, ratio]


@options.with_load_flags(only=("threads", "bits", "kv_cache"))
def evaluate(
    model: options.ModelArgument = None,
    model_option: options.ModelOption = None,
    texts: Annotated[
        list[Path] | None,
        Option("--text", metavar="FILE", help="Repeatable; by default, a built-in text."),
    ] = None,
    windows: Annotated[int, Option(min=1, help="The most 512-token windows to score.")] = 8,
    sparsity: Annotated[
        list[str] | None, Option(help="A level to score. Repeatable; by default, the file's.")
    ] = None,
    source: Annotated[str | None, Option(help="The source model, if it has moved.")] = None,
    against: options.Against = None,
    as_json: options.Json = False,
    *,
    loading: LoadOptions,
) -> None:
    """Measure KL, top-1 agreement and perplexity against the unquantized model."""
    wanted = [options.parsed_sparsity(level) for level in sparsity or ()]
    words = "\n\n".join(map(read_text, texts)) if texts else None
    packed = open_packed(options.chosen_model(model, model_option), loading.threads, loading.bits)
    levels = [packed.auto_sparsity if level == "auto" else float(level) for level in wanted]
    report = quality.evaluate(
        packed, loading, text=words, windows=windows, levels=levels, source=source, against=against
    )
    if as_json:
        print_json(asdict(report))
        return
    print(printable(f"{report.model}, {report.scored_tokens} tokens of {report.windows} windows"))
    print(f"KL is in nats from the source, whose perplexity is {report.source_perplexity:.3f}")
    if report.kv_cache != "f16":
        print(f"hotcold's KV cache is {report.kv_cache}")
    print(quality_table(report.levels, report.auto_sparsity, report.llama_cpp))
