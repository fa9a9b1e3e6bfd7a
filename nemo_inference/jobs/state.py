"""The state folder: a database of OpenAI's file and batch objects, the files' bytes, and the batches' ledgers."""

import hashlib
import json
import re
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from nemo_inference.errors import NotFoundError
from nemo_inference.jobs.disk import Database, Format, flush, storage_errors
from nemo_inference.jobs.fingerprint import Fingerprint

Json = dict[str, Any]
Kind = Literal["files", "batches"]

_FORMAT = Format(
    int.from_bytes(b"NeMS"),
    [
        [
            "CREATE TABLE folder (salt BLOB NOT NULL)",
            "INSERT INTO folder VALUES (randomblob(16))",
            # A deleted file keeps its row, with no object, because its id may be a reader's place in the list.
            """CREATE TABLE files (
                place INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, object TEXT,
                purpose TEXT NOT NULL, expires_at INTEGER
            )""",
            """CREATE TABLE batches (
                place INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, object TEXT NOT NULL,
                input TEXT, provenance TEXT NOT NULL, output_seconds INTEGER
            )""",  # `input` is the file's id until the batch has ended, and `provenance` is its `Fingerprint`
            "CREATE INDEX files_of_owner ON files (owner)",
            "CREATE INDEX expiring ON files (expires_at) WHERE expires_at IS NOT NULL",
            "CREATE INDEX batches_of_owner ON batches (owner)",
            "CREATE INDEX unfinished ON batches (input) WHERE input IS NOT NULL",
        ]
    ],
)
_ENDINGS = "completed", "failed", "cancelled"
_OURS = re.compile(r"(file-[0-9a-f]{32})|(batch_[0-9a-f]{32})\.sqlite(-journal)?")


class Unfinished(NamedTuple):
    id: str
    owner: str
    fingerprint: Fingerprint
    output_seconds: int | None  # for which its files are kept


@dataclass(frozen=True)
class Draft:
    """A file that is being written."""

    id: str
    file: IO[bytes]


