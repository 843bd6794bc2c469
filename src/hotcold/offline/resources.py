"""What this machine has room for: the work of preparing, and the model that it gives."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hotcold.backends import gpu
from hotcold.backends.cpu import CpuBackend
from hotcold.config import ModelConfig
from hotcold.errors import InputError, ModelError, StorageError, check_number
from hotcold.loading.context import fitting_context
from hotcold.loading.options import LoadOptions
from hotcold.loading.ram import USUAL_TOKENS, less_margin
from hotcold.loading.state_sizes import StateSizes
from hotcold.offline.duration import preparing_seconds
from hotcold.offline.forecast import BlankRam, file_bytes, predicted_file, stored_by_neuron
from hotcold.offline.job import Job
from hotcold.offline.memory import preparing_bytes
from hotcold.offline.recipe import LEAST_DEFAULT_BITS, make_recipe
from hotcold.offline.wording import amount, duration, size_name
from hotcold.offline.workload import workload
from hotcold.placement.hardware import VRAM_MARGIN
from hotcold.rows.widths import BITS, LEAST_BITS, table_bits
from hotcold.system.memory import memory_bytes
from hotcold.weights.budget import GIB, MIB, slot_bytes, working_bytes
from hotcold.weights.contents import OnGpu

_SYSTEM_SHARE, _MOST_FOR_SYSTEM = 8, 2 * GIB  # it is left an eighth of RAM, up to so much
_PYTHON = 256 * MIB  # with its libraries and a tokenizer
_BARE_PYTHON = 48 * MIB  # less than any process has when it loads a model
_GPU_LIBRARIES = GIB  # of RAM and VRAM together
_SURELY_LESS = 0.9  # of a predicted need, which the real one does not fall below


class Totals(NamedTuple):
    """All the memory of a machine, in bytes."""

    ram: int | None  # None if a description of a machine leaves it out
    vram: int


def check_resources(job: Job, folder: Path, kept_bytes: int) -> None:
    """That the work has the disk and the memory. `kept_bytes` of it lie in `folder` already."""
    needed, free = disk_bytes(job) - kept_bytes, shutil.disk_usage(folder).free
    if needed > free:
        # Another size would start anew, so what is kept is no help to it.
        smaller = next((each for each in _smaller(job) if disk_bytes(each) <= free), None)
        advice = f", or --bits {smaller.recipe.bits:g} would fit" if smaller else ""
        raise StorageError(
            f"preparing {job.name} needs about {needed / 1e6:,.0f} MB{' more' * (kept_bytes > 0)}, "
            f"but {folder} has {free / 1e6:,.0f} MB free: -o or HOTCOLD_HOME moves it{advice}"
        )
    needed = preparing_bytes(job)
    if needed > (memory := memory_bytes()):
        fitting = (flag for flag, each in _lighter(job) if preparing_bytes(each) <= memory)
        advice = next(fitting, "prepare it on a larger one, and copy the file")
        raise ModelError(
            f"preparing {job.name} needs up to {needed / 1e6:,.0f} MB of memory, "
            f"but this machine has {memory / 1e6:,.0f} MB: {advice}"
        )


def check_runs(job: Job, options: LoadOptions) -> None:
    """Refuses what a load of the prepared file surely would. In doubt it lets the work begin."""
    config = job.config
    if options.context:
        check_number("context", options.context, 2, config.context, whole=True)
    file = predicted_file(replace(job, by_neuron=False))  # it may come to have no predictors
    ram = BlankRam(file, CpuBackend(1, kv_cache=options.kv_cache), options)
    context = options.context or fitting_context(config, ram, options)
    division = ram.decide(max(options.kv_tokens or 0, context), _most_on_gpu(config, options))
    # What is free now, and what this process holds, may both have changed by then.
    budget = memory_bytes() if options.ram_budget is None else options.ram_budget * GIB
    least = division.least * GIB - max(0, ram.process_bytes - working_bytes(config) - _BARE_PYTHON)
    if division.refusal and budget < _SURELY_LESS * least:
        raise InputError(f"{job.name} is not prepared, since {division.refusal}")


def announcement(job: Job) -> str:
    """What the work will take and give."""
    file = predicted_file(job)
    download = f"downloads {amount(job.download_bytes)}, " if job.download_bytes else ""
    beside = " if the download keeps up" if job.download_bytes else ""
    work = (
        f"Preparing {job.name} {download}should take {duration(preparing_seconds(job))}{beside}, "
        f"and gives a file of about {amount(file.size)} ({size_name(job)})."
    )
    if on_disk := file.size - file.mapped_size:
        work += f" Of that, {amount(on_disk)} are n-grams, which stay on disk."
    subject = "The rest" if on_disk else "It"
    if fits(job.config, file.mapped_size):
        return f"{work} {subject} will fit in this machine's memory."
    here = _this_machine()
    fitting = (j for j in _smaller(job) if fits(job.config, predicted_file(j).mapped_size, here))
    smaller = next(fitting, None)
    advice = f"; --bits {smaller.recipe.bits:g} would fit" if smaller else ""
    return (
        f"{work} {subject} will not fit in this machine's memory, "
        f"so some is read from disk{advice}."
    )


def disk_bytes(job: Job) -> int:
    """The most that the work takes at one time."""
    size = file_bytes(job)
    if job.imported:
        return size + job.held_bytes
    if job.recipe.effort == "full":  # a 4-bit draft may come first, and is removed
        size = max(size, file_bytes(replace(job, recipe=make_recipe("q4"), by_neuron=False)))
    work = workload(job)
    states = 4 * job.config.hidden_size * (work.fit + work.checked + work.measured)
    tables = (layer.ngrams for layer in job.config.layer_specs if layer.ngrams)
    size += sum(4 * (work.fit + work.checked) * t.heads * t.length for t in tables)  # set aside
    # A checkpoint is written before the last one goes. The embedding comes later than most.
    embedding = job.config.vocab_size * job.config.width * table_bits(job.recipe.bits) // 8
    return size + job.held_bytes + max(states, 2 * states - embedding)


def fits(config: ModelConfig, file_bytes: float, machine: Totals | None = None) -> bool:
    """Whether such a file fits in RAM and VRAM together, of this machine or of another.

    Those are the totals, so the answer does not depend on what else is running. `file_bytes` are
    without any n-grams.
    """
    if (ram := machine.ram if machine else memory_bytes()) is None:
        return True
    if (excess := file_bytes - _ram_for_weights(config, ram)) <= 0:
        return True  # without the seconds that it takes to ask a GPU
    excess += _beside_a_gpu(config, file_bytes)
    return excess <= (machine.vram if machine else _vram_bytes()) - VRAM_MARGIN - _GPU_LIBRARIES


def fitting_bits(
    config: ModelConfig, bits: float, kept_experts: bool = False, machine: Totals | None = None
) -> float:
    """The most tenths of a bit, up to `bits`, at which the model `fits`.

    If not even LEAST_DEFAULT_BITS fit, it needs the disk anyway, and keeps its `bits`.
    """
    if fits(config, packed_bytes(config, bits, kept_experts), machine):
        return bits
    machine = machine or _this_machine()
    for fewer in _fewer_bits(bits, LEAST_DEFAULT_BITS):
        if fits(config, packed_bytes(config, fewer, kept_experts), machine):
            return fewer
    return bits


def packed_bytes(config: ModelConfig, bits: float, kept_experts: bool = False) -> int:
    """The size of a file with the default settings, without any n-grams. `kept_experts` stay as
    they were published."""
    recipe = make_recipe(bits=bits)
    job = Job(name="the model", config=config, recipe=recipe, threads=1, usual_bits=bits)
    job = replace(job, kept_experts=kept_experts, by_neuron=stored_by_neuron(config))
    return predicted_file(job).mapped_size


def with_bits(job: Job, bits: float) -> Job:
    return replace(job, recipe=replace(job.recipe, weights="trellis", bits=bits))


def _fewer_bits(bits: float, least: float) -> list[float]:
    """Falling, in tenths."""
    tenths = range(10 * BITS[0], round(10 * least) - 1, -1)
    return [each / 10 for each in tenths if each / 10 < bits]


def _smaller(job: Job) -> Iterator[Job]:
    if not job.imported:
        yield from (with_bits(job, bits) for bits in _fewer_bits(job.recipe.bits, LEAST_BITS))


def _lighter(job: Job) -> Iterator[tuple[str, Job]]:
    """Other settings that may need less memory, each with its advice."""
    yield "--effort quick would fit", replace(job, recipe=replace(job.recipe, effort="quick"))
    for threads in range(job.threads - 1, 0, -1):
        yield f"--threads {threads} would fit", replace(job, threads=threads)
    for each in _smaller(job):
        yield f"--bits {each.recipe.bits:g} would fit", each


def _most_on_gpu(config: ModelConfig, options: LoadOptions) -> OnGpu:
    """A GPU is taken to have room for anything, since asking it takes seconds."""
    refused = options.device == "cpu" or options.vram_budget == 0 or options.kv_cache != "f16"
    if refused or (options.device == "auto" and not gpu.has_driver()):
        return OnGpu()
    return OnGpu(first_layer=0, whole_layers=tuple(range(config.layers)))


def _ram_for_weights(config: ModelConfig, ram: int) -> int:
    """What the default RAM budget of an idle machine leaves beside a short context."""
    free = ram - min(ram // _SYSTEM_SHARE, _MOST_FOR_SYSTEM)
    cache = StateSizes(config, CpuBackend(1)).least(min(config.context, USUAL_TOKENS))
    return less_margin(free) - _PYTHON - working_bytes(config) - cache


def _beside_a_gpu(config: ModelConfig, file_bytes: float) -> float:
    """What a mixture that RAM cannot hold takes beyond its file: all but its experts stays in RAM,
    even if a GPU has a copy, and each expert's slot has room for more than its weights."""
    layers = [spec.experts for spec in config.layer_specs if spec.experts]
    if not layers:
        return 0
    routed = sum(spec.routing.experts * spec.expert.weights for spec in layers)
    slots = sum(spec.routing.experts for spec in layers) * slot_bytes(config, unit=0)
    return file_bytes * (1 - routed / config.parameters) + slots


def _this_machine() -> Totals:
    return Totals(memory_bytes(), _vram_bytes())


def _vram_bytes() -> int:
    """Of the GPU that a model would run on, or 0. Without a driver, PyTorch is not imported."""
    try:
        return gpu.open_device("cuda").total_bytes
    except Exception:  # there is none, or it cannot be used: drivers fail in many ways
        return 0
