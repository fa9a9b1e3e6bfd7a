"""A rank's life under `nemo-inference generate`. No torch until the input and output are known to be good."""

import logging
import signal
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from nemo_inference.offline.output import Output, Start
from nemo_inference.offline.progress import Progress
from nemo_inference.offline.prompts import check_defaults, to_line, with_defaults
from nemo_inference.offline.source import Source
from nemo_inference.offline.task import Task
from nemo_inference.server.openai.requests import new_seed, result
from nemo_inference.server.startup import quick_start
from nemo_inference.settings import Settings

if TYPE_CHECKING:
    from nemo_inference.offline.session import Session

log = logging.getLogger(__name__)

_LOGGED_FAILURES = 10


def follow(settings: Settings) -> None:
    with quick_start():
        from nemo_inference.server.serving import load

        _, runner = load(settings)
    runner.follow()


def lead(settings: Settings, task: Task) -> int:
    """Returns how many lines have failed."""
    check_defaults(task.fields, task.chat)
    if task.prompts:
        source = Source.of_arguments(task.prompts, task.format, task.chat)
    else:
        source = Source.of_file(task.input, task.format, task.chat)
    options = {"--chat": task.chat, "--seed": task.seed, "--served-model-name": settings.served_model_name}
    with closing(Output(task.output, {**options, **task.fields, "the input": source.digest})) as output:
        log.info("loading %s", settings.model)
        with quick_start():
            from nemo_inference.offline.session import Session
            from nemo_inference.server.serving import load
            from nemo_inference.server.tenure import exit_in_a_step

            session = Session(settings, *load(settings))
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            seed = new_seed() if task.seed is None else task.seed
            start = output.begin(session.provenance(), session.service.name, seed)
            log.info("%d of %d lines are done already; the seed is %d", output.totals.lines, source.total, start.seed)
            if not output.is_finished:
                _generate(session, source, output, task.fields, start)
            output.finish()
        finally:
            if not session.close():
                exit_in_a_step(1)
        return output.totals.failed


def _generate(session: "Session", source: Source, output: Output, fields: Mapping[str, Any], start: Start) -> None:
    requests = (with_defaults(request, fields) for request in source if request.position not in output.ledger)
    turns, failures = session.answers(requests, start.seed, start.name), 0
    with closing(turns), closing(Progress(source.total, output.totals)) as progress:
        for ended in turns:
            with progress.aside():
                output.add([result(request, response, to_line(request, response)) for request, response in ended])
                for request, response in ended:
                    if (error := response["body"].get("error")) and (failures := failures + 1) <= _LOGGED_FAILURES:
                        log.warning("the request at index %d failed: %s", request.position, error["message"])
            progress.show(output.totals)
