"""Runs requests on a model that has no server."""

from collections.abc import Iterable

from nemo_inference.engine.call import Caller
from nemo_inference.errors import EngineStoppedError
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.jobs.quota import JobQuota
from nemo_inference.protocols.openai.batches.answering import Answers, answers
from nemo_inference.protocols.openai.batches.requests import JobRequest


class OfflineJobs:
    """Their queries are live and not background ones, so that they get full steps."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, buffer = frontend, frontend.engine.buffer
        self._quota = JobQuota(min(buffer.capacity, buffer.background_capacity))

    def answers(self, requests: Iterable[JobRequest], seed: int) -> Answers:
        try:
            yield from answers(self._frontend, Caller(), self._quota, requests, seed)
        except EngineStoppedError:
            self._frontend.engine.raise_if_failed()
            raise
