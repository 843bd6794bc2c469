"""Fuzzes the parsers of every route with atheris, which keeps the inputs that reach new code.

    pip install -e ".[fuzz]"
    python -m benchmarks fuzz MODEL.hotcold [--seconds 300]

It runs in this process, and generates nothing. Each input must be accepted, or refused with an
InputError. Any other error, a crash or a hang ends the run, and the input is saved in this folder.
"""

import argparse
import gc
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random
from types import FunctionType

import atheris

import hotcold
from benchmarks.serving.mutations import EXAMPLES, mutated, random_schema, schema_requests
from hotcold.errors import InputError
from hotcold.server.app import POSTS
from hotcold.server.catalog import catalog_of
from hotcold.server.chat_page import markdown
from hotcold.server.settings import Settings

_WATCHED = ("hotcold.server", "hotcold.chat", "hotcold.engine")


def _input(path: str, body: dict) -> bytes:
    return f"{path} {json.dumps(body)}".encode()


def _mutate(data: bytes, most: int, seed: int) -> bytes:
    """Changes to bytes alone would seldom get past the JSON parser."""
    draw, (path, _, body) = Random(seed), data.partition(b" ")
    if draw.random() < 0.02:
        return _input(*draw.choice(schema_requests(random_schema(draw))))[:most]
    with suppress(ValueError, RecursionError):
        if draw.random() < 0.7 and isinstance(fields := json.loads(body), dict):
            return _input(path.decode(), mutated(fields, draw))[:most]
    return path + b" " + atheris.Mutate(body, max(most - len(path) - 1, 1))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a packed file with a chat template")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    model = hotcold.load(options.model, threads=1, device="cpu").loaded
    service = catalog_of(model, Settings()).offers[0].running
    # Atheris's hook on imports would miss what `import hotcold` has already loaded.
    for item in gc.get_objects():
        if type(item) is FunctionType and (item.__module__ or "").startswith(_WATCHED):
            atheris.instrument_func(item)

    handlers = POSTS | {"/markdown": lambda _, body: markdown(body)}

    def try_one(data: bytes) -> None:
        path, _, body = data.partition(b" ")
        if handler := handlers.get(path.decode("latin-1")):
            with suppress(InputError):
                handler(service, body)

    # libFuzzer ends the process itself, so the system is left to remove this folder.
    corpus = Path(tempfile.mkdtemp(prefix="hotcold-fuzz-"))
    for number, example in enumerate(EXAMPLES):
        (corpus / str(number)).write_bytes(_input(*example))
    flags = [f"-max_total_time={options.seconds}", f"-seed={options.seed}", "-max_len=8192"]
    flags += ["-timeout=60", "-rss_limit_mb=2048", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], try_one, custom_mutator=_mutate)
    atheris.Fuzz()
