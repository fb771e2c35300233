"""Metrics for Prometheus."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from treadle.llm import LLM
from treadle.request import Request
from treadle.server.errors import ApiError

_GAUGES = {
    "running": "Sequences that are being computed",
    "waiting": "Sequences that wait for memory or for a place in the batch",
    "pages": "Pages in the cache",
    "pages_in_use": "Pages that hold tokens",
    "pages_remembered": "Pages in use by the prefix cache, which are evicted when needed",
    "is_healthy": "Whether the engine's last step succeeded",
}
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class _Engine(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._llm.status()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"treadle_{name}", meaning, getattr(status, name))


class Metrics:
    """Counts errors, sequences and tokens."""

    def __init__(self, llm: LLM) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_Engine(llm))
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

    def counted(self, error: ApiError) -> ApiError:
        self._errors.labels(error.status).inc()
        return error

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
