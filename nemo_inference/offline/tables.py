"""CSV and TSV as spreadsheets save them, and Parquet. Each row becomes a line of JSON, with its columns as keys."""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from nemo_inference.jobs.lines import LONGEST_LINE, Line, MalformedError, Problem

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas a spreadsheet that separates by semicolons leaves unquoted
_HEAD_LINES = 30  # among which the header must be
_PARQUET_ROWS = 256


class _Header(NamedTuple):
    cells: list[str]
    separator: str
    end: int  # its last line
    rows_above: int  # that are not blank


def read_csv(file: io.BufferedReader, has_prompt: Callable[[list[str]], bool]) -> Iterator[Line]:
    """The header is the first row that `has_prompt`, or else the first. Blank rows and repeated headers are skipped."""
    csv.field_size_limit(LONGEST_LINE)
    with io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape") as text:
        lines = (line.lstrip("\ufeff") for line in iter(lambda: text.readline(2 * LONGEST_LINE), ""))
        number = 1
        try:
            head = list(islice(lines, _HEAD_LINES))
            if not (header := _find_header(head, has_prompt)):
                return
            names, number = _names(header), header.end + 1
            if header.rows_above:  # it may be a row of data, in which a cell has the name of the prompts' column
                log.warning("line %d is taken for the header, and what is above it is skipped", header.end)
            is_padded = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
            rest = chain(head[header.end :], lines)
            rows = csv.reader(rest, delimiter=header.separator, skipinitialspace=is_padded, strict=True)
            for cells in rows:
                if any(bare := [cell.strip() for cell in cells]) and bare != names:
                    yield Line(number, json.dumps(_row(names, cells, number), ensure_ascii=False))
                number = header.end + rows.line_num + 1
        except csv.Error as error:
            raise _malformed(f"a quote in this row is not closed, or not doubled ({error})", number) from None
        except UnicodeDecodeError as error:
            raise _malformed(f"the file is not valid {error.encoding}") from None


def _find_header(head: list[str], has_prompt: Callable[[list[str]], bool]) -> _Header | None:
    """Of the separators that give such a row, the one that gives it the most columns."""
    rows = [list(_headers(head, separator)) for separator in _NO_SEPARATOR + _SEPARATORS]
    found = [next((row for row in each if has_prompt([it.strip() for it in row.cells])), None) for each in rows]
    choices = [*filter(None, found)] or [each[0] for each in rows if each]
    return max(choices, key=lambda header: len(header.cells), default=None)


def _headers(head: list[str], separator: str) -> Iterator[_Header]:
    rows = csv.reader(head, delimiter=separator)
    filled = (it for it in rows if any(map(str.strip, it)) and not it[0].startswith("sep="))  # Excel's hint
    for above, cells in enumerate(filled):
        yield _Header(cells, separator, rows.line_num, above)


def _names(header: _Header) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    if twice := [name for name, times in Counter(names).items() if name and times > 1]:
        raise _malformed(f"two columns have the name {twice[0]!r:.60}", header.end)
    return names


def _row(names: list[str], cells: list[str], number: int) -> dict[str, str]:
    """A column with no name, such as pandas' index, is named by its number wherever it has a value."""
    if any(map(str.strip, cells[len(names) :])):
        cause = "a cell that holds the separator must be in quotes"
        raise _malformed(f"it has {len(cells)} cells, and the header has {len(names)}; {cause}", number)
    padded = zip(names, cells + [""] * len(names), strict=False)
    return {name or f"column_{n}": cell for n, (name, cell) in enumerate(padded, 1) if name or cell.strip()}


def looks_like_a_table(lines: Iterable[str]) -> bool:
    """Whether the first line is a row of names, and one of them is `prompt` or the next lines have as many cells."""
    head = list(islice(lines, 5))
    for separator in _SEPARATORS:
        with suppress(csv.Error, ValueError):
            names, *rows = csv.reader(head, delimiter=separator)
            are_names = len(names) > 1 and all(re.fullmatch(r"(\w[\w -]{0,39})?", name) for name in names)
            are_alike = bool(rows) and all(len(row) == len(names) for row in rows)
            if (are_names and are_alike) or "prompt" in (name.strip().lower() for name in names):
                return True
    return False


def read_parquet(file: io.BufferedReader) -> Iterator[Line]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise _malformed("reading Parquet needs pyarrow; run `pip install pyarrow`") from None
    number = 1
    with file:
        try:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False):
                for row in batch.to_pylist():
                    yield Line(number, to_json(row, inf_nan_mode="null").decode())
                    number += 1
        except PydanticSerializationError:
            raise _malformed("a column holds binary data, which a result cannot hold; leave it out", number) from None
        except (ArrowException, OSError, ValueError) as error:
            raise _malformed(f"it cannot be read as Parquet: {error}") from None


def _malformed(message: str, line: int | None = None) -> MalformedError:
    return MalformedError(Problem("invalid_table", message, line))
