"""`hotcold plan`'s report, as text."""

from collections.abc import Sequence

from hotcold.cli.output import table
from hotcold.cli.plan_sizes import Choice, SizeRow, Work
from hotcold.cli.planner import Outcome
from hotcold.offline.wording import amount, duration
from hotcold.placement.hardware import Hardware
from hotcold.placement.report import Plan, Strategy
from hotcold.weights.budget import GIB

_NOWHERE = ["-", "-", "-", "-", "would not run"]


def describe_sizes(
    name: str, choice: Choice, rows: Sequence[SizeRow], sparsity: float | str
) -> str:
    chosen, work = choice.chosen, choice.work
    size = "its own rows" if chosen.bits is None else f"{chosen.bits:g} bits"
    notes = []
    if chosen.published:
        title = f"{name} offers packed files. All but their sizes is predicted:"
        needs = [f"{chosen.published} needs no preparing:", *_download_and_disk(work)]
    else:
        which = "" if chosen.is_default else " at this size"
        title = f"{name} is not prepared{which}, so these are predictions:"
        if sparsity == "auto":
            notes.append("Until it is prepared, rates leave out what `auto` sparsity would skip.")
        if chosen.bits and any(layer.neurons for layer in chosen.file.blank.layers):
            notes.append("The sizes count the largest predictors that calibration may choose.")
        heading = f"Preparing it on this machine, at {size}, is predicted to take:"
        needs = [heading, *_download_and_disk(work), *_memory_and_time(work)]
    header = ["bits", "file", "in VRAM", "in RAM", "on disk", "context", "tokens/s", ""]
    sizes = table(header, map(_size_row, rows))
    sections = [title, sizes, "\n".join(notes), "\n".join(needs), f"In detail, at {size}:"]
    return "\n\n".join(filter(None, sections))


def _size_row(row: SizeRow) -> list[str]:
    bits = "as it is" if row.bits is None else f"{row.bits:g}"
    mark = "the default" if row.default else "asked for" if row.chosen else ""
    tiers = row.gpu_bytes, row.ram_bytes, row.disk_bytes
    where = [amount(size) if size else "-" for size in tiers]
    where += [str(row.context), f"{row.predicted_tokens_per_second:.2f}"]
    remarks = ", ".join(filter(None, [row.published, mark]))
    return [bits, amount(row.file_bytes), *(where if row.runs else _NOWHERE), remarks]


def _download_and_disk(work: Work) -> list[str]:
    download = amount(work.download_bytes) if work.download_bytes else "none"
    estimated = ", estimated from the parameters" if work.download_is_estimated else ""
    return [
        f"  download  {download}{estimated}",
        f"  disk      {_against(work.predicted_disk_bytes, work.free_disk_bytes, 'free')}",
    ]


def _memory_and_time(work: Work) -> list[str]:
    threads = f"{work.threads} thread{'s' * (work.threads > 1)}"
    beside = ", if the download keeps up" if work.download_bytes else ""
    return [
        f"  memory    up to {_against(work.predicted_memory_bytes, work.memory_bytes, 'in all')}",
        f"  time      {duration(work.predicted_seconds)} on {threads}{beside}",
    ]


def _against(needed: int, there: int | None, what: str) -> str:
    if there is None:
        return amount(needed)
    return f"{amount(needed)}, {'but only' if needed > there else 'of'} {amount(there)} {what}"


