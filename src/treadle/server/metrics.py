"""Metrics for Prometheus."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from treadle.request import Request
from treadle.server.models.pool import ModelPool

_GAUGES = {
    "running": "Sequences that are being computed",
    "waiting": "Sequences that wait for memory or for a place in the batch",
    "pages": "Pages in the cache",
    "pages_in_use": "Pages that hold tokens",
    "pages_remembered": "Pages in use by the prefix cache, which are evicted when needed",
    "is_healthy": "Whether each engine's last step succeeded",
}
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class _Models(Collector):
    """The engines' gauges, for all loaded models together, and the state of each model."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        loaded, waiting = self._pool.loaded, self._pool.waiting
        statuses = [llm.status() for llm in loaded.values()]
        for name, meaning in _GAUGES.items():
            values = [getattr(status, name) for status in statuses]
            total = all(values) if name == "is_healthy" else sum(values)
            yield GaugeMetricFamily(f"treadle_{name}", meaning, total)
        for kind, name, meaning, values_by_model in (
            (GaugeMetricFamily, "is_loaded", "Whether it is in memory", dict.fromkeys(loaded, 1)),
            (GaugeMetricFamily, "waiting", "Requests that wait for it to load", waiting),
            (CounterMetricFamily, "loads", "How often it was loaded", self._pool.loads),
        ):
            family = kind(f"treadle_model_{name}", meaning, labels=["model"])
            for model in self._pool.models:
                family.add_metric([model.name], values_by_model.get(model, 0))
            yield family


class Metrics:
    """Counts errors, sequences and tokens."""

    def __init__(self, pool: ModelPool) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_Models(pool))
        ProcessCollector(registry=registry)
        self._errors = Counter("treadle_errors", "Failed requests", ["status"], registry=registry)
        self._sequences = Counter(
            "treadle_sequences", "Sequences that have ended", ["reason"], registry=registry
        )
        self._tokens = Counter(
            "treadle_tokens", "Tokens of completed sequences", ["kind"], registry=registry
        )
        self._waits = Histogram(
            "treadle_first_token_seconds",
            "From a completed sequence's submission to its first token",
            buckets=_SECONDS,
            registry=registry,
        )

    def count_error(self, status: int) -> None:
        self._errors.labels(status).inc()

    def count_pooled(self, tokens: int) -> None:
        self._tokens.labels("prompt").inc(tokens)

    def record(self, requests: Iterable[Request]) -> None:
        """Those that are not done by now are about to be cancelled."""
        for request in requests:
            self._sequences.labels(self._outcome(request) if request.done else "cancelled").inc()

    def _outcome(self, request: Request) -> str:
        try:
            result = request.result()
        except Exception:  # which its client has been told of
            return "error"
        self._tokens.labels("prompt").inc(result.prompt_tokens)
        self._tokens.labels("cached").inc(result.cached_tokens)
        self._tokens.labels("completion").inc(len(result.tokens))
        self._waits.observe(result.prompt_seconds)
        return result.finish_reason
