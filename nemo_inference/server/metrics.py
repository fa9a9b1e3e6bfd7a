"""The engine's and the routes' numbers: for Prometheus, at a glance, and as a line in the log."""

import logging
import time
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from nemo_inference.engine.counts import Counts, Histogram
from nemo_inference.engine.loop import Engine
from nemo_inference.server.context import RequestContext

log = logging.getLogger(__name__)

_PREFIX = "nemo_inference_"

# Where vLLM has the same number, the name is its name.
_HELP = {
    "num_requests_running": "Sequences in the batch.",
    "num_requests_waiting": "Sequences accepted, and not in the batch.",
    "num_requests_encoding_images": "Requests whose images are being encoded, or wait to be.",
    "kv_cache_usage_perc": "The share of the KV cache that is held, from 0 to 1.",
    "num_replicas_serving": "Replicas that are in service.",
    "prompt_tokens_total": "Tokens in the prompts of sequences that have started.",
    "generation_tokens_total": "Tokens generated.",
    "prefix_cache_hits_total": "Tokens of prompts that came from the prefix cache.",
    "spec_decode_num_draft_tokens_total": "Draft tokens proposed by speculative decoding.",
    "spec_decode_num_accepted_tokens_total": "Draft tokens that were accepted.",
    "num_preemptions_total": "Times that a sequence gave up its cache, to be computed again.",
    "retries_total": "Times that a sequence was tried again, after a step failed or its replica was lost.",
    "stale_outputs_total": "Outputs dropped because their query had ended.",
    "batch_size": "Sequences in a step.",
    "batch_window_seconds": "From the first arrival at an idle engine to its step.",
    "request_queue_time_seconds": "From a sequence's arrival to its first step.",
    "time_to_first_token_seconds": "From a sequence's arrival to its first token.",
    "inter_token_latency_seconds": "From one of a sequence's tokens to the next.",
    "e2e_request_latency_seconds": "From a sequence's arrival to its last token.",
}


def read(counts: Counts) -> dict[str, Any]:
    return {
        "num_requests_running": counts.running,
        "num_requests_waiting": max(0, counts.queries - counts.running),
        "num_requests_encoding_images": counts.encoding,
        "kv_cache_usage_perc": counts.cache_use / max(1, counts.replicas),
        "num_replicas_serving": counts.replicas,
        "prompt_tokens_total": counts.prompt_tokens,
        "generation_tokens_total": counts.new_tokens,
        "prefix_cache_hits_total": counts.cached_tokens,
        "spec_decode_num_draft_tokens_total": counts.drafts,
        "spec_decode_num_accepted_tokens_total": counts.accepted_drafts,
        "num_preemptions_total": counts.preemptions,
        "retries_total": counts.retries,
        "stale_outputs_total": counts.stale_outputs,
        "batch_size": counts.batch_size,
        "batch_window_seconds": counts.window,
        "request_queue_time_seconds": counts.queue,
        "time_to_first_token_seconds": counts.first_token,
        "inter_token_latency_seconds": counts.between_tokens,
        "e2e_request_latency_seconds": counts.whole_query,
    }


class Metrics(Collector):
    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine, self._model_name = engine, model_name
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(_PREFIX[:-1], registry=self._registry)

    def count(self, context: RequestContext) -> None:
        self._engine.buffer.count_reply(context.route, context.status, None if context.call else context.code)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def glance(self) -> dict[str, Any]:
        counts = self._engine.counts()
        values = {name: _summary(it) if isinstance(it, Histogram) else it for name, it in read(counts).items()}
        return values | {"http_requests_total": sum(counts.replies.values()), "refusals_total": _refusals(counts)}

    def collect(self) -> Iterator[Metric]:
        for family in self._families():
            for sample in family.samples:
                sample.labels["model_name"] = self._model_name
            yield family

    def _families(self) -> Iterator[Metric]:
        counts = self._engine.counts()
        for name, value in read(counts).items():
            if isinstance(value, Histogram):
                buckets = zip(
                    [*(f"{bound:g}" for bound in value.bounds), "+Inf"], accumulate(value.counts), strict=True
                )
                yield HistogramMetricFamily(_PREFIX + name, _HELP[name], list(buckets), value.sum)
            else:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                yield kind(_PREFIX + name, _HELP[name], value)
        replies = CounterMetricFamily(_PREFIX + "http_requests", "Requests answered.", labels=["route", "status"])
        refusals = CounterMetricFamily(_PREFIX + "refusals", "Requests that never joined the queue.", labels=["code"])
        for (route, status), count in counts.replies.items():
            replies.add_metric([route, str(status)], count)
        for code, count in _refusals(counts).items():
            refusals.add_metric([code], count)
        yield from (replies, refusals)


def _refusals(counts: Counts) -> dict[str, int]:
    return {"queue_full": 0} | counts.refusals


def _summary(histogram: Histogram) -> dict[str, float | None]:
    count = sum(histogram.counts)
    return {"count": count, "mean": histogram.sum / count if count else None}


class Throughput:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._last = time.monotonic(), read(engine.counts())

    def log(self) -> None:
        """Logs the rates since the last call, unless the server is idle."""
        (then, old), (now, new) = self._last, (time.monotonic(), read(self._engine.counts()))
        self._last = now, new
        rates = [(new[name] - old[name]) / (now - then) for name in ("prompt_tokens_total", "generation_tokens_total")]
        load = new["num_requests_running"], new["num_requests_waiting"], 100 * new["kv_cache_usage_perc"]
        if any([*rates, *load]):
            log.info("%.1f tokens/s in, %.1f out; %d running, %d waiting; cache %.0f%% full", *rates, *load)
