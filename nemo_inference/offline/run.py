"""What each rank does in `nemo-inference generate`. No torch until the input and output are known to be good."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from nemo_inference.frontend.startup import quick_start
from nemo_inference.jobs.ledger import Result
from nemo_inference.offline.output import OutputFile
from nemo_inference.offline.progress import Progress
from nemo_inference.offline.prompts import check_defaults
from nemo_inference.offline.results import CsvWriter, JsonWriter
from nemo_inference.offline.source import Source
from nemo_inference.offline.task import OutputFormat, Task
from nemo_inference.protocols.openai.batches.requests import JobRequest, Json, new_seed, totals_of
from nemo_inference.settings import Settings

if TYPE_CHECKING:
    from nemo_inference.protocols.openai.batches.answering import OfflineJobs

log = logging.getLogger(__name__)

_LOGGED_FAILURES = 10


def follow(settings: Settings) -> None:
    with quick_start():
        from nemo_inference.frontend.model import LoadedModel

        model = LoadedModel(settings)
    model.runner.follow()


def lead(settings: Settings, task: Task) -> int:
    """Returns how many lines have failed."""
    check_defaults(task.fields, task.chat)
    source = Source(task)
    options = {"--chat": task.chat, "--seed": task.seed, "--served-model-name": settings.served_model_name}
    options["--separate-reasoning"] = settings.separate_reasoning or None  # as files that lack the key have it
    options["--output-format"] = None if task.output_format is OutputFormat.JSONL else task.output_format
    with closing(OutputFile(task.output, {**options, **task.fields, "the input": source.digest})) as output:
        log.info("loading %s", settings.model)
        with quick_start():
            from nemo_inference.frontend.model import LoadedModel, exit_in_a_step
            from nemo_inference.protocols.openai.batches.answering import OfflineJobs

            frontend = (model := LoadedModel(settings)).start()
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            seed = new_seed() if task.seed is None else task.seed
            start = output.begin(model.fingerprint(), frontend.name, seed)
            log.info("%d of %d lines are done already; the seed is %d", output.totals.lines, source.total, start.seed)
            if not output.is_finished:
                jobs = OfflineJobs(replace(frontend, name=start.name), output.date())
                _generate(jobs, source, output, _writer(task, source), start.seed)
            output.finish()
        finally:
            if not model.stop():
                exit_in_a_step(1)
        return output.totals.failed


def _writer(task: Task, source: Source) -> CsvWriter | JsonWriter:
    if task.output_format is OutputFormat.CSV:
        return CsvWriter(source.columns.passed, source.has_ids, bool(task.output))
    return JsonWriter(source.columns.passed)


def _generate(
    jobs: "OfflineJobs", source: Source, output: OutputFile, writer: CsvWriter | JsonWriter, seed: int
) -> None:
    passing: dict[int, Json] = {}  # for the requests that are running

    def requests() -> Iterator[JobRequest]:
        for request, passed in source:
            if request.position not in output.ledger:
                passing[request.position] = passed
                yield request

    def written(request: JobRequest, response: Json) -> Result:
        line = writer.line(request, response, passing.pop(request.position))
        return Result(request.position, line, totals_of(request, response))

    turns, failures = jobs.answers(requests(), seed), 0
    with closing(turns), closing(Progress(source.total, output.totals)) as progress:
        for ended in turns:
            with progress.aside():
                output.add([written(request, response) for request, response in ended])
                for request, response in ended:
                    if (error := response["body"].get("error")) and (failures := failures + 1) <= _LOGGED_FAILURES:
                        log.warning("the request at index %d failed: %s", request.position, error["message"])
            progress.show(output.totals)
