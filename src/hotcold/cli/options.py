"""Options that several commands share, in llama.cpp's spelling where it has one."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hotcold.api import DEFAULT_MODEL
from hotcold.errors import InputError
from hotcold.loading.options import check_sparsity

_MODEL = "A Hugging Face id, a folder, a GGUF or packed file, or the start of a name in `list`."

ModelArgument = Annotated[str | None, Argument(metavar="MODEL", help=_MODEL, show_default=False)]
ModelOption = Annotated[str | None, Option("-m", "--model", help="Another way to give MODEL.")]
Threads = Annotated[
    int | None, Option("-t", "--threads", help="By default, the physical cores that may be used.")
]
Sparsity = Annotated[str, Option(help="auto, or the share of block weights to skip: 0 to 0.9.")]
Against = Annotated[
    Path | None, Option(metavar="FILE.gguf", help="Also measure llama.cpp on this file.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Context = Annotated[
    int,
    Option("-c", "--ctx-size", min=0, help="In tokens; 0: the model's, up to 32768 if RAM allows."),
]
SparsePrefill = Annotated[
    bool, Option("--sparse-prefill", help="Apply the thresholds to the prompt too.")
]
KvCache = Annotated[str, Option(help="f16, or q8: about half the bytes, on the CPU only.")]
Speculate = Annotated[
    str, Option(help="auto guesses tokens ahead where that is faster, for the same text; or off.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda, or emulated (slow, for tests).")]
VramBudget = Annotated[
    float | None, Option(metavar="GIB", help="By default, the free VRAM less 256 MiB.")
]
RamBudget = Annotated[
    float | None,
    Option(
        metavar="GIB", help="For the whole process; the rest stays on disk. By default, free RAM."
    ),
]
ResetGpuIndex = Annotated[
    bool, Option("--reset-gpu-index", help="Measure this machine and solve again.")
]
DisableGpuIndex = Annotated[
    bool, Option("--disable-gpu-index", help="Put no FFN neurons on the GPU.")
]


def chosen_model(argument: str | None, option: str | None, required: bool = True) -> str:
    if argument is not None and option is not None:
        raise InputError(f"two models were given, {argument!r} and {option!r}; -p gives a prompt")
    model = option if argument is None else argument
    if model is None and required:
        raise InputError(f"name a model, such as {DEFAULT_MODEL}")
    return DEFAULT_MODEL if model is None else model


def parsed_sparsity(text: str) -> float | str:
    sparsity: float | str
    try:
        sparsity = float(text)
    except ValueError:
        sparsity = text
    check_sparsity(sparsity)
    return sparsity
