"""A server under measurement: a load in, a run's figures out."""

import logging
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from itertools import cycle

from pydantic import TypeAdapter, ValidationError

from nemo_inference.bench import limit
from nemo_inference.bench.driver import Driven, drive
from nemo_inference.bench.endpoint import Answer, Endpoint
from nemo_inference.bench.results import Limit, Run, Spread
from nemo_inference.bench.workloads import USUAL_IDS, Load, Request, Workload, arrivals, make_requests
from nemo_inference.description import Description
from nemo_inference.errors import FatalError, StartupError

log = logging.getLogger(__name__)


class Target:
    def __init__(self, name: str, endpoint: Endpoint, models: Sequence[str], with_limit: bool) -> None:
        """Asks the server what it is, and warms it up. A run's requests take the `models` in turn."""
        self.name = name
        match endpoint.get("/v1/models"):
            case {"data": [{"id": str(first), **card}, *_]}:
                self._models = models or [first]
            case _:
                raise StartupError(f"{endpoint.place}/v1/models lists no model")
        self._engine = engine = _description(endpoint) if card.get("owned_by") == "nemo-inference" else None
        self._limited = engine if with_limit else None
        if self._limited and (reason := limit.obstacle(self._limited)):
            log.warning("%s has no share of the limit: %s", name, reason)
            self._limited = None
        top = min(engine.vocab_size, USUAL_IDS.stop) if engine else USUAL_IDS.stop
        self._ids = range(min(USUAL_IDS.start, top // 2), top)
        self._ask = endpoint.complete
        [first_request] = make_requests(Load(Workload.LONG, 1, prompt_tokens=8), self._ids)
        drive(self._ask, [first_request._replace(tokens=4, model=self._models[0])], 1)

    def run(self, load: Load, reuse_prompts: bool, progress: Callable[[], object]) -> Run:
        models = cycle(self._models)
        requests = [it._replace(model=next(models)) for it in make_requests(load, self._ids, reuse_prompts)]
        hardware = limit.measure(self._limited) if self._limited and load.callers else None
        pace = arrivals(load.requests, load.rate, load.seed) if load.rate else load.callers or 1
        answers, seconds, processor_seconds = driven = drive(self._ask, requests, pace, progress)
        output_tokens = sum(answer.output_tokens for answer in answers)
        cached = [answer.cached_tokens for answer in answers if answer.cached_tokens is not None]
        return Run(
            server=self.name,
            model=", ".join(self._models),
            engine=self._engine,
            load=load,
            seconds=seconds,
            driver_processor_seconds=processor_seconds,
            prompt_tokens=sum(answer.prompt_tokens for answer in answers),
            cached_tokens=sum(cached) if cached else None,
            output_tokens=output_tokens,
            output_tokens_per_second=output_tokens / seconds,
            first_token_seconds=Spread.of([answer.first_token for answer in answers]),
            next_token_seconds=Spread.of([(it.latency - it.first_token) / (it.output_tokens - 1) for it in answers]),
            latency_seconds=Spread.of([answer.latency for answer in answers]),
            repeated_share=self._repeated_share(requests, answers) if load.workload == Workload.REPEAT else None,
            limit=_limit(self._limited, hardware, load, driven) if self._limited and hardware else None,
        )

    def _repeated_share(self, requests: Sequence[Request], answers: Sequence[Answer]) -> float:
        """The share of the answers' words that repeat their prompt, in runs of four or more."""
        repeated = count = 0
        for request, answer in zip(requests, answers, strict=True):
            words = answer.text.split()
            blocks = SequenceMatcher(None, str(request.prompt).split(), words, autojunk=False).get_matching_blocks()
            repeated, count = repeated + sum(block.size for block in blocks if block.size >= 4), count + len(words)
        if (share := repeated / max(1, count)) < 0.9:
            log.warning("%s repeats its prompt in only %.0f%% of its words", self.name, 100 * share)
        return share


def _description(endpoint: Endpoint) -> Description | None:
    try:
        return TypeAdapter(Description).validate_python(endpoint.get("/stats").get("engine"))
    except (FatalError, ValidationError):  # as behind a proxy that passes on only /v1
        log.warning("%s/stats does not describe its engine, so it has no share of the limit", endpoint.place)
        return None


def _limit(engine: Description, hardware: limit.Hardware, load: Load, driven: Driven[Answer]) -> Limit:
    lengths = [(answer.prompt_tokens, answer.output_tokens) for answer in driven.answers]
    work = limit.matrix_work(engine, lengths, load.callers or 1, load.shared_tokens)
    seconds = limit.least_seconds(engine, hardware, lengths, load.callers or 1, load.shared_tokens)
    return Limit(
        output_tokens_per_second=sum(output for _, output in lengths) / seconds,
        share=seconds / driven.seconds,
        bytes_per_second=hardware.bytes_per_second,
        multiply_adds_per_second=hardware.multiply_adds_per_second,
        matrix_multiply_adds=sum(work),
        attention_multiply_adds=limit.attention_work(engine, lengths, load.shared_tokens),
    )
