"""`bench`: prefill and decode rates, in alternating runs so that drift hits every engine alike."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import median

import numpy as np

from hotcold import store
from hotcold.backends.cpu import CpuBackend
from hotcold.engine.request import Request
from hotcold.engine.usage import ReadMeter, Usage
from hotcold.errors import InputError, ModelError
from hotcold.formats.packed import PackedFile
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import LoadOptions
from hotcold.measure.baseline import LlamaCpp
from hotcold.measure.speculation import Comparison, Rivals
from hotcold.model.state import SequenceState
from hotcold.model.transformer import Chunk
from hotcold.offline.text.corpus import built_in
from hotcold.progress import progress, say
from hotcold.text.tokenizer import Tokenizer

_LEAD = 8  # tokens of untimed prompt before decoding
_PROBE_MIB = 512  # more than any processor's cache
_SETTLE = 0.05  # seconds for the last engine's threads to stop spinning


@dataclass(frozen=True)
class Rate:
    name: str
    tokens_per_second: float  # the median of `runs`
    runs: list[float]
    ratio: float | None  # the median over rounds of this rate over llama.cpp's
    skipped: float | None = None
    bytes_per_token: float | None = None
    gb_per_second: float | None = None
    disk_bytes_per_token: float | None = None  # these two: if some weights lie on disk
    hit_rate: float | None = None


@dataclass(frozen=True)
class SpeedReport:
    model: str
    threads: int
    kernels: str
    device: str
    bandwidth: float  # GB/s, the median over rounds
    prefill_tokens: int
    decode_tokens: int
    prefill: list[Rate]
    decode: list[Rate]
    llama_cpp: str | None
    depth: int = 0  # tokens in the KV cache before each run
    kv_cache: str = "f16"
    speculation: Comparison | None = None  # on a passage that the model is led to repeat


class _Ours:
    def __init__(self, model: LoadedModel, share: "_Ours | None" = None) -> None:
        """`share` is another level of the model on the same backend, whose cache serves both."""
        self._model, self.usage, self._depth = model, Usage(), 0
        self._reads = ReadMeter(self.usage)
        self._cache: SequenceState
        self._cache = share._cache if share else model.transformer.new_state(model.context)

    def fill(self, tokens: Sequence[int]) -> None:
        """Runs, once, the tokens with which every later sequence begins."""
        if self._cache.tokens[: len(tokens)] != tokens:
            self._depth = 0
            self.prefill(tokens)
            self._cache.mark(len(tokens))
        self._depth = len(tokens)

    def prefill(self, tokens: Sequence[int]) -> None:
        self._cache.rewind(self._depth)
        self._model.prefill(self._cache, tokens)

    def decode(self, token: int) -> None:
        before = self._model.ram.traffic()
        chunk = Chunk(self._cache, [token])
        _, reads = self._model.decode([chunk], self.usage.decode_steps)
        self.usage.decode_steps += 1
        if reads:
            self._reads.add(reads)
        if self._model.ram.store:
            self._reads.add_traffic(self._model.ram.traffic().since(before), decoding=True)


_Runner = _Ours | LlamaCpp


def benchmark(
    packed: PackedFile,
    options: LoadOptions,
    *,
    rounds: int,
    prefill_tokens: int,
    decode_tokens: int,
    against: Path | None = None,
    depth: int = 0,
    without_flash: bool = False,
) -> SpeedReport:
    """Every engine is fed the same real text, since what is skipped depends on the text.

    Every run starts after `depth` tokens of it. `without_flash` adds a row for llama.cpp. No rate
    uses speculation, which is measured apart if the options allow it.
    """
    if without_flash and not against:
        raise InputError("--without-flash is a setting of llama.cpp's, so it needs --against")
    backend = CpuBackend(options.threads, kv_cache=options.kv_cache)
    context = depth + max(prefill_tokens, _LEAD + decode_tokens)
    if context > packed.config.context:
        flags = "-d, -p and -n" if depth else "-p and -n"
        raise InputError(
            f"{flags} need {context} tokens, but the model's context is {packed.config.context}"
        )
    options = replace(options, context=context)
    # Once before loading, since the probe may not fit in the RAM budget beside the model.
    bandwidths = [_bandwidth(backend, _probe())]
    model = LoadedModel(packed, options, backend)
    text, chosen = _real_text(model.tokenizer, context), _Ours(model)
    # A budget holds one model with one cache, so under it we decode at one level only.
    roomy = model.device == "cpu" and model.ram.shares.roomy
    dense = chosen
    if roomy and model.sparsity != 0:
        unskipped = replace(options, sparsity=0, device="cpu")
        dense = _Ours(LoadedModel(packed, unskipped, backend), chosen)
    rivals = _rivals(against, model, without_flash) if against else {}
    rival = rivals.get("llama.cpp")
    ours = {_name(model): chosen} if dense is chosen else {"dense": dense, _name(model): chosen}
    decoders: dict[str, _Runner] = {**ours, **rivals}
    prefillers: dict[str, _Runner] = {"dense": dense, **rivals} if prefill_tokens else {}
    if depth:
        with progress("Filling the caches", len(decoders)) as advance:
            for filled in decoders.values():
                filled.fill(text[:depth])
                advance()
        del text[:depth]
    for runner in decoders.values():
        runner.prefill(text[:_LEAD])  # brings the weights into memory

    probe = _probe() if model.ram.shares.roomy else None
    prefills: dict[str, list[float]] = {name: [] for name in prefillers}
    decodes: dict[str, list[float]] = {name: [] for name in decoders}
    with progress("Measuring", rounds * (len(prefillers) + len(decoders))) as advance:
        for turn in range(rounds):
            order = -1 if turn % 2 else 1
            for name, runner in list(prefillers.items())[::order]:
                prefills[name].append(_prefill_rate(runner, text[:prefill_tokens]))
                advance()
            for name, runner in list(decoders.items())[::order]:
                if probe is not None:
                    bandwidths.append(_bandwidth(backend, probe))
                decodes[name].append(_decode_rate(runner, text[: _LEAD + decode_tokens]))
                advance()
    return SpeedReport(
        model=store.source_of(packed),
        threads=backend.threads,
        kernels=backend.kernels,
        device=model.device,
        bandwidth=median(bandwidths),
        prefill_tokens=prefill_tokens,
        decode_tokens=decode_tokens,
        prefill=[_summary(name, prefills, None) for name in prefills],
        decode=[_summary(name, decodes, runner) for name, runner in decoders.items()],
        llama_cpp=f"{rival.version}; {rival.build}" if rival else None,
        depth=depth,
        kv_cache=options.kv_cache,
        speculation=_quoting(model, decode_tokens) if model.speculates and roomy else None,
    )


def _quoting(model: LoadedModel, tokens: int) -> Comparison:
    """The prompt is a passage and then its beginning, which a trained model goes on to repeat."""
    length = min(tokens + _LEAD, model.packed.config.context // 2)
    passage = _real_text(model.tokenizer, length)
    request = Request(passage + passage[: min(_LEAD, length // 2)], ignore_eos=True)
    return Rivals(model, context=2 * length).compare(request)


def _name(model: LoadedModel) -> str:
    if model.sparsity is None:
        return "own predictors"
    return f"sparsity {model.sparsity:g}" if model.sparsity else "dense"


def _rivals(path: Path, ours: LoadedModel, without_flash: bool) -> dict[str, LlamaCpp]:
    """llama.cpp with its default cache, and with its 8-bit one if ours is."""
    start = partial(LlamaCpp, path, ours.config.vocab_size, ours.backend.threads, ours.context)
    rivals = {"llama.cpp": start()}
    if ours.backend.kv_cache == "q8":
        try:
            rivals["llama.cpp, q8_0 cache"] = start(q8_cache=True)
        except ModelError:  # its blocks of 32 may not fit the head size
            say("llama.cpp cannot run this model with a q8_0 cache, so that row is left out.")
    if without_flash:
        rivals["llama.cpp, no flash attention"] = start(flash_attention=False)
    return rivals


def _real_text(tokenizer: Tokenizer, tokens: int) -> list[int]:
    return list(islice(cycle(chain.from_iterable(built_in("eval", tokenizer))), tokens))


def _prefill_rate(runner: _Runner, tokens: Sequence[int]) -> float:
    time.sleep(_SETTLE)
    start = time.perf_counter()
    runner.prefill(tokens)
    return len(tokens) / (time.perf_counter() - start)


def _decode_rate(runner: _Runner, tokens: Sequence[int]) -> float:
    time.sleep(_SETTLE)
    runner.prefill(tokens[:_LEAD])
    start = time.perf_counter()
    for token in tokens[_LEAD:]:
        runner.decode(token)
    return (len(tokens) - _LEAD) / (time.perf_counter() - start)


def _probe() -> np.ndarray:
    return np.ones((_PROBE_MIB, 1 << 18), np.float32)


def _bandwidth(backend: CpuBackend, probe: np.ndarray, passes: int = 8) -> float:
    time.sleep(_SETTLE)
    start = time.perf_counter()
    for _ in range(passes):
        backend.native.read(probe)
    return passes * probe.nbytes / (time.perf_counter() - start) / 1e9


def _summary(name: str, rates: dict[str, list[float]], decoder: _Runner | None) -> Rate:
    runs, baseline = rates[name], rates.get("llama.cpp")
    ratio = median(a / b for a, b in zip(runs, baseline, strict=True)) if baseline else None
    rate = Rate(name, median(runs), runs, ratio)
    if not isinstance(decoder, _Ours):
        return rate
    usage, on_disk = decoder.usage, decoder.usage.hit_rate is not None
    return replace(
        rate,
        skipped=usage.skipped,
        bytes_per_token=usage.bytes_per_step,
        gb_per_second=usage.bytes_per_step * median(runs) / 1e9,
        disk_bytes_per_token=usage.disk_bytes / usage.decode_steps if on_disk else None,
        hit_rate=usage.hit_rate,
    )
