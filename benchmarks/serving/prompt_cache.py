"""The prompt cache through `hotcold serve`: a restart, and what writing costs a stream.

`restart` times a prompt's first token, and again in new processes that read it from disk, with
nothing of it in the page cache. `logits` then compares all logits of a reply from those files with
those of an engine without a cache. `streams` times two servers in turns, of which one stores.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.common.page_cache import evict
from benchmarks.common.shapes import SHAPES
from benchmarks.common.synthetic_mixtures import SyntheticMixture
from benchmarks.serving.served import TEXT, Server
from hotcold import api
from hotcold.engine.choice import Choice, Piece
from hotcold.engine.engine import Batching, Engine
from hotcold.engine.prompt_cache.folder import root
from hotcold.engine.request import Request
from hotcold.engine.sampler import Sampling
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions

STAGES = "restart", "logits", "streams"
VERDICTS = "same_logprobs", "same_bits"
LIMIT = 32  # GiB
REPLY = 8  # tokens whose logits are compared


def text(seed: int, tokens: int) -> list[int]:
    return np.random.default_rng(seed).integers(3, 256, tokens).tolist()


def stored() -> list[Path]:
    return list(root().glob("*/*/*"))


def stored_mb() -> float:
    """Waits until no file has come for a while."""
    before = None
    while before != (now := set(stored())):
        before = now
        time.sleep(1)
    return sum(path.stat().st_size for path in now) / 1e6


def serve(options: argparse.Namespace, storing: bool = True) -> Server:
    flags = ["-c", options.context, "-t", options.threads, "--device", "cpu", "--speculate", "off"]
    server = Server(options.model, *flags, *(["--prompt-cache", LIMIT] if storing else []))
    server.stream(TEXT, prompt=text(0, 8), max_tokens=2)  # which may have to load the model
    return server


def first_token(server: Server, prompt: list[int]) -> tuple[float, int, Any]:
    """Seconds, cached tokens and the 20 likeliest tokens' log-probabilities."""
    body, start = {"prompt": prompt, "max_tokens": 1, "logprobs": 20}, time.perf_counter()
    with closing(server.begin(TEXT, body | {"temperature": 0})) as connection:
        connection.sock.settimeout(None)
        answer = json.load(connection.getresponse())
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return time.perf_counter() - start, cached, answer["choices"][0]["logprobs"]


def restart(options: argparse.Namespace) -> dict[str, Any]:
    prompt, runs = text(1, options.tokens), []
    with serve(options) as server:
        cold, _, expected = first_token(server, prompt)
    for _ in range(options.rounds):
        for path in stored():
            evict(path)
        with serve(options) as server:
            runs.append(first_token(server, prompt))
    seconds, cached, logprobs = zip(*runs, strict=True)
    return {
        "first_seconds": cold,
        "restored_seconds": seconds,
        "times_sooner": cold / median(seconds),
        "cached_tokens": cached,
        "same_logprobs": all(found == expected for found in logprobs),
        "stored_mb": stored_mb(),
    }


class _Recorded(Choice):
    logits = b""

    def advance(self, logits: np.ndarray, *others: Any) -> Piece:
        self.logits += logits.tobytes()
        return super().advance(logits, *others)


def logits(options: argparse.Namespace) -> dict[str, Any]:
    def reply(model: LoadedModel, limit: int | None) -> _Recorded:
        engine, prompt = Engine(model, Batching(prompt_cache=limit)), text(1, options.tokens)
        request = Request(prompt, max_tokens=REPLY, sampling=Sampling(seed=0), ignore_eos=True)
        engine.add(choice := _Recorded(request, model))
        while engine.step() or not engine.idle:
            pass
        return choice

    loading = LoadOptions(options.threads, options.context, device="cpu", quiet=True)
    model = api.load_model(options.model, loading)
    cold, restored = reply(model, None), reply(model, LIMIT << 30)
    return {
        "cached_tokens": restored.usage.cached_tokens,
        "compared": len(cold.logits) // 4,
        "same_bits": restored.usage.cached_tokens > 0 and cold.logits == restored.logits,
    }


def stream_seconds(server: Server, seed: int, options: argparse.Namespace, own: bool) -> float:
    """From its first token to its last. The prompt to store is its own, or another request's."""
    prompt, reply = text(seed, options.stream_prompt), {"max_tokens": options.stream_tokens}
    reply |= {"temperature": 0, "logprobs": 0}  # so that every token is sent
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(server.stream, TEXT, prompt=prompt if own else text(0, 8), **reply)
        if not own:
            while not (stream.done() or server.metrics()['sequences{state="running"}']):
                time.sleep(0.01)
            server.stream(TEXT, prompt=prompt, max_tokens=1)
        return stream.result().times[-1] - stream.result().times[0]


def streams(options: argparse.Namespace) -> dict[str, Any]:
    results, seeds = {}, iter(range(2, 10**6))
    with ExitStack() as stack:
        servers = {storing: stack.enter_context(serve(options, storing)) for storing in (0, 1)}
        for name, own in (("after_its_own_prompt", True), ("beside_another_prompt", False)):
            seconds, before = {0: [], 1: []}, stored_mb()
            for number, seed in zip(range(options.rounds), seeds, strict=False):
                for storing in (0, 1)[:: -1 if number % 2 else 1]:
                    seconds[storing].append(stream_seconds(servers[storing], seed, options, own))
                    written = stored_mb() - before  # and no writing spills into the next turn
            ratios = [on / off for off, on in zip(seconds[0], seconds[1], strict=True)]
            results[name] = {
                "seconds_without": seconds[0],
                "seconds_with": seconds[1],
                "percent_slower": 100 * (median(ratios) - 1),
                "mb_written_a_round": written / options.rounds,
            }
    return results


def synthetic(shape: str, layers: int, context: int, folder: Path) -> Path:
    """Its vocabulary is cut with its layers, so that the head keeps its share of a token."""
    config, whole = SHAPES[shape](layers), SHAPES[shape]()
    vocabulary = whole.vocab_size * layers // whole.layers // 64 * 64
    model = SyntheticMixture(replace(config, vocab_size=vocabulary, context=context))
    return model.save(folder / f"{shape}-{layers}.hotcold")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help=f"a packed file, or for random weights one of: {', '.join(SHAPES)}")
    add("--layers", type=int, default=4, help="of a synthetic model; Nemotron's mix takes 7")
    add("--tokens", type=int, default=8000, help="of the prompt that is restored")
    add("--stream-prompt", type=int, default=1000, help="tokens that are stored during a stream")
    add("--stream-tokens", type=int, default=128)
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=2)
    add("--only", nargs="+", choices=STAGES, default=STAGES, help="`logits` needs `restart`")
    add("--work", type=Path, default=Path("build/benchmark"), help="on the disk to measure")
    options = parser.parse_args()
    options.context = max(options.tokens + REPLY, options.stream_prompt + options.stream_tokens)
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as home:
        os.environ["HOTCOLD_HOME"] = home
        if options.model in SHAPES:
            options.model = synthetic(options.model, options.layers, options.context, Path(home))
        stages = {"restart": restart, "logits": logits, "streams": streams}
        results = {name: stages[name](options) for name in STAGES if name in options.only}
    print(json.dumps(results, indent=2))
    same = (found.get(key, True) for found in results.values() for key in VERDICTS)
    return 0 if all(same) else 1
