"""Takes one batch from its stored status to its end: validates it, generates, and writes its output files."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from itertools import islice
from typing import TypeVar

from nemo_inference.engine.call import Caller
from nemo_inference.errors import DiskFullError, EngineStoppedError
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.jobs.disk import storage_errors
from nemo_inference.jobs.feeder import JobQuota
from nemo_inference.jobs.ledger import Ledger, Totals
from nemo_inference.jobs.lines import Line, MalformedError, Problem, read_lines, survey
from nemo_inference.jobs.state import Json, State, Unfinished
from nemo_inference.protocols.openai.batches.answering import answers
from nemo_inference.protocols.openai.batches.requests import JobRequest, batch_line, from_batch_line, json_value, result

log = logging.getLogger(__name__)

UNFINISHED = "validating", "in_progress", "finalizing", "cancelling"

_CANCELLED = {"code": "batch_cancelled", "message": "the batch was cancelled before this line was answered"}
_NO_ERROR_FILE = Problem("disk_full", "the disk had no room for the error file, so the batch has only its answers")
_NO_FILES = Problem("disk_full", "the disk had no room for the cancelled batch's files, so its answers were discarded")
_CANCELLED_AT_ONCE = 4096  # lines in a transaction

T = TypeVar("T")


def listing(problems: Iterable[Problem]) -> Json:
    return {"object": "list", "data": [problem._asdict() for problem in problems]}


class BatchWorker:
    """Each stage can be repeated, so the process may end at any point."""

    def __init__(
        self, state: State, frontend: Frontend, stored: Unfinished, batch: Json, on_progress: Callable[[], object]
    ) -> None:
        self._on_progress = on_progress
        self._state, self._frontend, self._stored, self._batch = state, frontend, stored, batch
        self._input = state.path(batch["input_file_id"])

    def complete(self, caller: Caller, quota: JobQuota) -> None:
        with storage_errors():
            if not self._input.exists():
                self._fail([Problem("missing_file", "the input file is gone from the server's state folder")])
            if self._status == "validating":
                self._validate()
            if self._status == "cancelling" and not self._batch["in_progress_at"]:
                self._change(["cancelling"], {"status": "cancelled"})
            if self._status in UNFINISHED:
                try:
                    self._answer(caller, quota)
                except DiskFullError:
                    if self._status != "cancelling":
                        raise
                    self._cancel_on_a_full_disk()
        counts = self._batch["request_counts"]
        log.info(
            "%s is %s: %d answered, %d failed", self._stored.id, self._status, counts["completed"], counts["failed"]
        )

    @property
    def _status(self) -> str:
        return str(self._batch["status"])

    def _change(self, statuses: Iterable[str], changes: Json, files: Iterable[Json] = ()) -> None:
        self._batch = self._state.change_batch(self._stored.id, list(statuses), changes, list(files))

    def _fail(self, problems: list[Problem]) -> None:
        self._change(UNFINISHED, {"status": "failed", "errors": listing(problems)})

    def _answer(self, caller: Caller, quota: JobQuota) -> None:
        with storage_errors(), closing(Ledger(self._state.ledger_path(self._stored.id))) as ledger:
            if self._status == "in_progress":
                self._generate(ledger, caller, quota)
            if self._status == "cancelling":
                self._cancel_the_rest(ledger)
            self._write_files(ledger, ledger.in_order())

    def _cancel_on_a_full_disk(self) -> None:
        """Cancelling is the only way to free a batch's ledger and input, so it ends with what there is room for."""
        path = self._state.ledger_path(self._stored.id)
        with suppress(DiskFullError), storage_errors(), closing(Ledger(path)) as ledger:
            self._write_files(ledger, ledger.answered(), {"errors": listing([_NO_ERROR_FILE])})
            return
        path.unlink(missing_ok=True)
        self._change(UNFINISHED, {"status": "cancelled", "errors": listing([_NO_FILES])})

    def _validate(self) -> None:
        def custom_id(line: Line) -> str | None:
            request = from_batch_line(0, json_value(line))
            if request.url != (endpoint := self._batch["endpoint"]):
                raise MalformedError(Problem("mismatched_url", f"url: the batch is for {endpoint}", param="url"))
            return request.custom_id

        total, problems = survey(self._lines(), custom_id)
        if problems:
            self._fail(problems)
        else:
            self._change(["validating"], {"status": "in_progress", **_counts(total, Totals())})

    def _generate(self, ledger: Ledger, caller: Caller, quota: JobQuota) -> None:
        frontend = self._frontend.at(ledger.date(datetime.fromtimestamp(self._batch["created_at"])))
        with closing(answers(frontend, caller, quota, self._unanswered(ledger), self._batch["seed"])) as turns:
            for ended in turns:
                if ended:
                    ledger.add([result(request, it, batch_line(request, it)) for request, it in ended])
                    self._change(UNFINISHED, self._counts(ledger))
                    self._on_progress()
                else:
                    self._batch = self._state.get("batches", self._stored.owner, self._stored.id)
                if self._status == "cancelling":
                    return
        self._change(["in_progress"], {"status": "finalizing", **self._counts(ledger)})

    def _cancel_the_rest(self, ledger: Ledger) -> None:
        rest = (result(request, None, batch_line(request, None, _CANCELLED)) for request in self._unanswered(ledger))
        while results := list(islice(rest, _CANCELLED_AT_ONCE)):
            ledger.add(results)

    def _write_files(self, ledger: Ledger, lines: Iterable[tuple[bool, bytes]], more: Json | None = None) -> None:
        changes = {"status": "cancelled" if self._status == "cancelling" else "completed", **self._counts(ledger)}
        with ExitStack() as stack:
            drafts, files = [stack.enter_context(self._state.draft()) for _ in range(2)], []
            for failed, line in self._while_serving(lines):
                drafts[failed].file.write(line)
            for kind, draft in zip(("output", "error"), drafts, strict=True):
                if draft.file.tell():
                    name = f"{self._stored.id}_{kind}.jsonl"
                    files.append(self._state.seal(draft, name, "batch_output", self._stored.output_seconds))
                    changes[f"{kind}_file_id"] = draft.id
            self._change(UNFINISHED, changes | (more or {}), files)

    def _counts(self, ledger: Ledger) -> Json:
        return _counts(self._batch["request_counts"]["total"], ledger.totals)

    def _unanswered(self, ledger: Ledger) -> Iterator[JobRequest]:
        for position, line in enumerate(self._lines()):
            if position not in ledger:
                yield from_batch_line(position, json_value(line))

    def _lines(self) -> Iterator[Line]:
        return self._while_serving(read_lines(self._input.open("rb")))

    def _while_serving(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if not self._frontend.engine.healthy:
                raise EngineStoppedError("the server is shutting down")
            yield item


def _counts(total: int, totals: Totals) -> Json:
    return {
        "request_counts": {"total": total, "completed": totals.completed, "failed": totals.failed},
        "usage": {
            "input_tokens": totals.input_tokens,
            "input_tokens_details": {"cached_tokens": totals.cached_tokens},
            "output_tokens": totals.output_tokens,
            "output_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
            "total_tokens": totals.input_tokens + totals.output_tokens,
        },
    }
