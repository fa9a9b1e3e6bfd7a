"""The files of a folder or a tar archive, as byte ranges that are read where they lie.

Nothing is ever unpacked, so an archive's names cannot reach the file system.
"""

import io
import logging
import os
import tarfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol

from indexed_gzip import IndexedGzipFile

from nemo_inference.errors import StartupError

log = logging.getLogger(__name__)

_MIB = 1 << 20
_SEEK_POINTS = 2048  # into a gzip stream; each keeps 32 KiB
_MOST_WRAPPERS = 32  # folders around all that an archive holds
_LFS_POINTER = b"version https://git-lfs"

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """The libraries raise many kinds of error for a bad file or name; each becomes one line."""
    try:
        yield
    except Exception as error:
        raise StartupError(f"{problem}: {one_line(error)}") from error


def one_line(error: Exception) -> str:
    """A library's message may give its cause on any of its lines."""
    return " ".join(filter(None, map(str.strip, str(error).splitlines())))[:600] or type(error).__name__


@dataclass(frozen=True)
class Span:
    """A run of bytes. `name` is what messages call it."""

    name: str
    opener: Opener
    start: int
    size: int

    @classmethod
    def of(cls, path: Path) -> "Span":
        with explained(f"cannot read {path}"):
            return cls(str(path), lambda: path.open("rb", buffering=0), 0, path.stat().st_size)

    def part(self, start: int, size: int) -> "Span":
        if start < 0 or size < 0 or start + size > self.size:
            raise StartupError(f"{self.name} is cut off: it has {self.size} bytes, and {start + size} are needed")
        return replace(self, start=self.start + start, size=size)

    def fill(self, buffer: Any) -> None:
        """Read from the start until the buffer is full. A mapping would count as this process's memory."""
        rest = memoryview(buffer).cast("B")
        with explained(f"cannot read {self.name}"), self.opener() as file:
            file.seek(self.start)
            while rest:
                if not (count := file.readinto(rest)):  # type: ignore[attr-defined]
                    raise EOFError("it is cut off")
                rest = rest[count:]

    def read(self, most_mib: int) -> bytes:
        if self.size > most_mib * _MIB:
            raise StartupError(f"{self.name} has {self.size} bytes; the limit for such a file is {most_mib} MiB")
        self.fill(data := bytearray(self.size))
        if data.startswith(_LFS_POINTER):
            raise StartupError(f"{self.name} is only a Git LFS pointer; fetch the file with `git lfs pull`")
        return bytes(data)

    def head(self) -> bytes:
        return self.part(0, min(self.size, 64)).read(1)


class SpanReader(io.RawIOBase):
    """A span as a file object."""

    def __init__(self, span: Span) -> None:
        self._span = span
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._span.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._span.size - self._position))
        if count:
            self._span.part(self._position, count).fill(memoryview(buffer)[:count])
        self._position += count
        return count


class Tree(Protocol):
    """A folder on disk or in an archive."""

    def __truediv__(self, name: str) -> "Tree": ...

    def names(self) -> list[str]:
        """Of the files and folders directly inside, sorted."""

    def get(self, name: str) -> Span | None: ...


def require(tree: Tree, name: str) -> Span:
    if (span := tree.get(name)) is None:
        raise StartupError(f"{tree / name} is missing")
    return span


def is_inside(name: str) -> bool:
    """Whether a name that a checkpoint gives stays within its folder."""
    return not name.startswith("/") and ".." not in name.split("/")


@dataclass(frozen=True)
class Folder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def names(self) -> list[str]:
        with explained(f"cannot list {self.path}"):
            return sorted(os.listdir(self.path)) if os.path.isdir(self.path) else []

    def get(self, name: str) -> Span | None:
        return Span.of(self.path / name) if is_inside(name) and os.path.isfile(self.path / name) else None


@dataclass(frozen=True)
class _ArchiveFolder:
    archive: Path
    members: Mapping[PurePosixPath, Span]
    path: PurePosixPath

    def __str__(self) -> str:
        return f"{self.path} in {self.archive}" if self.path.parts else str(self.archive)

    def __truediv__(self, name: str) -> "_ArchiveFolder":
        return replace(self, path=self.path / name)

    def names(self) -> list[str]:
        depth = len(self.path.parts)
        below = (member.parts for member in self.members if member.parts[:depth] == self.path.parts)
        return sorted({parts[depth] for parts in below if len(parts) > depth})

    def get(self, name: str) -> Span | None:
        return self.members.get(self.path / name)


def open_archive(path: Path) -> Tree:
    """A tar file, plain or gzipped. If all that it holds is in one folder, that folder."""
    status = path.stat()
    tree = _ArchiveFolder(path, _members(path, (status.st_ino, status.st_size, status.st_mtime_ns)), PurePosixPath())
    for _ in range(_MOST_WRAPPERS):
        names = [name for name in tree.names() if not name.startswith(".")]
        if len(names) != 1 or tree.get(names[0]):
            break
        tree /= names[0]
    return tree


@lru_cache(1)  # a script reads the config and then the model, and listing a gzipped archive inflates it all
def _members(path: Path, version: object) -> dict[PurePosixPath, Span]:
    whole = Span.of(path)
    if whole.head().startswith(b"\x1f\x8b"):
        whole = _inflated(path, whole.size)
    with io.BufferedReader(SpanReader(whole)) as file:
        if not _has_tar_header(file.read(tarfile.BLOCKSIZE)):
            raise StartupError(f"{path} is a file, but neither a .nemo archive (tar or tar.gz) nor a .ckpt checkpoint")
        file.seek(0)
        with explained(f"{path} is cut off or damaged"), tarfile.open(fileobj=file, mode="r:") as archive:
            entries = archive.getmembers()
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end
                raise EOFError(f"no end mark follows {entries[-1].name}")
    members = {}
    for entry in entries:
        if entry.issparse():
            raise StartupError(f"{entry.name} in {path} is stored as a sparse file; unpack the archive with tar")
        if entry.isfile() and is_inside(entry.name):
            name = PurePosixPath(entry.name)
            members[name] = replace(whole.part(entry.offset_data, entry.size), name=f"{name} in {path}")
        elif not entry.isdir():
            log.warning("skipping %r in %s, which is a link or lies outside the archive", entry.name, path)
    return members


def _has_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _inflated(path: Path, size: int) -> Span:
    """One pass notes places from which to inflate again, so that no copy is needed on disk or in memory."""
    log.info("indexing %s, which is compressed; a plain tar loads faster", path)
    with explained(f"{path} is cut off or damaged"):
        file = IndexedGzipFile(str(path), spacing=max(_MIB, size // _SEEK_POINTS), readbuf_size=_MIB, buffer_size=_MIB)
        file.build_full_index()
        length = file.seek(0, os.SEEK_END)
        file.seek(0)
        file.read(1)  # a stream without its checksum is indexed, and fails only here
    lock = threading.Lock()

    @contextmanager
    def borrow() -> Iterator[IO[bytes]]:
        with lock:
            yield file

    return Span(str(path), borrow, 0, length)