class State:
    """Bytes reach the disk before the row that names them, so a crash leaves only orphans, removed at start."""

    def __init__(self, folder: Path) -> None:
        self._data = folder / "data"
        with storage_errors():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._database = Database(folder / "state.sqlite", _FORMAT)
        try:
            [(self._salt,)] = self._database.query("SELECT salt FROM folder")
            self._sweep()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def owner(self, api_key: str) -> str:
        """A slow hash, because people choose keys that can be guessed."""
        return hashlib.scrypt(api_key.encode(), salt=self._salt, n=1 << 14, r=8, p=1, dklen=16).hex()

    def path(self, file_id: str) -> Path:
        return self._data / file_id

    def ledger_path(self, batch_id: str) -> Path:
        return self._data / f"{batch_id}.sqlite"

    def get(self, kind: Kind, owner: str, id: str, field: str | None = None) -> Json:
        self._expire(kind)
        rows = self._database.query(f"SELECT object FROM {kind} WHERE id = ? AND owner = ?", id, owner)
        if not rows or not rows[0][0]:
            raise NotFoundError(field, f"there is no such {'file' if kind == 'files' else 'batch'}")
        found: Json = json.loads(rows[0][0])
        return found

    def page(
        self, kind: Kind, owner: str, limit: int, after: str | None, order: str = "desc", purpose: str | None = None
    ) -> list[Json]:
        self._expire(kind)
        conditions: dict[str, object] = {"owner = ?": owner} | ({"purpose = ?": purpose} if purpose else {})
        if after:
            if not (rows := self._database.query(f"SELECT place FROM {kind} WHERE id = ? AND owner = ?", after, owner)):
                raise NotFoundError("after", "the list has no such id")
            conditions["place > ?" if order == "asc" else "place < ?"] = rows[0][0]
        where, direction = " AND ".join(conditions), "ASC" if order == "asc" else "DESC"
        statement = f"SELECT object FROM {kind} WHERE {where} AND object IS NOT NULL ORDER BY place {direction} LIMIT ?"
        return [json.loads(text) for (text,) in self._database.query(statement, *conditions.values(), limit)]

    @contextmanager
    def draft(self) -> Iterator[Draft]:
        """A new file, which is deleted afterwards unless its object has been stored."""
        id = "file-" + secrets.token_hex(16)
        try:
            with storage_errors(), self.path(id).open("x+b") as file:
                yield Draft(id, file)
        finally:
            self._release(id)

    def seal(self, draft: Draft, filename: str, purpose: str, seconds: int | None) -> Json:
        """Flushes a finished file to the disk, and returns its file object."""
        now, path = int(time.time()), self.path(draft.id)
        with storage_errors():
            flush(draft.file, path)
            size = path.stat().st_size
        named = {"id": draft.id, "object": "file", "bytes": size, "filename": filename, "purpose": purpose}
        return named | {"created_at": now, "expires_at": seconds and now + seconds, "status": "processed"}

    def add_file(self, owner: str, file: Json) -> None:
        values = file["id"], owner, json.dumps(file), file["purpose"], file["expires_at"]
        self._database.query("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?)", *values)

    def delete_file(self, id: str) -> None:
        """A batch that still reads it keeps its bytes until it ends."""
        with self._database.transaction():  # the bytes go first, to make room for the journal on a full disk
            self._remove_unless_read(id)
            self._database.query("UPDATE files SET object = NULL, expires_at = NULL WHERE id = ?", id)

    def add_batch(self, owner: str, batch: Json, fingerprint: Fingerprint, output_seconds: int | None) -> None:
        self._expire("files")
        with self._database.transaction():
            if not self._is_listed(file := batch["input_file_id"]):
                raise NotFoundError("input_file_id", "there is no such file")
            values = batch["id"], owner, json.dumps(batch), file, json.dumps(fingerprint), output_seconds
            self._database.query("INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?, ?)", *values)

    def change_batch(
        self, id: str, statuses: Collection[str], changes: Mapping[str, Any], files: Collection[Json] = ()
    ) -> Json:
        """Changes a batch only if its status is in `statuses`, and timestamps a new status. Returns the batch."""
        with self._database.transaction():
            [(owner, text)] = self._database.query("SELECT owner, object FROM batches WHERE id = ?", id)
            batch: Json = json.loads(text)
            if batch["status"] not in statuses:
                return batch
            batch |= changes
            if status := changes.get("status"):
                batch[f"{status}_at"] = int(time.time())
            needs = None if status in _ENDINGS else batch["input_file_id"]
            self._database.query("UPDATE batches SET object = ?, input = ? WHERE id = ?", json.dumps(batch), needs, id)
            for file in files:
                self.add_file(owner, file)
        if not needs:
            self._release(batch["input_file_id"])
            with storage_errors():
                for ending in "", "-journal":  # a write that failed on a full disk leaves its journal
                    Path(f"{self.ledger_path(id)}{ending}").unlink(missing_ok=True)
        return batch

    def unfinished(self) -> list[Unfinished]:
        """The oldest first."""
        rows = self._database.query(
            "SELECT id, owner, provenance, output_seconds FROM batches WHERE input IS NOT NULL ORDER BY place"
        )
        return [Unfinished(id, owner, Fingerprint(*json.loads(facts)), seconds) for id, owner, facts, seconds in rows]

    def _is_listed(self, file_id: str) -> bool:
        return bool(self._database.query("SELECT 1 FROM files WHERE id = ? AND object IS NOT NULL", file_id))

    def _release(self, file_id: str) -> None:
        if not self._is_listed(file_id):
            self._remove_unless_read(file_id)

    def _remove_unless_read(self, file_id: str) -> None:
        if not self._database.query("SELECT 1 FROM batches WHERE input = ?", file_id):
            with storage_errors():
                self.path(file_id).unlink(missing_ok=True)

    def _expire(self, kind: Kind) -> None:
        if kind == "files":
            for (id,) in self._database.query("SELECT id FROM files WHERE expires_at <= ?", time.time()):
                self.delete_file(id)

    def _sweep(self) -> None:
        self._expire("files")
        running = {batch.id for batch in self.unfinished()}
        with storage_errors():
            self._data.mkdir(0o700, exist_ok=True)
            for ours in filter(None, [_OURS.fullmatch(path.name) for path in self._data.iterdir()]):
                if ours[1]:
                    self._release(ours[1])
                elif ours[2] not in running:
                    (self._data / ours[0]).unlink()
