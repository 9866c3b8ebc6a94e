"""What one coordinator counts, for Prometheus and for the dashboard's charts."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from coordinator.events import CACHE_SOURCES, Finished
from tutti_proto.generation_pb2 import Finish

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_FIRST_TOKEN_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)

        self.requests = self._counter("requests", "Requests that have ended.", "outcome")
        self.prompt_tokens = self._counter(
            "prompt_tokens", "Tokens of answered prompts and inputs."
        )
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens found in a cache.")
        self.cache_sources = self._counter(
            "cache_source_tokens", "Cached prompt tokens, by where they came from.", "source"
        )
        self.transfers = self._counter("cache_transfers", "Fetches from other nodes.", "outcome")
        self.transfer_bytes = self._counter("cache_transfer_bytes", "Bytes relayed for those.")
        self.cache_hits = self._counter("cache_hits", "Replies that reused a cached prefix.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated.")
        self.draft_tokens = self._counter("draft_tokens", "Draft tokens that were checked.")
        self.draft_accepted = self._counter("draft_tokens_accepted", "Draft tokens that were kept.")
        self.failovers = self._counter("failovers", "Requests taken from a worker.", "cause")
        self.loops = self._counter("loops", "Loops that the guard broke.")
        self.malformed = self._counter("malformed_output", "Format errors that parsers repaired.")
        self.call_repairs = self._counter("call_repairs", "Slips in calls that parsers repaired.")

        self.first_token = self._histogram(
            "first_token", "From a request's arrival to its first token.", _FIRST_TOKEN_BUCKETS
        )
        self.per_token = self._histogram(
            "per_token", "A reply's mean time between tokens.", _TOKEN_BUCKETS
        )
        self.queue_wait = self._histogram(
            "queue_wait", "From a request's arrival to its first worker.", _FIRST_TOKEN_BUCKETS
        )

        self.queued = self._gauge("queued_requests", "Requests that wait for a worker.", "model")
        self.running = self._gauge("running_requests", "Requests that a worker has.", "model")
        self.workers = self._gauge("workers", "Workers that take requests.", "model")
        self.nodes = self._gauge("nodes", "Nodes that have joined.")
        self.redis_down = self._gauge("redis_down", "1 while Redis is set and unavailable.")

    def introduce(self, model: str) -> None:
        """Start a model's series at zero, since Prometheus misses a series's first increase."""
        for series in (
            self.prompt_tokens,
            self.cached_tokens,
            self.cache_hits,
            self.transfer_bytes,
            self.generated_tokens,
            self.draft_tokens,
            self.draft_accepted,
            self.loops,
            self.malformed,
            self.call_repairs,
            self.first_token,
            self.per_token,
            self.queue_wait,
        ):
            series.labels(model)
        for cause in ("lost", "stalled", "fault", "drain"):
            self.failovers.labels(model, cause)
        for source in CACHE_SOURCES:
            self.cache_sources.labels(model, source)
        for outcome in ("done", "skipped", "refused", "failed", "cancelled"):
            self.transfers.labels(model, outcome)

    def count_reply(self, model: str, reply: Finished, finish: Finish) -> None:
        usage = reply.usage
        for counter, amount in (
            (self.prompt_tokens, usage.prompt_tokens),
            (self.cached_tokens, usage.cached_tokens),
            (self.cache_hits, int(usage.cached_tokens > 0)),
            (self.draft_tokens, reply.draft_tokens),
            (self.draft_accepted, reply.accepted_draft_tokens),
            (self.loops, finish.loops),
            (self.malformed, finish.malformed),
            (self.call_repairs, finish.call_repairs),
        ):
            if amount:
                counter.labels(model).inc(amount)
        for source, tokens in usage.cache_sources.items():
            if tokens:
                self.cache_sources.labels(model, source).inc(tokens)
        if gaps := max(usage.completion_tokens - 1, 0):
            self.per_token.labels(model).observe(reply.decode_seconds / gaps)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def totals(self) -> dict[str, float]:
        """Counts since the start, over all models. Two readings give a rate or a mean."""
        return {
            "requests": _sum(self.requests, "_total"),
            "prompt_tokens": _sum(self.prompt_tokens, "_total"),
            "cached_tokens": _sum(self.cached_tokens, "_total"),
            "generated_tokens": _sum(self.generated_tokens, "_total"),
            "failovers": _sum(self.failovers, "_total"),
            "first_tokens": _sum(self.first_token, "_count"),
            "first_token_seconds": _sum(self.first_token, "_sum"),
        }

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"tutti_{name}", text, ["model", *labels], registry=self._registry)

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(
            f"tutti_{name}_seconds", text, ["model"], buckets=buckets, registry=self._registry
        )

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"tutti_{name}", text, labels, registry=self._registry)


def _sum(metric: Counter | Histogram, suffix: str) -> float:
    samples = (sample for family in metric.collect() for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name.endswith(suffix))
