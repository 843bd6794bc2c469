"""Run large language models on an ordinary PC by reading only the weights that a token needs."""

from hotcold.api import Model, load, prepare
from hotcold.engine.generation import Generation, Stream
from hotcold.errors import Error

__all__ = ["Error", "Generation", "Model", "Stream", "load", "prepare"]
