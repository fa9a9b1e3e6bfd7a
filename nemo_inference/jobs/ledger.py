"""One job's results so far. They come in any order, each line's is kept once, and they are read in input order."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from nemo_inference.jobs.disk import Database, Format

_FORMAT = Format(
    int.from_bytes(b"NeML"),
    [
        [
            "CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
            """CREATE TABLE results (
                position INTEGER PRIMARY KEY, failed INTEGER NOT NULL, input_tokens INTEGER NOT NULL,
                cached_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL, line BLOB NOT NULL
            )""",
        ],
        ["ALTER TABLE results ADD COLUMN reasoning_tokens INTEGER NOT NULL DEFAULT 0"],
    ],
)


class Totals(NamedTuple):
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def lines(self) -> int:
        return self.completed + self.failed


_COUNTS = Totals._fields[1:]  # the columns of these names


class Result(NamedTuple):
    position: int  # among the job's requests, from 0
    line: bytes  # as the output will have it
    totals: Totals


class Ledger:
    def __init__(self, path: Path | None) -> None:
        self._database = Database(path, _FORMAT)
        sums = ", ".join(["SUM(1 - failed)", *(f"SUM({column})" for column in _COUNTS)])
        try:
            self.totals = Totals(*(it or 0 for it in self._database.query(f"SELECT {sums} FROM results")[0]))
        except BaseException:
            self.close()
            raise

    def __contains__(self, position: int) -> bool:
        return bool(self._database.query("SELECT 1 FROM results WHERE position = ?", position))

    def add(self, results: Sequence[Result]) -> None:
        insert = f"INSERT INTO results (position, line, {', '.join(_COUNTS)}) VALUES (?, ?{', ?' * len(_COUNTS)})"
        with self._database.transaction():
            for position, line, (_, *counts) in results:
                self._database.query(insert, position, line, *counts)
        self.totals = Totals(*map(sum, zip(self.totals, *(result.totals for result in results), strict=True)))

    def in_order(self, position: int = 0) -> Iterator[tuple[bool, bytes]]:
        """Each result's failure flag and line, from `position` up to the first result that is missing."""
        while rows := self._database.query("SELECT failed, line FROM results WHERE position = ?", position):
            yield rows[0]
            position += 1

    def answered(self) -> Iterator[tuple[bool, bytes]]:
        """As `in_order`, but only the results that did not fail, whatever is missing between them."""
        select = "SELECT position, line FROM results WHERE position > ? AND NOT failed ORDER BY position LIMIT 1"
        position = -1
        while rows := self._database.query(select, position):
            [(position, line)] = rows
            yield False, line

    def note(self, name: str) -> Any:
        rows = self._database.query("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_note(self, name: str, value: object) -> None:
        self._database.query("REPLACE INTO notes VALUES (?, ?)", name, json.dumps(value))

    def date(self, default: datetime) -> datetime:
        """The time that the job's chat templates see. The first one that is given is kept."""
        if not self.note("date"):
            self.set_note("date", default.astimezone().isoformat())
        return datetime.fromisoformat(self.note("date"))

    def drop_results(self) -> None:
        self._database.query("DELETE FROM results")
        self._database.query("VACUUM")
        self.totals = Totals()

    def close(self) -> None:
        self._database.close()
