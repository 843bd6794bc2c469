"""The sizes that `hotcold plan` compares for a model that has no file. No weight is fetched."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hotcold import store
from hotcold.cli.planner import Outcome, Planner
from hotcold.offline.choose_published import Wishes, best, choose
from hotcold.offline.duration import preparing_seconds
from hotcold.offline.forecast import predicted_file, published_file
from hotcold.offline.job import Job
from hotcold.offline.lone_config import config_job
from hotcold.offline.memory import preparing_bytes
from hotcold.offline.resources import Totals, disk_bytes, fitting_bits, with_bits
from hotcold.placement.blank_file import BlankFile
from hotcold.placement.demand import Demand
from hotcold.sources.published import choices
from hotcold.sources.source import locate
from hotcold.system.memory import memory_bytes

_USEFUL_BITS = 2.0, 3.0, 4.0, 6.0, 8.0  # beside the source's usual size and the default


class Asked(NamedTuple):
    wishes: Wishes
    threads: int
    machine: Totals | None  # that the default is for, unless it is this one


class Size(NamedTuple):
    file: BlankFile
    bits: float | None  # None for rows that are imported as they are
    is_default: bool  # whether the machine would get it, if no size were asked for
    published: str | None = None  # its name, if a repository offers it

    def demand(self, sparsity: float | str) -> Demand:
        """Only calibration finds what "auto" may skip."""
        return self.file.blank.demand(0 if sparsity == "auto" and not self.published else sparsity)


@dataclass(frozen=True)
class Work:
    """What it takes to get the chosen size, on this machine. Sizes are in bytes."""

    download_bytes: int
    download_is_estimated: bool  # from a config's parameters
    predicted_disk_bytes: int  # the most at one time
    free_disk_bytes: int
    predicted_memory_bytes: int  # an upper bound; this and the time are 0 for a published file
    memory_bytes: int  # all that there is
    predicted_seconds: float  # without the download
    threads: int


class Choice(NamedTuple):
    sizes: Sequence[Size]  # the smallest first
    chosen: Size
    work: Work


@dataclass(frozen=True)
class SizeRow:
    """The three tiers hold only weights, and no caches."""

    bits: float | None
    published: str | None
    default: bool
    chosen: bool
    file_bytes: int
    runs: bool  # if not, the rest is for the least RAM budget that works
    gpu_bytes: int
    ram_bytes: int
    disk_bytes: int
    context: int
    predicted_tokens_per_second: float


def of_config(path: Path, asked: Asked) -> Choice:
    return _of_job(config_job(path, asked.wishes.recipe, asked.threads), asked, estimated=True)


def of_source(name: str, asked: Asked) -> Choice:
    from hotcold.offline.prepare import survey  # slow to import

    source, wishes = locate(name), asked.wishes
    offered = choices(source)
    default = best(offered, asked.machine) if offered else None
    sizes = [Size(published_file(f), f.bits, f is default, f.name) for f in offered]
    if matching := [file for file in offered if not wishes.unmet(file)]:
        chosen = sizes[offered.index(best(matching, asked.machine))]
        size, free = chosen.file.size, _free_disk_bytes()
        work = Work(size, False, size, free, 0, memory_bytes(), 0, asked.threads)
        return Choice(sizes, chosen, work)
    if not source.has_weights:
        choose(source, wishes)  # which says why none will do
    job = survey(source, wishes.recipe, asked.threads, sized=wishes.sized)
    own = _of_job(job, asked, estimated=False)
    if not offered:
        return own
    chosen = own.chosen._replace(is_default=False)
    return Choice(sorted([*sizes, chosen], key=lambda size: size.file.size), chosen, own.work)


def compare(
    choice: Choice, planner: Planner, sparsity: float | str
) -> tuple[list[SizeRow], Outcome]:
    """A row for each size, and all that is predicted of the chosen one."""
    # That one leads, so that any disk is measured for it.
    sizes = sorted(choice.sizes, key=lambda size: size is not choice.chosen)
    budgeted = {size: planner.budgeted(size.file) for size in sizes}
    outcomes = {size: planner.outcome(budgeted[size], size.demand(sparsity)) for size in sizes}
    rows = [_row(size, size is choice.chosen, outcomes[size]) for size in choice.sizes]
    return rows, outcomes[choice.chosen]


def _of_job(job: Job, asked: Asked, estimated: bool) -> Choice:
    if job.imported:
        only = Size(predicted_file(job), None, is_default=True)
        return Choice([only], only, _work(job, estimated))
    default = fitting_bits(job.config, job.usual_bits, job.kept_experts, asked.machine)
    job = job if asked.wishes.sized else with_bits(job, default)
    jobs = {bits: with_bits(job, bits) for bits in (*_USEFUL_BITS, job.usual_bits, default)}
    jobs[job.recipe.bits] = job
    sizes = {bits: Size(predicted_file(jobs[bits]), bits, bits == default) for bits in sorted(jobs)}
    return Choice(list(sizes.values()), sizes[job.recipe.bits], _work(job, estimated))


def _work(job: Job, estimated: bool) -> Work:
    return Work(
        download_bytes=job.download_bytes,
        download_is_estimated=estimated,
        predicted_disk_bytes=disk_bytes(job),
        free_disk_bytes=_free_disk_bytes(),
        predicted_memory_bytes=preparing_bytes(job),
        memory_bytes=memory_bytes(),
        predicted_seconds=preparing_seconds(job),
        threads=job.threads,
    )


def _free_disk_bytes() -> int:
    """Where the cache is, or will be."""
    folder = store.folder()
    return shutil.disk_usage(next(filter(os.path.exists, [folder, *folder.parents]))).free


def _row(size: Size, chosen: bool, outcome: Outcome) -> SizeRow:
    report = outcome.report
    on_gpu, in_ram, on_disk = report.weight_bytes
    return SizeRow(
        bits=size.bits,
        published=size.published,
        default=size.is_default,
        chosen=chosen,
        file_bytes=size.file.size,
        runs=not outcome.refusal,
        gpu_bytes=on_gpu,
        ram_bytes=in_ram,
        disk_bytes=on_disk,
        context=report.context,
        predicted_tokens_per_second=(
            report.disk or report.strategies[0]
        ).predicted_tokens_per_second,
    )
