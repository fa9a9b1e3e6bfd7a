"""Finds a GGUF model's files, and lists their metadata and tensors."""

import os
import re
import struct
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField

from nemo_inference.checkpoints.huggingface import hub
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Span, explained

_SPLIT = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)")
_MOST_STRING_BYTES = 256 << 20
_LENGTH = struct.Struct("<Q")


class GgufTensor(NamedTuple):
    name: str
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    span: Span


class Contents(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def locate(model: str, revision: str | None) -> list[Path]:
    """The file, or all the parts of a split model. Unless its first folder exists, `owner/repository/file.gguf` is
    on the hub."""
    if hub.is_local(model) or model.count("/") < 2 or os.path.isdir(model.split("/")[0]):
        hub.refuse_revision(model, revision)
        paths = [Path(os.path.expanduser(name)) for name in _parts(model)]
        if missing := [path for path in paths if not path.is_file()]:
            raise StartupError(f"there is no file {missing[0]}")
        return paths
    owner, name, file = model.split("/", 2)
    folder = hub.folder(f"{owner}/{name}", [escape(part) for part in _parts(file)], revision)
    if absent := [part for part in _parts(file) if not (folder / part).is_file()]:
        raise StartupError(f"{owner}/{name} on the Hugging Face hub holds no {absent[0]}")
    return [folder / part for part in _parts(file)]


def _parts(name: str) -> list[str]:
    if not (split := _SPLIT.fullmatch(name)) or not int(split[3]):
        return [name]
    return [f"{split[1]}{number + 1:05}{split[2]}" for number in range(int(split[3]))]


def read_contents(paths: list[Path]) -> Contents:
    """The first part of a split model has the metadata."""
    first, *others = parts = list(map(_read_file, paths))
    for number, (path, (metadata, _)) in enumerate(zip(paths, parts, strict=True)):
        found = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if found != (number, len(paths)):
            raise StartupError(
                f"{path} has split.no {found[0]} and split.count {found[1]}, which its name does not fit; "
                "the parts of a split model must keep names such as model-00001-of-00002.gguf"
            )
    for other in others:
        first.tensors.update(other.tensors)
    return first


def _read_file(path: Path) -> Contents:
    if not (file := Span.of(path)).head().startswith(b"GGUF"):
        raise StartupError(f"{path} is not a GGUF file")
    if file.head()[4:6] == b"\0\0":  # the low bytes of the version
        raise StartupError(f"{path} is big-endian or damaged; only little-endian GGUF files are supported")
    with explained(f"cannot read {path}"):
        reader = _Reader(path)
        tensors = (
            GgufTensor(
                it.name, it.tensor_type.name, tuple(it.shape.tolist()[::-1]), file.part(it.data_offset, it.n_bytes)
            )
            for it in reader.tensors
        )
        return Contents({key: _value(it) for key, it in reader.fields.items()}, {it.name: it for it in tensors})


def _value(field: ReaderField) -> Any:
    """A float32 becomes the shortest decimal that rounds to it, which is what the model's config said."""
    value = field.contents()
    return float(str(np.float32(value))) if field.types == [GGUFValueType.FLOAT32] else value


class _Reader(GGUFReader):
    """Its parent makes NumPy arrays for each item of a list, which takes many seconds for a vocabulary, and takes
    the bytes beyond a file's end for empty values."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(offset + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _get_str(self, offset: int) -> Any:
        if (length := int(self._get(offset, np.uint64)[0])) > _MOST_STRING_BYTES:
            raise ValueError(f"it is damaged: the string at byte {offset} claims {length} bytes")
        return super()._get_str(offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = int(self._get(orig_offs, np.uint32)[0]), int(self._get(orig_offs + 4, np.uint64)[0])
        start = orig_offs + 12
        if kind == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        elif kind == GGUFValueType.ARRAY:
            raise ValueError("lists of lists are not supported")
        else:
            items = self._get(start, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _strings(self, offset: int, count: int) -> tuple[Any, int]:
        self._require(offset + _LENGTH.size * count)
        data, strings = memoryview(self.data), []  # type: ignore[arg-type, unused-ignore]
        for _ in range(count):
            self._require(start := offset + _LENGTH.size)
            self._require(offset := start + _LENGTH.unpack_from(data, offset)[0])
            strings.append(str(data[start:offset], "utf-8"))
        return np.array(strings, dtype=object), offset

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise EOFError(f"it is cut off or damaged: it has {len(self.data)} bytes, and at least {end} are needed")
