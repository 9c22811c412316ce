"""What the pool counts, for Prometheus."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from roundhouse.pool.telemetry.timings import Timings

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_RATES = (1, 2, 5, 10, 20, 35, 50, 75, 100, 200, 500)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.timings = Timings()
        registry.register(self.timings)
        self.series = cache(lambda metric, *labels: metric.labels(*labels))  # for what every request counts

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ("model", *labels), "roundhouse", registry=registry)

        def histogram(name: str, meaning: str, *labels: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(name, meaning, ("model", *labels), "roundhouse", registry=registry, buckets=buckets)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "roundhouse", registry=registry)

        self.requests = counter(
            "requests", "Requests that have ended: ok, cancelled, or an error's code.", "version", "outcome"
        )
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.", "version")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens found in the prefix cache.", "version")
        self.completion_tokens = counter("completion_tokens", "Generated tokens.", "version")
        self.drafted_tokens = counter("drafted_tokens", "Tokens that speculative decoding drafted.", "version")
        self.accepted_tokens = counter(
            "accepted_tokens", "Drafted tokens that were right, each of which saved a step.", "version"
        )
        self.loads = counter("loads", "Loads of a worker.", "outcome")
        self.crashes = counter("worker_crashes", "Workers that died or hung.")
        self.retries = counter("retries", "Requests that were sent again, since their node was lost.")
        self.records = counter("records", "Conversations that were to be recorded: kept or dropped.", "outcome")
        self.swaps = counter("swaps", "Changes of a name's version.", "outcome")
        self.queue_seconds = histogram("queue_seconds", "From arrival to a lease.", "version")
        self.request_seconds = histogram(
            "request_seconds", "From arrival to the end of a request that succeeded.", "version"
        )
        self.first_token = histogram("first_token_seconds", "From arrival to the first text.", "version")
        self.token_rate = histogram(
            "tokens_per_second", "A request's speed after its first text.", "version", buckets=_RATES
        )
        self.load_seconds = histogram("load_seconds", "From a worker's start until it serves.")
        self.open = gauge("open_requests", "Requests that are waiting or running.", "model")
        self.waiting = gauge("waiting_requests", "Requests that wait for their model to be in memory.", "model")
        self.workers = gauge("workers", "Workers that serve.", "model")
        self.memory = gauge("model_memory_bytes", "Memory charged for a model's base.", "model", "resource")
        self.reserved = gauge("memory_reserved_bytes", "Memory charged across the home.", "resource")
        self.budget = gauge("memory_budget_bytes", "The memory budget.", "resource")
        self.node_up = gauge("node_up", "Whether a node takes work.", "node")
        self.node_workers = gauge("node_workers", "Workers that serve on a node.", "node", "model")
        self.node_reserved = gauge("node_memory_reserved_bytes", "Memory charged on a node.", "node", "resource")
        self.node_budget = gauge("node_memory_budget_bytes", "A node's memory budget.", "node", "resource")

    def forget(self, model: str, version: str | None = None) -> None:
        """The series of a version that its name no longer keeps, or all of a name's."""
        labels = {"model": model, **({"version": version} if version else {})}
        tokens = (
            self.prompt_tokens,
            self.cached_tokens,
            self.completion_tokens,
            self.drafted_tokens,
            self.accepted_tokens,
        )
        times = (self.queue_seconds, self.request_seconds, self.first_token, self.token_rate)
        of_name = (self.loads, self.crashes, self.retries, self.records, self.swaps, self.load_seconds)
        for each in (self.requests, *tokens, *times, *(() if version else of_name)):
            each.remove_by_labels(labels)
        self.series.cache_clear()
        self.timings.forget(model, version)

    def loaded(self, model: str, seconds: float) -> None:
        self.loads.labels(model, "ok").inc()
        self.load_seconds.labels(model).observe(seconds)
