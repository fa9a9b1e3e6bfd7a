"""The command's output, and the ledger beside it from which a run resumes. No torch."""

import hashlib
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from nemo_inference.errors import StartupError
from nemo_inference.jobs.disk import flush, storage_errors
from nemo_inference.jobs.fingerprint import Fingerprint
from nemo_inference.jobs.ledger import Ledger, Result, Totals

log = logging.getLogger(__name__)


class FirstRun(NamedTuple):
    """What the run that began the output had."""

    asked: Mapping[str, Any]  # the input's digest and the options, by their names in a message
    fingerprint: Fingerprint
    name: str  # of the model
    seed: int


class OutputFile:
    """A line is in the ledger before it is in the file, and the file is only ever added to.
    So whatever the file holds, even half a line, must be a prefix of what the ledger holds."""

    def __init__(self, path: Path | None, asked: Mapping[str, Any]) -> None:
        """With no path it is standard output, and nothing is kept."""
        self._path, self._asked = path, asked
        self._progress = path and path.with_name(path.name + ".progress")
        self._file: IO[bytes] | None = None
        self._end: dict[str, Any] | None = None
        self._written, self._torn = 0, 0  # whole lines, and bytes of the next
        with self._errors():
            if path and path.exists() and not path.is_file():
                raise StartupError(f"--output {path} is not a plain file; without --output, results are printed")
            has_content = bool(path and path.exists() and path.stat().st_size)
            if has_content and self._progress and not self._progress.exists():
                raise StartupError(f"{path} exists, and there is no {self._progress}; remove it, or name another file")
            self.ledger = Ledger(self._progress)
            try:
                self._recall(has_content)
            except BaseException:
                self.close()
                raise

    @property
    def totals(self) -> Totals:
        return Totals(*self._end["totals"]) if self._end else self.ledger.totals

    @property
    def is_finished(self) -> bool:
        return bool(self._end)

    def begin(self, fingerprint: Fingerprint, name: str, seed: int) -> FirstRun:
        """Stores these values on the first run, and returns the first run's. Refuses another model."""
        with self._errors():
            if not (start := self._start):
                self.ledger.set_note("start", start := FirstRun(self._asked, fingerprint, name, seed))
            if refusal := start.fingerprint.refusal(fingerprint):
                self._refuse(refusal)
            if not self._end:
                if warning := start.fingerprint.warning(fingerprint):
                    log.warning("%s", warning)
                self._file = self._path.open("ab") if self._path else open(sys.stdout.fileno(), "wb", closefd=False)  # noqa: SIM115
                self.add([])
        return start

    def date(self) -> datetime:
        """The time that chat templates see, in this run and in those that resume it."""
        with self._errors():
            return self.ledger.date(datetime.now())

    def add(self, results: Sequence[Result]) -> None:
        assert self._file
        with self._errors():
            self.ledger.add(results)
            for _, line in self.ledger.in_order(self._written):
                self._file.write(line[self._torn :])
                self._written, self._torn = self._written + 1, 0
            self._file.flush()

    def finish(self) -> None:
        """Empties the ledger but for the output's digest and totals, by which a later run recognises it."""
        if self._path:
            with self._errors():
                if self._file:
                    flush(self._file, self._path)
                    self._end = {"digest": _digest(self._path), "totals": self.totals}
                    self.ledger.set_note("end", self._end)
                self.ledger.drop_results()

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # `add` has reported it
                self._file.close()
        self.ledger.close()

    def _recall(self, has_content: bool) -> None:
        start, self._end = self.ledger.note("start"), self.ledger.note("end")
        self._start = start and FirstRun(start[0], Fingerprint(*start[1]), *start[2:])
        if self._path and has_content and not self.totals.completed and self._is_ours(self._path):
            self._path.write_bytes(b"")  # it holds only errors
            has_content, self._written, self._torn = False, 0, 0
        if not has_content and (self._end or not self.ledger.totals.completed):  # nothing can be lost
            self.ledger.drop_results()
            self.ledger.set_note("end", None)
            self.ledger.set_note("date", None)
            self._start = self._end = None
        if self._start:
            old, new = self._start.asked, self._asked
            if changed := [name for name in {**old, **new} if old.get(name) != new.get(name)]:
                self._refuse(f"{changed[0]} has changed since it was begun")
        if self._path and has_content and not self._is_ours(self._path):
            raise StartupError(f"{self._path} is not as this command left it; remove it, or name another file")

    def _is_ours(self, path: Path) -> bool:
        return _digest(path) == self._end["digest"] if self._end else self._is_a_prefix(path)

    def _is_a_prefix(self, path: Path) -> bool:
        with path.open("rb") as file:
            for _, line in self.ledger.in_order():
                if (found := file.read(len(line))) != line:
                    self._torn = len(found)
                    return line.startswith(found)
                self._written += 1
            return not file.read(1)

    def _refuse(self, cause: str) -> NoReturn:
        raise StartupError(f"cannot go on with {self._path}: {cause}. To start again, remove it and {self._progress}")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        with storage_errors(f"cannot write {f'{self._path} and {self._progress}' if self._path else 'the results'}"):
            yield


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
