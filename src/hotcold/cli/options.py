"""Options that several commands share, in llama.cpp's spelling where it has one."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from hotcold.api import DEFAULT_MODEL
from hotcold.errors import InputError
from hotcold.loading.options import LoadOptions, check_sparsity

MODEL_HELP = "A Hugging Face id or link, a folder, a GGUF or packed file, or a name in `list`."

ModelArgument = Annotated[
    str | None, Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)
]
ModelOption = Annotated[str | None, Option("-m", "--model", help="Another way to give MODEL.")]
Threads = Annotated[
    int | None, Option("-t", "--threads", help="By default, the physical cores that may be used.")
]
Against = Annotated[
    Path | None, Option(metavar="FILE.gguf", help="Also measure llama.cpp on this file.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
_RAM_BUDGET = "For the whole process; the rest stays on disk. By default, free RAM."
_CONTEXT = "In tokens; 0: the model's, up to 32768 if RAM allows."
_BITS = "From 2 to 8: the mean over block weights. By default, as cached, or as in `prepare`."
_SPECULATE = "auto guesses tokens ahead where that is faster, for the same text; or off."
# The flag of each field of LoadOptions that has one.
_LOAD_FLAGS = {
    "threads": Threads,
    "bits": Annotated[float | None, Option(help=_BITS)],
    "context": Annotated[int | None, Option("-c", "--ctx-size", min=0, help=_CONTEXT)],
    "sparsity": Annotated[
        str, Option(help="auto, or the share of block weights to skip: 0 to 0.9.")
    ],
    "sparse_prefill": Annotated[
        bool, Option("--sparse-prefill", help="Apply the thresholds to the prompt too.")
    ],
    "device": Annotated[str, Option(help="auto, cpu, cuda, or emulated (slow, for tests).")],
    "vram_budget": Annotated[
        float | None, Option(metavar="GIB", help="By default, the free VRAM less 256 MiB.")
    ],
    "ram_budget": Annotated[float | None, Option(metavar="GIB", help=_RAM_BUDGET)],
    "reset_gpu_index": Annotated[
        bool, Option("--reset-gpu-index", help="Measure this machine and solve again.")
    ],
    "disable_gpu_index": Annotated[
        bool, Option("--disable-gpu-index", help="Put no FFN neurons on the GPU.")
    ],
    "kv_cache": Annotated[str, Option(help="f16, or q8: about half the bytes, on the CPU only.")],
    "speculate": Annotated[str, Option(help=_SPECULATE)],
}

Command = Callable[..., None]


def with_load_flags(
    only: Collection[str] = _LOAD_FLAGS, without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Gives a command those flags, which reach it as one value: its keyword `loading`."""
    flags = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=getattr(LoadOptions, name), annotation=flag)
        for name, flag in _LOAD_FLAGS.items()
        if name in only and name not in without
    ]

    def add_flags(command: Command) -> Command:
        @wraps(command)
        def with_flags(**given: Any) -> None:
            chosen = {flag.name: given.pop(flag.name) for flag in flags}
            chosen["context"] = chosen.get("context") or None
            chosen["sparsity"] = parsed_sparsity(chosen.get("sparsity", "auto"))
            command(**given, loading=LoadOptions(**chosen))

        own = [p for p in signature(command).parameters.values() if p.name != "loading"]
        # Typer makes a command's flags from its signature.
        with_flags.__signature__ = Signature([*own, *flags])  # type: ignore[attr-defined]
        return with_flags

    return add_flags


def chosen_model(argument: str | None, option: str | None, required: bool = True) -> str:
    if argument is not None and option is not None:
        raise InputError(f"two models were given, {argument!r} and {option!r}; -p gives a prompt")
    model = option if argument is None else argument
    if model is None and required:
        raise InputError(f"name a model, such as {DEFAULT_MODEL}")
    return DEFAULT_MODEL if model is None else model


def parsed_sparsity(text: str) -> float | Literal["auto"]:
    sparsity: Any = text
    with suppress(ValueError):
        sparsity = float(text)
    check_sparsity(sparsity)
    return "auto" if sparsity == "auto" else float(sparsity)
