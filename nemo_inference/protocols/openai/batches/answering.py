"""Runs a job's requests through the same translation and front end as the routes."""

import logging
from collections.abc import Generator, Iterable
from contextlib import closing
from datetime import datetime
from functools import partial

from nemo_inference.engine.call import Caller
from nemo_inference.errors import EngineStoppedError, InvalidRequestError
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.jobs.feeder import Feeder, JobQuota, PreparedLine
from nemo_inference.protocols.openai import chat, completions
from nemo_inference.protocols.openai.batches.requests import CHAT, RESPONSES, JobRequest, Json, answer
from nemo_inference.protocols.openai.generation import ReplyWriter
from nemo_inference.protocols.openai.responses import translation as responses
from nemo_inference.protocols.openai.responses.schemas import ResponseBody
from nemo_inference.protocols.openai.responses.writer import ResponseWriter
from nemo_inference.protocols.openai.schemas import ChatBody, CompletionBody, NemoChatBody, NemoCompletionBody
from nemo_inference.protocols.validation import from_parsed

log = logging.getLogger(__name__)

_LOGGED_KEYS = 8

Answers = Generator[list[tuple[JobRequest, Json]], None, None]


def answers(frontend: Frontend, caller: Caller, quota: JobQuota, requests: Iterable[JobRequest], seed: int) -> Answers:
    """Yields the requests that have ended, with their responses, a few times a second."""
    prepare = partial(_prepare, frontend, caller, seed, set())
    with closing(Feeder(frontend.engine.buffer, caller, quota, prepare, requests).turns()) as turns:
        for outcomes in turns:
            yield [(request, answer(outcome)) for request, outcome in outcomes]


class OfflineJobs:
    """For a model that has no server. The queries are live and not background ones, so they get full steps."""

    def __init__(self, frontend: Frontend, now: datetime | None = None) -> None:
        """Chat templates see `now`, or else the time at which a call of `answers` began."""
        self._now = now
        self._frontend, buffer = frontend, frontend.engine.buffer
        self._quota = JobQuota(min(buffer.capacity, buffer.background_capacity))

    def answers(self, requests: Iterable[JobRequest], seed: int) -> Answers:
        try:
            yield from answers(self._frontend.at(self._now or datetime.now()), Caller(), self._quota, requests, seed)
        except EngineStoppedError:
            self._frontend.engine.raise_if_failed()
            raise


def _prepare(frontend: Frontend, caller: Caller, job_seed: int, ignored: set[str], line: JobRequest) -> PreparedLine:
    seed = line.seed(job_seed)
    fields = line.body | ({"seed": seed} if line.body.get("seed") is None else {})
    body: ChatBody | CompletionBody | ResponseBody
    if line.url == RESPONSES:
        body = from_parsed(ResponseBody, fields)
    elif line.url == CHAT:
        body = from_parsed(NemoChatBody if frontend.for_nemo_clients else ChatBody, fields)
    else:
        body = from_parsed(NemoCompletionBody if frontend.for_nemo_clients else CompletionBody, fields)
    for option in "stream", "timeout":
        if getattr(body, option):
            raise InvalidRequestError(option, "a line of a job cannot have it")
    parts = [body, *(body.messages if isinstance(body, ChatBody) else ())]
    unknown = {key[:40] for part in parts for key in part.model_extra or ()} - ignored
    if new := sorted(unknown)[: _LOGGED_KEYS - len(ignored)]:
        log.warning("a job ignores the unknown keys %s", new)
        ignored.update(new)
    writer: ReplyWriter | ResponseWriter
    if isinstance(body, ResponseBody):
        request, writer = responses.translate(frontend, body, id_seed=seed)
    elif isinstance(body, ChatBody):
        request, writer = chat.translate(frontend, body, id_seed=seed)  # so every run writes the same choices
    else:
        request, writer = completions.translate(frontend, body)
    generation = frontend.prepare(request, caller, waits_for_room=True)
    return PreparedLine(generation.queries, lambda outputs, hits: writer.whole(generation.result_from(outputs, hits)))
