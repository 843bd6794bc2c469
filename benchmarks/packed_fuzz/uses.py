"""All that a user does with a packed file. Any error but a plain `hotcold.Error` passes through."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from copy import deepcopy
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np

import hotcold
from hotcold.backends import _native, cpu
from hotcold.cli import inspect
from hotcold.cli.main import main
from hotcold.errors import ModelError
from hotcold.formats.packed import PackedFile
from hotcold.llm import Model
from hotcold.loading import ram
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions
from hotcold.progress import printable
from hotcold.weights.budget import GIB
from hotcold.weights.contents import Contents

_LONGEST_ERROR = 1000  # characters
_CONTEXT = 512
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


class Uses:
    """Of one file, which lies in the cache so that `list` shows it."""

    def __init__(self, path: Path, draw: Random) -> None:
        self._path, self._draw = path, draw
        self.passed: list[str] = []  # the uses that ended without an error

    def try_all(self) -> list[str]:
        """A file that `validate` refuses is still run, as one that a user names would be."""
        with self._use("open"):
            packed = PackedFile(self._path, check=False)
        if self.passed:
            with self._use("validate"):
                PackedFile(self._path).validate()
            with self._use("inspect"):
                inspect.report(packed, every_layer=True)
            if self._draw.random() < 0.25:
                self._command()
            self._run(packed, self._draw.choice(("mapped", "heap", "heap", "disk")))
        return self.passed

    @contextmanager
    def _use(self, name: str) -> Iterator[None]:
        try:
            yield
        except hotcold.Error as error:
            text = str(error)
            assert "\n" not in text and len(text) < _LONGEST_ERROR, f"not one line: {text[:200]}"
            assert self._path.name in text or not isinstance(error, ModelError), f"no file: {text}"
            causes = error.__cause__, error.__context__
            assert not any(isinstance(cause, MemoryError) for cause in causes), text
        else:
            self.passed.append(name)

    def _command(self) -> None:
        plan = ["plan", str(self._path), "--hardware", self._draw.choice(("pc-low", "pc-high"))]
        plans = plan, [*plan, "--vram-budget", "0"]
        command = self._draw.choice((["list"], ["inspect", str(self._path)], *plans))
        output = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
        with redirect_stdout(output), redirect_stderr(output):
            status = main(command + self._draw.choice(([], ["--json"])))
        text = output.buffer.getvalue().decode(errors="replace")
        assert text == printable(text) and "out of memory" not in text, ascii(text[:200])
        self.passed += [] if status else [command[0]]

    def _run(self, packed: PackedFile, where: str) -> None:
        draw, model = self._draw, None
        with ExitStack() as patches:
            with self._use(f"load, {where}"):
                options = {
                    "sparsity": draw.choice(("auto", "auto", 0, 0.5)),
                    "kv_cache": draw.choice(("f16", "f16", "q8")),
                    "sparse_prefill": draw.random() < 0.3,
                }
                if where == "heap":
                    packed = _on_the_heap(packed, patches)
                elif where == "disk":
                    options |= _least_budget(packed, patches)
                loading = LoadOptions(1, device="cpu", quiet=True, **options)
                kernels = draw.choice(_native.instruction_sets())
                backend = cpu.CpuBackend(draw.choice((1, 1, 1, 3)), kernels, loading.kv_cache)
                model = Model(LoadedModel(packed, loading, backend))
            if model:
                with model:
                    self._generate(model)

    def _generate(self, model: Model) -> None:
        draw, chat = self._draw, [{"role": "user", "content": "Aa, é <|im_end|>"}]
        with self._use("generate"):
            prompt = draw.choice(("a", "Aa, é 1", "a banana " * 5))
            model.generate(prompt, 4, draw.choice((0, 1)), 1, logprobs=draw.choice((None, 2)))
        with self._use("chat"):
            more = {"tools": _TOOLS}, {"response_format": {"type": "json_object"}}
            model.chat(chat, 2, **draw.choice(more) if draw.random() < 0.1 else {})


def _on_the_heap(packed: PackedFile, patches: ExitStack) -> PackedFile:
    """AddressSanitizer sees no overrun in a mapping, so each array gets a block of its own size."""
    load = cpu.CpuBackend.load_expert
    changes = (
        (cpu.CpuBackend, "load_expert", lambda self, expert: load(self, deepcopy(expert))),
        (cpu, "lazy_bytes", lambda size, huge_pages: np.zeros(size, np.uint8)),  # KV caches
        (cpu, "give_back", lambda *_: None),
    )
    for change in changes:
        patches.enter_context(patch.object(*change))
    return packed.with_arrays(lambda name: packed.file.array(name).copy())


def _least_budget(packed: PackedFile, patches: ExitStack) -> dict[str, float]:
    """The process is far larger than the model, so the budget is made to count only that."""
    patches.enter_context(patch.object(ram, "process_bytes", lambda config: 0))
    packed.size = 1 << 40  # or a tiny file would fit as a whole
    context = max(2, min(_CONTEXT, packed.config.context))
    states = ram.Ram(packed, cpu.CpuBackend(1), LoadOptions()).state_bytes(context)
    budget = (states + Contents(packed).sizes().least) / GIB
    return {"context": context, "ram_budget": min(budget, 1)}
