"""Run by test_corruption.py: opens damaged copies of files, and tallies how each ends."""

import faulthandler
import json
import random
import resource
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))  # libraries' code does not count

import hotcold  # noqa: E402
from hotcold.sources import vocabulary  # noqa: E402
from hotcold.sources.gguf.header import Header  # noqa: E402
from hotcold.sources.opening import open_model  # noqa: E402
from hotcold.sources.predictors import PredictorRepository  # noqa: E402
from hotcold.sources.protocol import StoredModel  # noqa: E402
from hotcold.sources.source import locate  # noqa: E402
from hotcold.text.tokenizer import Tokenizer  # noqa: E402

NUMBERS = (0, 1, 9, 255, 2**16, 2**21, 2**28, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1)


def read_model(folder):
    model = open_model(locate(folder))
    Tokenizer(model.tokenizer_files).encode("Some text, é日")
    model.outer()
    for layer in range(model.config.layers):
        for site in model.weights(layer).sites.values():
            site.rows.decode()
        if isinstance(model, StoredModel):
            model.stored(layer), model.stored_outer()


def read_tokenizer(folder):
    present = {path.name for path in folder.iterdir()}
    tokenizer = Tokenizer(vocabulary.read(folder, present))
    tokenizer.decode(tokenizer.encode("Some text, é日ﬁ"))


def read_predictors(folder):
    repository = PredictorRepository(folder, SimpleNamespace(layers=2, width=4, ffn_units=8))
    repository.predictor(0), repository.predictor(1)


def places(path, sound):
    """Where damage matters most. A GGUF header is mostly vocabulary, so its keys count extra."""
    if path.suffix != ".gguf":
        return [range(len(sound))]
    header = Header(path)
    ends = [sound.index(key.encode()) + len(key) for key in (*header.metadata, *header.entries)]
    return [range(24), range(header.data_start), [e + n for e in ends for n in range(0, 32, 4)]]


def damaged(sound, spots, rng):
    at, how = rng.choice(rng.choice(spots)), rng.randrange(5)
    if how == 0:
        return sound[: rng.choice([at, rng.randrange(len(sound))])]
    if how == 1:
        return sound[:at] + sound[at + rng.randint(1, 8) :]
    number = rng.choice(NUMBERS).to_bytes(8, "little")[: rng.choice([4, 8])]
    patch = number if how == 2 else bytes([sound[at] ^ 1 << rng.randrange(8)])
    return sound[:at] + patch + sound[at + len(patch) :]


def main(root, cases, *targets):
    ends = {}
    for target in targets:
        reader, name = target.split(":")
        path, folder = Path(root, name), Path(root, Path(name).parts[0])
        sound, rng, ends[name] = path.read_bytes(), random.Random(name), Counter()
        spots = places(path, sound)
        globals()[reader](folder)
        for case in range(int(cases)):
            path.unlink()  # an earlier case may still map it
            path.write_bytes(damaged(sound, spots, rng))
            faulthandler.dump_traceback_later(20, exit=True)
            try:
                globals()[reader](folder)
                ends[name]["loaded"] += 1
            except hotcold.Error as error:
                assert "\n" not in str(error) and len(str(error)) < 600, (name, case)
                # PyTorch reserves whatever length an old file claims, though it never fills it.
                assert path.suffix == ".pt" or not isinstance(error.__context__, MemoryError)
                ends[name]["refused"] += 1
        path.unlink()
        path.write_bytes(sound)
    print(json.dumps(ends))


if __name__ == "__main__":
    main(*sys.argv[1:])
