"""Prometheus metrics. The engine's are read when scraped, and cost a step nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from hotcold.engine.activity import Firings
from hotcold.server.batcher import Batcher
from hotcold.weights.tiered import WeightStore

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
UNITS = ("gpu", "cpu", "skipped")


class ModelMetrics:
    """Of one model. Its counters go on counting across its unloads."""

    def __init__(self) -> None:
        self.finished = Counter(
            "hotcold_sequences_finished", "Sequences, by their end.", ["reason"], registry=None
        )
        self.first_token = Histogram(
            "hotcold_first_token_seconds",
            "From joining the queue to the first token.",
            buckets=_SECONDS,
            registry=None,
        )
        self.loads = 0  # since the server began to listen
        # One value, since another thread replaces both: the engine, and the earlier ones' counters.
        self._engines: tuple[Batcher | None, list[Metric]] = None, []

    def attach(self, batcher: Batcher) -> None:
        self._engines = batcher, self._engines[1]

    def detach(self) -> None:
        self._engines = None, [each for each in self._of_engines() if each.type == "counter"]

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("hotcold_model_loads", "For requests.", self.loads)
        yield from (*self.finished.collect(), *self.first_token.collect(), *self._of_engines())

    def _of_engines(self) -> list[Metric]:
        batcher, earlier = self._engines
        return _summed([*(_of_engine(batcher) if batcher else ()), *earlier])


class Metrics(Collector):
    """Of the whole server. With several models, each one's series have the label `model`."""

    def __init__(
        self, models: Mapping[str, ModelMetrics], state: Callable[[str], tuple[bool, int]]
    ) -> None:
        """`state` says whether a model is loaded, and how many requests wait until it is."""
        self._models, self._state = models, state
        self.registry = registry = CollectorRegistry()
        self.responses = Counter(
            "hotcold_responses", "HTTP responses begun.", ["status"], registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> list[Metric]:
        families = []
        for name, model in self._models.items():
            loaded, waiting = self._state(name)
            label = {"model": name} if len(self._models) > 1 else {}
            for family in (
                GaugeMetricFamily("hotcold_model_loaded", "1 if it is, or else 0.", int(loaded)),
                GaugeMetricFamily("hotcold_model_waiting", "Requests, for a load.", waiting),
                *model.collect(),
            ):
                family.samples = [s._replace(labels=s.labels | label) for s in family.samples]
                families.append(family)
        return _summed(families)


def _summed(families: Iterable[Metric]) -> list[Metric]:
    """New families, one for each name. Samples of the same series are added up."""
    merged: dict[str, Metric] = {}
    series: dict[str, dict[object, Sample]] = defaultdict(dict)
    for family in families:
        merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        samples = series[family.name]
        for sample in family.samples:
            key = sample.name, *sample.labels.items()
            before = samples[key].value if key in samples else 0
            samples[key] = sample._replace(value=before + sample.value)
    for name, family in merged.items():
        family.samples = list(series[name].values())
    return list(merged.values())


def _of_engine(batcher: Batcher) -> Iterator[Metric]:
    scheduler, activity = batcher.engine.scheduler, batcher.engine.activity
    pool, running = scheduler.pool, len(scheduler.running)
    states = {"running": running, "waiting": max(0, batcher.load - running)}
    yield _labelled(GaugeMetricFamily, "sequences", "Unfinished sequences.", "state", states)
    idle = pool.idle[:]
    room, cached = pool.room, sum(slot.capacity for slot in idle)
    kv = {"active": pool.size - room, "cached": cached, "free": max(0, room - cached)}
    yield _labelled(GaugeMetricFamily, "kv_tokens", "The KV pool.", "state", kv)
    pending = batcher.replay_tokens
    yield GaugeMetricFamily("hotcold_replay_tokens", "Left to prefill when idle.", pending)
    yield CounterMetricFamily("hotcold_preemptions", "For want of KV.", scheduler.preemptions)
    yield _labelled(CounterMetricFamily, "tokens", "Run or cached.", "kind", activity.tokens)
    yield CounterMetricFamily("hotcold_stored_bytes", "Of prompts, on disk.", activity.stored_bytes)
    yield CounterMetricFamily("hotcold_steps", "Batches run.", activity.steps)
    yield CounterMetricFamily("hotcold_drafted_tokens", "Guessed.", activity.drafted_tokens)
    yield CounterMetricFamily("hotcold_accepted_tokens", "Rightly.", activity.accepted_tokens)
    weights = dict(zip(UNITS, activity.layers.sum(axis=0).tolist(), strict=True))
    yield _labelled(CounterMetricFamily, "decode_weights", "Block weights.", "unit", weights)
    if store := batcher.engine.model.ram.store:
        yield from _of_disk(store)
    if activity.firings:
        yield from _of_firings(activity.firings)
        if batcher.engine.model.config.routed:
            yield from _of_experts(activity.firings)


def _of_disk(store: WeightStore) -> Iterator[Metric]:
    traffic, tiers = store.traffic(), replace(store.tiers, slots=store.cache.slots)
    yield CounterMetricFamily("hotcold_disk_bytes", "Of weights.", traffic.bytes)
    found = {"hit": traffic.hits, "miss": traffic.misses}
    meaning = "Experts or layers that steps needed."
    yield _labelled(CounterMetricFamily, "weight_lookups", meaning, "result", found)
    held = {"ram": tiers.in_ram, "disk": tiers.on_disk}
    yield _labelled(GaugeMetricFamily, "weight_bytes", "By where they lie.", "tier", held)


def _of_firings(firings: Firings) -> Iterator[Metric]:
    total = int(firings.profile.counts.sum())
    yield CounterMetricFamily("hotcold_profiled_tokens", "Counted.", firings.profile.tokens)
    yield CounterMetricFamily("hotcold_firings", "Of neurons, or picks of experts.", total)
    yield CounterMetricFamily("hotcold_gpu_firings", "Of those on the GPU.", firings.on_gpu)
    share = firings.on_gpu / max(total, 1)
    yield GaugeMetricFamily("hotcold_gpu_firing_share", "Since the start.", share)


def _of_experts(firings: Firings) -> Iterator[Metric]:
    """By layer. A series for each expert would make tens of thousands."""
    counts = firings.profile.counts  # (layers, experts); a dense layer's are all 0
    busiest = np.sort(counts)[:, -math.ceil(counts.shape[1] / 4) :].sum(axis=1)
    totals = counts.sum(axis=1)
    for name, meaning, values in (
        ("experts_used", "Picked since the start.", np.count_nonzero(counts, axis=1)),
        ("experts_on_gpu", "In VRAM.", firings.hot.sum(axis=1)),
        ("busiest_experts_share", "The top quarter's, of picks.", busiest / totals.clip(1)),
    ):
        by_layer = {str(layer): values[layer].item() for layer in np.flatnonzero(totals)}
        yield _labelled(GaugeMetricFamily, name, meaning, "layer", by_layer)


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    family = kind(f"hotcold_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
