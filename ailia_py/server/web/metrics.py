"""What `/metrics` shows. It is counted once a request, never once a token."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..dispatcher import Dispatcher
from ..job import Job

__all__ = ["Metrics"]

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "ailia_requests", "Completion requests.", ["path", "status"], registry=registry
        )
        self._tokens = Counter(
            "ailia_tokens", "Prompt, cached and completion tokens.", ["kind"], registry=registry
        )
        self._first_token = Histogram(
            "ailia_first_token_seconds", "From arrival.", buckets=_SECONDS, registry=registry
        )
        self._duration = Histogram(
            "ailia_request_seconds", "Of accepted requests.", buckets=_SECONDS, registry=registry
        )
        gauges = {
            "ailia_slots": ("Replies that can run at once.", lambda: dispatcher.engine.parallel),
            "ailia_slots_busy": ("Replies running.", lambda: len(dispatcher.engine.running)),
            "ailia_cache_budget_bytes": (
                "Of the KV cache.",
                lambda: dispatcher.engine.cache_memory,
            ),
            "ailia_cache_bytes": ("Held by the KV cache.", lambda: dispatcher.engine.cache_used),
            "ailia_requests_waiting": (
                "Requests that wait for a slot.",
                lambda: sum(not (job.running or job.done) for job in dispatcher.jobs),
            ),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(name, meaning, registry=registry).set_function(read)

    def record(self, path: str, status: int, job: Job | None, start: float, end: float) -> None:
        """Count a request to `path` that was open from `start` to `end`, by `time.monotonic`.

        `status` is its HTTP status, and `job` is None if it was refused.
        """
        self._requests.labels(path, status).inc()
        if job is None:
            return
        usage = job.usage()
        self._tokens.labels("prompt").inc(usage["prompt_tokens"])
        self._tokens.labels("cached").inc(usage["prompt_tokens_details"]["cached_tokens"])
        self._tokens.labels("completion").inc(usage["completion_tokens"])
        self._duration.observe(end - start)
        if job.first_token_time is not None:
            self._first_token.observe(job.first_token_time - start)
