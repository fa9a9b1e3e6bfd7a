"""The command's input: read once and checked, and then kept in a temporary file, where it cannot change. No torch."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from pydantic_core import from_json, to_json

from nemo_inference.errors import StartupError
from nemo_inference.jobs.disk import storage_errors
from nemo_inference.jobs.lines import MOST_PROBLEMS, Line, read_lines, survey, utf8
from nemo_inference.offline.prompts import to_request
from nemo_inference.offline.task import InputFormat
from nemo_inference.protocols.openai.batches.requests import JobRequest, json_value

_SHOWN_PROBLEMS = 10


_ENDINGS = {".txt": InputFormat.TEXT} | dict.fromkeys([".jsonl", ".ndjson", ".json"], InputFormat.JSONL)


class Source:
    """Its `digest` is of the requests, so saving the file in another way does not change it."""

    def __init__(self, name: str, lines: Iterable[Line], format: InputFormat, chat: bool, unit: str = "line") -> None:
        self._format, self._chat, self._positions, self._hash = format, chat, count(), hashlib.sha256()
        with storage_errors(f"cannot copy {name} to the temporary folder"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self.total, problems = survey(lines, self._take)
            self._file.flush()
        self.digest = self._hash.hexdigest()
        if problems:
            said = [
                f"{name}, {unit} {it.line}: {it.message}" if it.line else f"{name}: {it.message}" for it in problems
            ]
            if (more := len(said) - _SHOWN_PROBLEMS) > 0:
                said[_SHOWN_PROBLEMS:] = [f"and {'at least ' * (len(said) >= MOST_PROBLEMS)}{more} more"]
            if format is InputFormat.AUTO and any(it.code == "invalid_json_line" for it in problems):
                said.append("if each line is a prompt as it stands, give --format text")
            raise StartupError("\n".join(said))

    @classmethod
    def of_arguments(cls, prompts: Sequence[str], format: InputFormat, chat: bool) -> "Source":
        lines = (Line(*it) for it in enumerate(prompts, 1))
        return cls("the prompts", lines, InputFormat.TEXT if format is InputFormat.AUTO else format, chat, "number")

    @classmethod
    def of_file(cls, path: Path | None, format: InputFormat, chat: bool) -> "Source":
        """With no path, reads standard input."""
        name = str(path or "standard input")
        if path and format is InputFormat.AUTO:
            if path.suffix.lower() in (".csv", ".tsv"):
                raise StartupError(f"{name}: columns are not read; use JSON Lines, or --format text for whole lines")
            format = _ENDINGS.get(path.suffix.lower(), format)
        with storage_errors(f"cannot read {name}"):
            file = open(path or 0, "rb", closefd=bool(path))  # noqa: SIM115
        return cls(name, read_lines(file), format, chat)

    def __iter__(self) -> Iterator[JobRequest]:
        self._file.seek(0)
        return (JobRequest(*from_json(line)) for line in self._file)

    def _take(self, line: Line) -> str | None:
        if self._format is InputFormat.AUTO:
            self._format = InputFormat.JSONL if _is_json(line) else InputFormat.TEXT
        value = json_value(line) if self._format is InputFormat.JSONL else utf8(line).decode()
        request = to_request(next(self._positions), value, self._chat)
        self._file.write(data := to_json(request) + b"\n")
        self._hash.update(data)
        return request.custom_id


def _is_json(line: Line) -> bool:
    """An object counts even if it is broken, so that the damage is reported."""
    with suppress(ValueError):
        return line.text.lstrip().startswith("{") or isinstance(from_json(line.text.encode()), str | list)
    return False