def describe(name: str, machine: Hardware, outcome: Outcome, ram: int | None) -> str:
    report, _, refusal = outcome
    speeds = f"Host memory reads at {machine.cpu_bandwidth:.1f} GB/s"
    if machine.vram:
        speeds += f", the GPU's at {machine.gpu_bandwidth:.0f} and the link at "
        speeds += f"{machine.link_bandwidth:.1f}; a round trip takes "
        speeds += f"{machine.sync_microseconds:.0f} microseconds and a launch "
        speeds += f"{machine.launch_microseconds:.1f}"
    rates = map(_rate_row, report.strategies)
    count, resident = len(report.layers), [layer for layer in report.layers if layer.on_gpu]
    units, work, share = "neurons", "activations", report.gpu_neurons
    if report.gpu_experts is not None:
        units, work, share = "experts", "picks", report.gpu_experts
    lines = [
        f"{name} on {machine.name}",
        speeds,
        f"VRAM budget {report.budget_bytes / GIB:.2f} GiB, context {report.context}"
        + ("" if ram is None else f", RAM budget {ram / GIB:.2f} GiB"),
        "",
        _tiers(report),
        "",
        f"On the GPU: {len(resident)} of {count} layers, and {share:.1%} of {units}",
        *_movable(report),
        f"Predicted: {report.predicted_gpu_activations:.1%} of {work} on the GPU, and "
        f"{report.predicted_skipped:.1%} of block weights skipped",
        "",
        f"Predictions, not measurements, for one token after {report.position}:",
        table(["", "tokens/s", "MB read by CPU", "by GPU", "over the link", "launches"], rates),
        *_prompt(report),
    ]
    if report.limit and report.budget_bytes:
        lines.append(report.limit)
    if not machine.timings:
        lines.append("These take every read to run at the full bandwidth, so expect less.")
    if report.gpu_bytes and report.profiled_layers < count:
        missing = count - report.profiled_layers
        lines.append(f"{missing} layers have no firing counts, so their {units} count as equal.")
    if (disk := report.disk) and disk.stored_bytes:
        source = "the disk" if machine.disk_bandwidth else "this machine's disk"
        lines += [
            "",
            "The CPU's part exceeds the RAM budget, so some of it is moved to disk, which "
            "the rates above leave out.",
            f"A token finds {disk.predicted_hit_rate:.0%} of its {disk.part} in RAM, and reads "
            f"{disk.predicted_disk_bytes / 1e6:,.0f} MB from {source} at "
            f"{disk.disk_bandwidth:.2f} GB/s.",
            f"Predicted with that: {disk.predicted_tokens_per_second:.2f} tokens/s.",
        ]
        if report.prompt and (rate := report.prompt.predicted_tokens_per_second_with_disk):
            lines.append(f"Predicted for a long prompt, with its reads: {rate:,.0f} tokens/s.")
    if refusal:
        lines += ["", f"It would not run, since {refusal}.", "The plan is for that least budget."]
    return "\n".join(lines)


def _prompt(report: Plan) -> list[str]:
    if not (prompt := report.prompt):
        return []
    rate = f"Predicted for a long prompt: {prompt.predicted_tokens_per_second:,.0f} tokens/s"
    if not report.gpu_bytes:
        return [f"{rate}."]
    rate += f", in steps of {prompt.step_tokens:,} tokens"
    if prompt.streams_from is None:
        return [f"{rate}; no experts stream to the GPU."]
    without = prompt.predicted_tokens_per_second_without_streaming
    return [
        f"{rate} that each stream {amount(round(prompt.predicted_link_bytes))} to the GPU.",
        f"Cold experts stream from {prompt.streams_from:,} tokens on. On the CPU they would give "
        f"{without:,.0f} tokens/s.",
    ]


def _movable(report: Plan) -> list[str]:
    """How many FFNs use the KV cache's room, at each length at which some must leave it."""
    limits = [layer.ffn_on_gpu_up_to for layer in report.layers if layer.ffn_on_gpu_up_to]
    counts = (
        f"{sum(limit >= tokens for limit in limits)} up to {tokens:,} tokens"
        for tokens in sorted(set(limits))
    )
    return [f"More FFNs in the KV cache's unfilled room: {', '.join(counts)}"] if limits else []


def _tiers(report: Plan) -> str:
    rows = [(p.name, p.gpu_bytes, p.cpu_bytes - p.disk_bytes, p.disk_bytes) for p in report.parts]
    on_disk = sum(part.disk_bytes for part in report.parts)
    rows.append(("total", report.gpu_bytes, report.cpu_bytes - on_disk, on_disk))
    cells = ([name, *(_amount(size / 2**20) for size in sizes)] for name, *sizes in rows)
    return table(["MiB", "GPU", "RAM", "disk"], cells)


def _amount(size: float) -> str:
    return f"{size:,.1f}" if size else "-"


def _rate_row(strategy: Strategy) -> list[str]:
    return [
        strategy.name,
        f"{strategy.predicted_tokens_per_second:.2f}",
        _amount(strategy.predicted_cpu_bytes / 1e6),
        _amount(strategy.predicted_gpu_bytes / 1e6),
        _amount(strategy.predicted_link_bytes / 1e6),
        f"{strategy.predicted_launches:,.0f}" if strategy.predicted_launches else "-",
    ]
