"""SQLite and plain files, written so that a crash or a full disk spoils nothing."""

import errno
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from nemo_inference.errors import DiskFullError, InUseError, StorageError

_FULL = "the disk is full"


class Format(NamedTuple):
    """Migration n takes a database from version n to n + 1. Once released, one is never changed."""

    id: int  # SQLite's application id
    migrations: Sequence[Sequence[str]]


@contextmanager
def storage_errors(context: str = "") -> Iterator[None]:
    """Turns file and SQLite errors into `StorageError`s, whose messages hold no path unless `context` does."""
    try:
        with _translated():
            yield
    except StorageError as error:
        if context:
            raise type(error)(f"{context}: {error}") from error
        raise


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFullError(_FULL if error.errno == errno.ENOSPC else f"{_FULL}: {error.strerror}") from error
        raise StorageError(error.strerror) from error
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0)
        if code == sqlite3.SQLITE_BUSY:
            raise InUseError("another process is using it") from error
        if code == sqlite3.SQLITE_IOERR_WRITE:  # all that SQLite says of a quota
            raise DiskFullError("a write failed; the disk or its quota may be full") from error
        raise DiskFullError(_FULL) if code == sqlite3.SQLITE_FULL else StorageError(str(error)) from error


def flush(file: IO[bytes], path: Path) -> None:
    """Afterwards the file, and its name, survive a loss of power."""
    file.flush()
    os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Database:
    """It belongs to one process until it is closed, or that process ends. With no path it is a temporary file.

    The journal is SQLite's classic one, which unlike WAL needs no shared memory, and so works on a cluster's disks.
    """

    def __init__(self, path: Path | None, format: Format) -> None:
        self._lock = threading.RLock()
        with _translated():
            self._connection = sqlite3.connect(path or "", timeout=0, isolation_level=None, check_same_thread=False)
        try:
            self.query("PRAGMA locking_mode = EXCLUSIVE")
            self.query("PRAGMA journal_size_limit = 1048576")  # a journal that stays allocated works on a full disk
            self._migrate(format)
        except BaseException:
            self.close()
            raise

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._lock, _translated():
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Atomic, and with no other thread's statements inside it."""
        with self._lock, _translated():
            self._connection.execute("BEGIN EXCLUSIVE")
            try:
                yield
                self._connection.commit()
            finally:
                self._connection.rollback()

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _migrate(self, format: Format) -> None:
        with self.transaction():
            [(id,)], [(version,)] = self.query("PRAGMA application_id"), self.query("PRAGMA user_version")
            if id != format.id and (id or self.query("SELECT 1 FROM sqlite_master")):
                raise StorageError("it holds a database that is not nemo-inference's")
            if version > (latest := len(format.migrations)):
                raise StorageError(f"a later release wrote it, in format {version}; this one reads up to {latest}")
            if version < latest:
                for migration in format.migrations[version:]:
                    for statement in migration:
                        self.query(statement)
                self.query(f"PRAGMA application_id = {format.id}")
                self.query(f"PRAGMA user_version = {latest}")
