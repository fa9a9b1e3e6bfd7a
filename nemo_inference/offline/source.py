"""The command's input: read once and checked, and then kept in a temporary file, where it cannot change. No torch."""

import hashlib
import io
import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, islice

from pydantic_core import from_json, to_json

from nemo_inference.errors import InvalidRequestError, StartupError
from nemo_inference.jobs.disk import storage_errors
from nemo_inference.jobs.lines import MOST_PROBLEMS, Line, Problem, read_lines, survey, utf8
from nemo_inference.offline import arrays, tables
from nemo_inference.offline.columns import Columns, UnclearPromptError, split
from nemo_inference.offline.prompts import check_fields, to_request, with_defaults
from nemo_inference.offline.task import InputFormat, OutputFormat, Task
from nemo_inference.protocols.openai.batches.requests import RESPONSES, JobRequest, Json, json_value

log = logging.getLogger(__name__)

_SHOWN_PROBLEMS = 10
_TABLES = InputFormat.CSV, InputFormat.TSV, InputFormat.PARQUET
_ENDINGS = {f".{it}": it for it in (*_TABLES, InputFormat.JSONL, InputFormat.JSON)}
_ENDINGS |= {".txt": InputFormat.TEXT, ".ndjson": InputFormat.JSONL}
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Source:
    """Its `digest` is of the requests, so saving the file in another way does not change it."""

    def __init__(self, task: Task) -> None:
        self._task, self._positions, self._hash = task, count(), hashlib.sha256()
        self._name = "the prompts" if task.prompts else str(task.input or "standard input")
        self._format, self._unit = task.format, "line"
        self._refused, self._refusals = 0, list[Problem]()  # of fields, which fail only their own lines
        self.has_ids = False
        with storage_errors(f"cannot read {self._name}"):
            lines = self._arguments() if task.prompts else self._lines()
        with storage_errors(f"cannot copy {self._name} to the temporary folder"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                self.total, problems = survey(lines, self._take)
            except UnclearPromptError as error:
                raise StartupError(f"{self._name}: {error}") from None
            self._file.flush()
        self.digest = self._hash.hexdigest()
        self._report(problems)

    def __iter__(self) -> Iterator[tuple[JobRequest, Json]]:
        """Each request, with the task's defaults, and the values that pass through to its result."""
        self._file.seek(0)
        for line in self._file:
            request, passed = split(JobRequest(*from_json(line)))
            yield with_defaults(request, self._task.fields), passed

    def _arguments(self) -> Iterable[Line]:
        if self._format in _TABLES:
            raise StartupError(f"--format {self._format} is for a file, and the prompts are arguments")
        self._settle(InputFormat.TEXT if self._format is InputFormat.AUTO else self._format, "number")
        return [Line(*it) for it in enumerate(self._task.prompts, 1)]

    def _lines(self) -> Iterable[Line]:
        file, format = _open(self._task), self._format
        if (start := file.peek(4)[:4]) in _WORKBOOKS:
            raise StartupError(f"{self._name}: it is a workbook or an archive; save the sheet as CSV UTF-8")
        if format is InputFormat.AUTO and self._task.input:
            format = _ENDINGS.get(self._task.input.suffix.lower(), format)
        if format is InputFormat.PARQUET or (format is InputFormat.AUTO and start == b"PAR1"):
            self._settle(InputFormat.PARQUET, "row")
            return tables.read_parquet(file)
        if format not in (InputFormat.TEXT, *_TABLES) and arrays.is_array(file):
            self._settle(InputFormat.JSON, "item")
            return arrays.read_array(file)
        if format is InputFormat.AUTO and self._task.prompt_column and b"{" not in start:
            format = InputFormat.CSV
        self._settle(InputFormat.JSONL if format is InputFormat.JSON else format, "line")
        if format in _TABLES:
            return tables.read_csv(file, self.columns.has_prompt)
        return self._guessing(read_lines(file)) if format is InputFormat.AUTO else read_lines(file)

    def _settle(self, format: InputFormat, unit: str) -> None:
        task, self._format, self._unit = self._task, format, unit
        if task.prompt_column and format is InputFormat.TEXT:
            raise StartupError(f"--prompt-column: {self._name} would be read as text, with no columns; give --format")
        is_table = format in _TABLES
        self.columns = Columns(
            task.prompt_column, task.pass_through, is_table, is_table and format is not InputFormat.PARQUET
        )

    def _guessing(self, lines: Iterator[Line]) -> Iterator[Line]:
        """Chooses between text and JSON Lines by the first line."""
        if head := list(islice(lines, 5)):
            self._format = InputFormat.JSONL if _is_json(head[0]) else InputFormat.TEXT
        if self._format is InputFormat.TEXT and tables.looks_like_a_table(line.text for line in head):
            log.warning("%s looks like a table, but each whole line is a prompt; give --format csv or text", self._name)
        yield from chain(head, lines)

    def _take(self, line: Line) -> str | None:
        value = utf8(line).decode() if self._format is InputFormat.TEXT else json_value(line)
        if isinstance(value, dict):
            value = self.columns.rename(value)
        elif self._task.prompt_column:
            raise InvalidRequestError(None, "--prompt-column is given, so it must be an object")
        request = to_request(next(self._positions), value, self._task.chat)
        if request.url == RESPONSES and self._task.output_format is OutputFormat.CSV:
            raise InvalidRequestError("url", f"a result of {RESPONSES} cannot be written as CSV")
        try:
            check_fields(with_defaults(split(request)[0], self._task.fields))
        except InvalidRequestError as error:
            if self._format in _TABLES:
                raise
            self._refused += 1
            self._refusals += [Problem("", str(error), line.number)] * (self._refused <= MOST_PROBLEMS)
        self._file.write(data := to_json(request) + b"\n")  # before `split`, because the digest is a stored format
        self._hash.update(data)
        self.has_ids |= request.custom_id is not None
        return request.custom_id

    def _report(self, problems: list[Problem]) -> None:
        if problems or self._refused == self.total:
            said = self._said(problems or self._refusals)
            is_guess = self._task.format is InputFormat.AUTO and self._format is InputFormat.JSONL
            if is_guess and any(it.code == "invalid_json_line" for it in problems):
                said.append("JSON must be one array of prompts, or have one whole prompt on each line")
                said.append("if each line is a prompt as it stands, give --format text")
            if self._format in _TABLES and any(it.param and it.param != "custom_id" for it in problems):
                said.append("if a column has a request field's name by chance, give it to --pass-through")
            raise StartupError("\n".join(said))
        self.columns.report()
        if self._refused:
            log.warning("%d of the requests will fail. The first: %s", self._refused, self._said(self._refusals)[0])

    def _said(self, problems: list[Problem]) -> list[str]:
        said = [f"{self._name}{f', {self._unit} {it.line}' if it.line else ''}: {it.message}" for it in problems]
        if (more := len(said) - _SHOWN_PROBLEMS) > 0:
            said[_SHOWN_PROBLEMS:] = [f"and {'at least ' * (len(said) >= MOST_PROBLEMS)}{more} more"]
        return said


def _open(task: Task) -> io.BufferedReader:
    """Standard input or a pipe is copied first, because telling the formats apart means going back."""
    file = open(task.input or 0, "rb", closefd=bool(task.input))  # noqa: SIM115
    if task.input and file.seekable():
        return file
    with file:
        shutil.copyfileobj(file, copy := tempfile.TemporaryFile())  # noqa: SIM115
    copy.seek(0)
    return io.BufferedReader(copy.detach())


def _is_json(line: Line) -> bool:
    """An object counts even if it is broken, so that the damage is reported."""
    with suppress(ValueError):
        return line.text.lstrip().startswith("{") or isinstance(from_json(line.text.encode()), str | list)
    return False
