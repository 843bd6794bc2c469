"""Measures `hotcold serve` over HTTP, and prints JSON. Run it with nothing else running.

    python -m benchmarks serving MODEL.hotcold --against MODEL-Q4_0.gguf [--rows single streams]

single: one stream, against the library. streams: 1 to 8 at once, against llama.cpp's batches.
turn: the first token of a conversation's second turn. batching: look-ahead against first-come.
synthetic: the same on random ReLU weights. soak: 500 mixed requests, meant for a small model.
limits: inputs past each limit, under a cap of 2 GB, beside a stream and a poll of /health.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np

import hotcold
from benchmarks.common.synthetic_relu import SyntheticModel
from benchmarks.serving.limits import cap_memory, limits
from benchmarks.serving.served import CHAT, TEXT, Server
from benchmarks.serving.soak import OPTIONS, soak
from hotcold.offline.text.corpus import built_in
from hotcold.progress import say
from hotcold.sources.synthetic import relu_llama

STREAMS = (1, 2, 4, 8)
LONG, SHORT = (400, 8), (24, 40)  # tokens of prompt and of reply
WORKLOAD = (SHORT, SHORT, LONG, SHORT, SHORT, LONG, SHORT, SHORT, LONG, SHORT)
SPACING = 30  # lone decoding steps between its arrivals


def alternate(runs: dict, rounds: int) -> dict:
    """Each run's results. The order is reversed every round, since the machine's speed drifts."""
    results = {name: [] for name in runs}
    for turn in range(rounds):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            results[name].append(runs[name](turn))
    return results


def summary(values: list[float]) -> dict:
    return {"median": median(values), "runs": [round(value, 3) for value in values]}


def paired(first: list[float], second: list[float]) -> float:
    return median(a / b for a, b in zip(first, second, strict=True))


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.llm = options, hotcold.load(options.model, options.threads)
        self.tokenizer = self.llm.loaded.tokenizer
        self.tokens = [token for text in built_in("eval", self.tokenizer) for token in text]
        self.prompts = [self.tokens[at : at + 8] for at in range(0, 800, 100)]
        self.llm.generate(self.prompts[0], 2)  # brings the weights into memory

    def serve(self, *more: object, model: Path | None = None, **popen: object) -> Server:
        server = Server(model or self.options.model, "-t", self.options.threads, *more, **popen)
        server.stream(TEXT, prompt=[5], max_tokens=2)
        server.settle()
        return server

    def total_rate(self, server: Server, streams: int, steps: int) -> float:
        """From the moment at which every stream has its first token, by the client's clock."""
        ask = partial(server.stream, TEXT, max_tokens=steps + 1, temperature=0)
        with ThreadPoolExecutor(streams) as pool:
            replies = list(pool.map(lambda prompt: ask(prompt=prompt), self.prompts[:streams]))
        server.settle()
        start = max(reply.times[0] for reply in replies)
        # The chunks of one step reach their clients within a moment of each other.
        early = sum(at < start + 0.002 for reply in replies for at in reply.times)
        tokens = sum(reply.usage["completion_tokens"] for reply in replies) - early
        return tokens / (max(reply.times[-1] for reply in replies) - start)

    def single(self, rounds: int = 6, steps: int = 64) -> dict:
        def library(_: int) -> float:
            usage = self.llm.generate(self.prompts[0], steps + 1, ignore_eos=True).usage
            return usage.decode_steps / usage.decode_seconds

        with self.serve() as server:
            runs = {"library": library, "http": lambda _: self.total_rate(server, 1, steps)}
            rates = alternate(runs, rounds)
        ratio = paired(rates["http"], rates["library"])
        return {name: summary(values) for name, values in rates.items()} | {"ratio": ratio}

    def streams(self, rounds: int = 3, steps: int = 24) -> dict:
        runs, report = {}, {}
        if self.options.against:
            from benchmarks.serving.llama_batched import BatchedLlama

            llama = BatchedLlama(self.options.against, self.options.threads, max(STREAMS))
            if llama.vocab_size != self.llm.loaded.config.vocab_size:
                raise SystemExit(f"{self.options.against} has another vocabulary")
            llama.rate(self.prompts[:1], 2)
            report["llama.cpp build"] = llama.build
        with self.serve() as server:
            self.total_rate(server, max(STREAMS), 8)  # the server's first trials of its kernels
            for n in STREAMS:
                runs[f"hotcold {n}"] = lambda _, n=n: self.total_rate(server, n, steps)
                if self.options.against:
                    runs[f"llama.cpp {n}"] = lambda _, n=n: llama.rate(self.prompts[:n], steps)
            rates = alternate(runs, rounds)
        for n in STREAMS if self.options.against else ():
            report[f"ratio {n}"] = paired(rates[f"hotcold {n}"], rates[f"llama.cpp {n}"])
        return {name: summary(values) for name, values in rates.items()} | report

    def turn(self, rounds: int = 2) -> dict:
        """The second turn comes once the engine is idle, or the moment that the reply ends."""
        seconds, sizes = {"after_idle": [], "at_once": [], "uncached": []}, {}
        document = self.tokenizer.decode(self.tokens[:840])
        with self.serve() as server:

            def second(name: str, messages: list[dict], reply: str) -> None:
                answer = {"role": "assistant", "content": reply}
                question = {"role": "user", "content": "Thank you. Which of these matters most?"}
                result = server.stream(CHAT, messages=[*messages, answer, question], max_tokens=1)
                seconds[name].append(result.wait)
                cached = result.usage["prompt_tokens_details"]["cached_tokens"]
                sizes[name] = {"prompt_tokens": result.usage["prompt_tokens"], "cached": cached}

            def opening(number: int) -> list[dict]:
                system = {"role": "system", "content": f"{number}. You are a helpful assistant."}
                return [
                    system,
                    {"role": "user", "content": f"{document}\n\nSum this up at length."},
                ]

            for turn in range(rounds):
                messages = opening(2 * turn)
                for seed, name in enumerate(("after_idle", "at_once")):
                    reply = server.stream(CHAT, messages=messages, max_tokens=100, seed=seed).text
                    if name == "after_idle":
                        server.settle()
                    second(name, messages, reply)
                    server.settle()
                second("uncached", opening(2 * turn + 1), reply)
                server.settle()
        report = {name: summary(values) | sizes[name] for name, values in seconds.items()}
        for name in ("after_idle", "at_once"):
            report[name]["times_sooner"] = paired(seconds["uncached"], seconds[name])
        return report

    def batching(self, rounds: int = 2, model: Path | None = None) -> dict:
        tokens = [token % 256 for token in self.tokens] if model else self.tokens
        with (
            self.serve("--batching", "look-ahead", model=model) as ahead,
            self.serve("--batching", "first-come", model=model) as first,
        ):
            spacing = SPACING * median(np.diff(ahead.stream(TEXT, prompt=[9], max_tokens=9).times))
            ahead.settle()
            servers = {"look-ahead": ahead, "first-come": first}
            runs = {name: partial(mixed, s, tokens, spacing) for name, s in servers.items()}
            results = alternate(runs, rounds)
        return {"seconds_between_arrivals": spacing} | {
            name: {key: summary([run[key] for run in found]) for key in found[0]}
            for name, found in results.items()
        }

    def synthetic(self, rounds: int = 2) -> dict:
        config = relu_llama(*self.options.synthetic_shape, vocab_size=256)
        with tempfile.TemporaryDirectory() as folder:
            path = SyntheticModel(config).save(Path(folder) / "synthetic.hotcold")
            return {"shape": self.options.synthetic_shape} | self.batching(rounds, path)

    def soak(self) -> dict:
        with self.serve(*OPTIONS) as server:
            return soak(server, self.tokenizer.decode(self.tokens).split())

    def limits(self) -> dict:
        with self.serve(preexec_fn=cap_memory) as server:
            return limits(server)


