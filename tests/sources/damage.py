"""Cuts and corrupts the files of the checkpoints named on the command line, and opens each.

It runs as a child process, so that a crash, a hang or a huge allocation fails only one test.
It prints how many cases loaded in all, and how many of each file were refused.
"""

import faulthandler
import json
import random
import resource
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import hotcold
from hotcold.backends.reference import ReferenceBackend
from hotcold.model.transformer import Chunk, Transformer
from hotcold.sources.reader import Checkpoint
from hotcold.sources.source import locate

CASES = 60  # for each file
VALUES = [None, True, 0, -1, 1, 7, 0.5, 1e-320, 1e308, float("nan"), float("inf"), 2**31, 2**62]
VALUES += [10**400, "", "a\nb", "\ud800", "../config.json", "config.json", [], [0, 2**63], [[]]]
VALUES += [{}, {"a\nb": 1}]


def places(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def change_a_value(text, rng):
    values = json.loads(text)
    container, key = rng.choice([*places(values)])
    container[key] = rng.choice(VALUES)
    return json.dumps(values).encode()


def damaged(path, data, rng):
    if path.suffix == ".json" and rng.random() < 0.8:
        return change_a_value(data, rng)
    if path.suffix == ".safetensors" and rng.random() < 0.4:
        end = 8 + int.from_bytes(data[:8], "little")
        header = change_a_value(data[8:end], rng)
        return len(header).to_bytes(8, "little") + header + data[end:]
    # Headers lie at the start, and a zip archive's directory at the end.
    reach = rng.randrange(min(len(data), rng.choice([16, 500, 2000])))
    at = len(data) - 1 - reach if rng.random() < 0.25 else reach
    if rng.random() < 0.25:
        return data[:at]
    new = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff\xff\xff\x7f", b"\xff" * 8])
    return data[:at] + new + data[at + len(new) :]


def run(folder):
    checkpoint = Checkpoint(locate(folder))
    config = checkpoint.config
    layers = map(checkpoint.weights, range(config.layers))
    checkpoint.predictor(0)
    model = Transformer(ReferenceBackend(), config, checkpoint.outer(), layers)
    model.step([Chunk(model.new_state(1), [5])])


def main(folders):
    # RLIMIT_AS would also count the libraries that are merely mapped.
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    np.seterr(all="ignore")
    outcomes = Counter()
    for folder in folders:
        run(folder)
        names = ("config.json", "*.index.json", "*.safetensors", "*.bin")
        for path in (min(found) for name in names if (found := [*folder.glob(name)])):
            data = path.read_bytes()
            for case in range(CASES):
                seed = f"{folder.name}/{path.name}/{case}"
                print(seed, file=sys.stderr)
                faulthandler.dump_traceback_later(30, exit=True)
                replace(path, damaged(path, data, random.Random(seed)))
                try:
                    run(folder)
                    outcomes["loaded"] += 1
                except hotcold.Error as error:
                    assert len(str(error).splitlines()) == 1 and str(error).encode()
                    outcomes[f"{folder.name}/{path.name}"] += 1
            replace(path, data)
    print(json.dumps(outcomes))


def replace(path, data):
    path.unlink()  # the old file may still be mapped
    path.write_bytes(data)


if __name__ == "__main__":
    main(map(Path, sys.argv[1:]))
