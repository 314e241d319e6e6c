"""What /metrics shows, in Prometheus's format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from longctx.inference.scheduler import Scheduler

_SECONDS = (0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self.registry = scheduler, CollectorRegistry()
        self.responses = Counter("longctx_responses", "Responses, by HTTP status.", ["status"], registry=self.registry)
        self.first_token = Histogram(
            "longctx_time_to_first_token_seconds",
            "From queueing a prompt to its first new token.",
            buckets=_SECONDS,
            registry=self.registry,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        scheduler, totals, store = self._scheduler, self._scheduler.totals, self._scheduler.prefixes.store
        yield CounterMetricFamily("longctx_prompt_tokens", "Tokens read or restored.", totals.prompt_tokens)
        yield CounterMetricFamily("longctx_cached_tokens", "Tokens restored.", totals.cached_tokens)
        yield CounterMetricFamily("longctx_generated_tokens", "New tokens.", totals.generated_tokens)
        yield CounterMetricFamily("longctx_decoding_steps", "Steps of a batch.", totals.decoding_steps)
        yield CounterMetricFamily("longctx_cancelled_jobs", "Prompts whose client left.", totals.cancelled_jobs)
        yield GaugeMetricFamily("longctx_jobs_running", "Prompts being read or answered.", scheduler.jobs_running)
        yield GaugeMetricFamily("longctx_jobs_waiting", "Prompts that wait for a place.", scheduler.jobs_waiting)
        yield GaugeMetricFamily("longctx_cache_memory_bytes", "The prefix cache in memory.", store.memory_bytes)
        yield GaugeMetricFamily("longctx_cache_disk_bytes", "The prefix cache on disk.", store.disk_bytes)