def mixed(server: Server, tokens: list[int], spacing: float, turn: int) -> dict:
    """Short chats and long prompts, which arrive on a fixed timetable. All times are seconds."""

    def send(number: int):
        (length, reply), unique = WORKLOAD[number], turn * len(WORKLOAD) + number
        at = 97 * unique % (len(tokens) - length)
        time.sleep(number * spacing)
        prompt = [10 + unique, *tokens[at : at + length - 1]]
        return server.stream(TEXT, prompt=prompt, max_tokens=reply, temperature=0)

    with ThreadPoolExecutor(len(WORKLOAD)) as pool:
        replies = list(pool.map(send, range(len(WORKLOAD))))
    server.settle()
    gaps = np.concatenate([np.diff(reply.times) for reply in replies])
    pairs = list(zip(WORKLOAD, replies, strict=True))
    return {
        "total": max(reply.times[-1] for reply in replies) - replies[0].sent,
        "mean_latency": mean(reply.times[-1] - reply.sent for reply in replies),
        "first_token_short": mean(reply.wait for kind, reply in pairs if kind == SHORT),
        "first_token_long": mean(reply.wait for kind, reply in pairs if kind == LONG),
        "median_gap": float(np.median(gaps)),
        "longest_gap": float(gaps.max()),
    }


def main() -> None:
    timed = ["single", "streams", "turn", "batching", "synthetic"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a packed file")
    parser.add_argument("--against", type=Path, help="the same model as Q4_0 GGUF")
    parser.add_argument("--rows", nargs="+", choices=[*timed, "soak", "limits"], default=timed)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="in place of each row's own number")
    parser.add_argument(
        "--synthetic-shape", nargs=3, type=int, default=[2048, 5504, 12], help="width, FFN, layers"
    )
    options = parser.parse_args()
    bench, results = Bench(options), {"model": options.model.name, "threads": options.threads}
    for row in options.rows:
        start = time.perf_counter()
        rounds = [options.rounds] if options.rounds and row in timed else []
        results[row] = getattr(bench, row)(*rounds)
        say(f"{row} took {time.perf_counter() - start:.0f} s: {json.dumps(results[row])}")
    print(json.dumps(results, indent=2))
