"""A job's input, read a line at a time as editors save it, and checked as a whole before any is run."""

import hashlib
import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import count
from typing import NamedTuple

from nemo_inference.errors import InvalidRequestError
from nemo_inference.jobs.disk import Database, Format

LONGEST_LINE = 32 << 20  # characters
MOST_PROBLEMS = 100

_SEEN = Format(1, [["CREATE TABLE seen (digest BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID"]])


class Line(NamedTuple):
    number: int  # as an editor counts
    text: str


class Problem(NamedTuple):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class MalformedError(Exception):
    """A line is not a valid request. The argument is its `Problem`."""


def read_lines(file: io.BufferedReader) -> Iterator[Line]:
    """Skips blank lines. Bytes that are not UTF-8 become surrogates, so that the other lines can be read."""
    with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape") as text:
        for number in count(1):
            try:
                line = text.readline(LONGEST_LINE + 1)
            except UnicodeDecodeError as error:
                raise MalformedError(Problem("invalid_encoding", f"the file is not valid {error.encoding}")) from None
            if not line:
                return
            if len(line := line.removesuffix("\n")) > LONGEST_LINE:
                raise MalformedError(Problem("line_too_long", f"it has more than {LONGEST_LINE} characters", number))
            if (line := line.lstrip("\ufeff")).strip():  # files that were joined keep each one's byte order mark
                yield Line(number, line)


def utf8(line: Line) -> bytes:
    try:
        return line.text.encode()
    except UnicodeEncodeError:
        raise MalformedError(Problem("invalid_encoding", "it is not UTF-8; save the file as UTF-8")) from None


def survey(lines: Iterable[Line], custom_id: Callable[[Line], str | None]) -> tuple[int, list[Problem]]:
    """How many lines there are, and their first problems. `custom_id` reads one, and raises if it is malformed."""
    total, problems = 0, list[Problem]()
    with closing(Database(None, _SEEN)) as seen, seen.transaction():  # on disk, however many there are
        try:
            for line in lines:
                total += 1
                if problem := _check(line, custom_id, seen):
                    problems.append(problem._replace(line=line.number))
                if len(problems) == MOST_PROBLEMS:
                    break
        except MalformedError as error:
            problems.append(error.args[0])
    return total, problems if total or problems else [Problem("empty_file", "it holds no request")]


def _check(line: Line, custom_id: Callable[[Line], str | None], seen: Database) -> Problem | None:
    try:
        id = custom_id(line)
    except MalformedError as error:
        problem: Problem = error.args[0]
        return problem
    except InvalidRequestError as error:
        return Problem("invalid_request", str(error), param=error.field)
    if id is None:
        return None
    digest = hashlib.blake2b(id.encode(), digest_size=16).digest()
    if first := seen.query("SELECT line FROM seen WHERE digest = ?", digest):
        return Problem("duplicate_custom_id", f"custom_id: line {first[0][0]} has {id[:80]!r} too", param="custom_id")
    seen.query("INSERT INTO seen VALUES (?, ?)", digest, line.number)
    return None
