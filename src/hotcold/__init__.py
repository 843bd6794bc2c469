"""Run large language models on an ordinary PC by reading only the weights that a token needs."""

from importlib import import_module
from typing import TYPE_CHECKING

from hotcold.errors import Error

__all__ = ["Error", "Generation", "Model", "Stream", "load", "prepare"]

# These load on first use, so that the command can handle Ctrl-C before NumPy is imported.
_MODULES = {
    "Generation": "hotcold.generation",
    "Stream": "hotcold.generation",
    "Model": "hotcold.llm",
    "load": "hotcold.api",
    "prepare": "hotcold.api",
}

if TYPE_CHECKING:
    from hotcold.api import load, prepare
    from hotcold.generation import Generation, Stream
    from hotcold.llm import Model
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'hotcold' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
