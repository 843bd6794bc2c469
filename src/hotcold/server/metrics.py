"""Prometheus metrics. The engine's are read when scraped, and cost a step nothing."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotcold.engine.batcher import Batcher

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
UNITS = ("gpu", "cpu", "skipped")


class Metrics(Collector):
    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self.registry = registry = CollectorRegistry()
        self.responses = Counter(
            "hotcold_responses", "HTTP responses begun.", ["status"], registry=registry
        )
        self.finished = Counter(
            "hotcold_sequences_finished", "Sequences, by their end.", ["reason"], registry=registry
        )
        self.first_token = Histogram(
            "hotcold_first_token_seconds",
            "From joining the queue to the first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        scheduler, activity = self._batcher.engine.scheduler, self._batcher.engine.activity
        pool, running = scheduler.pool, len(scheduler.running)
        states = {"running": running, "waiting": max(0, self._batcher.load - running)}
        yield _labelled(GaugeMetricFamily, "sequences", "Unfinished sequences.", "state", states)
        idle = pool.idle[:]
        room, cached = pool.room, sum(slot.capacity for slot in idle)
        kv = {"active": pool.size - room, "cached": cached, "free": max(0, room - cached)}
        yield _labelled(GaugeMetricFamily, "kv_tokens", "The KV pool.", "state", kv)
        pending = self._batcher.replay_tokens
        yield GaugeMetricFamily("hotcold_replay_tokens", "Left to prefill when idle.", pending)
        yield CounterMetricFamily("hotcold_preemptions", "For want of KV.", scheduler.preemptions)
        yield _labelled(CounterMetricFamily, "tokens", "Run or cached.", "kind", activity.tokens)
        steps = {"automatic": activity.steps}  # each matrix chooses its own kernel
        yield _labelled(CounterMetricFamily, "steps", "Batches run.", "kernel", steps)
        weights = dict(zip(UNITS, activity.layers.sum(axis=0).tolist(), strict=True))
        yield _labelled(CounterMetricFamily, "decode_weights", "Block weights.", "unit", weights)
        if activity.firings:
            profile, on_gpu = activity.firings
            firings = int(profile.counts.sum())
            yield CounterMetricFamily("hotcold_profiled_tokens", "Counted.", profile.tokens)
            yield CounterMetricFamily("hotcold_firings", "Of all neurons.", firings)
            yield CounterMetricFamily("hotcold_gpu_firings", "Of hot neurons.", on_gpu)
            share = on_gpu / max(firings, 1)
            yield GaugeMetricFamily("hotcold_gpu_firing_share", "Since the start.", share)


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, int],
) -> Metric:
    family = kind(f"hotcold_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class CountResponses:
    """Middleware."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._responses = app, metrics.responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._responses.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counting)
