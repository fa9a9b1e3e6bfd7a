"""Reads pickles and `torch.save` files without running them, and without reading their tensors.

The few names that matter map to functions of ours. Any other becomes an inert record; none is imported.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import IO, Any, NamedTuple

from nemo_inference.storage.chunks import DTYPES, Block, Shape
from nemo_inference.storage.files import Span, SpanReader, explained

_PICKLE_MIB = 1024  # the index of a checkpoint from thousands of ranks is large
_MOST_AXES = 8
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_STORAGES = {"torch.FloatStorage": "float32", "torch.BFloat16Storage": "bfloat16", "torch.HalfStorage": "float16"}
_ITEM_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "BFloat16": 2, "Half": 2, "Short": 2}
_ITEM_BYTES |= dict.fromkeys(("Char", "Byte", "Bool"), 1)
_OLD_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19."  # a pickled number, with which torch before 1.6 began a file


class Record:
    """What a pickle asked of a class or function named `kind`: its arguments, state and items."""

    kind = ""
    arguments: tuple[object, ...]
    state: Any
    entries: dict[object, object]

    def __new__(cls, *arguments: object, **_: object) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.state, record.entries = arguments, None, {}
        return record

    def __call__(self, *arguments: object) -> "Record":
        return Record(*arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def append(self, value: object) -> None:
        self.entries[len(self.entries)] = value

    add = append


class _Storage(NamedTuple):
    span: Callable[[], Span]
    dtype: str


class SavedTensor(NamedTuple):
    """Nothing about it is checked until its block is asked for."""

    storage: _Storage
    offset: int
    shape: Shape
    strides: Shape

    def block(self) -> Block:
        [offset], shape, strides = sizes([self.offset]), sizes(self.shape), sizes(self.strides)
        block = Block(self.storage.span(), self.storage.dtype, shape, strides)
        if block.dtype not in DTYPES or 0 in shape:
            return block
        skipped = offset * DTYPES[block.dtype].itemsize
        block = Block(block.span.part(skipped, block.span.size - skipped), block.dtype, shape, strides)
        block.extent()
        return block


def sizes(values: Any) -> Shape:
    """A shape or a place, as a file gives it."""
    if len(values) > _MOST_AXES or not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("it holds a size or an offset that is not valid")
    return tuple(values)


def unwrap(value: Any) -> object:
    """What an OmegaConf node, a namespace or a dict subclass stands for."""
    if not isinstance(value, Record):
        return value
    if value.kind in _NAMESPACES:
        return value.state
    if value.kind.startswith("omegaconf.") and isinstance(value.state, dict):
        return value.state.get("_content", value.state.get("_val"))
    return value.entries or None


def load_pickle(span: Span) -> Any:
    data = span.read(_PICKLE_MIB)
    with explained(f"{span.name} is cut off or damaged"):
        return _Unpickler(io.BytesIO(data)).load()


def load_torch(span: Span) -> Any:
    """What `torch.save` was given, with a `SavedTensor` for each tensor."""
    head = span.head()
    with explained(f"{span.name} is cut off or damaged"):
        if not head.startswith(b"PK"):
            if _OLD_MAGIC not in head:
                raise ValueError("it does not begin as a file from torch.save does")
            return _load_unzipped(span)
        with zipfile.ZipFile(SpanReader(span)) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if "byteorder" in members and _stored(span, members["byteorder"]).head() != b"little":
                raise ValueError("its values are not little-endian")
            if "data.pkl" not in members or members["data.pkl"].file_size > _PICKLE_MIB << 20:
                raise ValueError(f"it has no data.pkl of at most {_PICKLE_MIB} MiB")
            unpickler = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])))
        unpickler.storage = lambda key: _stored(span, members[f"data/{key}"])
        return unpickler.load()


def _load_unzipped(span: Span) -> Any:
    """The format before torch 1.6: five pickles, and then each storage as its length and its values."""
    storages: dict[str, Span] = {}
    with io.BufferedReader(SpanReader(span.part(0, min(span.size, _PICKLE_MIB << 20)))) as file:
        *_, system = (_Unpickler(file).load() for _ in range(3))
        if not system["little_endian"]:
            raise ValueError("its values are not little-endian")
        unpickler = _Unpickler(file)
        unpickler.storage = storages.__getitem__
        saved, keys, position = unpickler.load(), _Unpickler(file).load(), file.tell()
    for key in keys:
        (length,) = struct.unpack("<q", span.part(position, 8).read(1))
        item_bytes = _ITEM_BYTES[unpickler.classes[key].removeprefix("torch.").removesuffix("Storage")]
        storages[key] = span.part(position + 8, length * item_bytes)
        position += 8 + storages[key].size
    return saved


def _stored(span: Span, info: zipfile.ZipInfo) -> Span:
    """A zip member's bytes, which follow its local header."""
    if info.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{info.filename} is compressed, which torch.save never does")
    name_length, extra_length = struct.unpack("<26xHH", span.part(info.header_offset, 30).read(1))
    return span.part(info.header_offset + 30 + name_length + extra_length, info.file_size)


class _Unpickler(pickle.Unpickler):
    storage: Callable[[str], Span]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.classes: dict[str, str] = {}  # of the storages, by key
        # Made anew for each file, because a pickle can set attributes on whatever it is handed.
        self._record = cache(lambda kind: type("Record", (Record,), {"kind": kind}))
        self._allowed: dict[str, Any] = {
            "collections.OrderedDict": type("OrderedDict", (OrderedDict,), {}),
            "torch.Size": lambda values: values,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: SavedTensor(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._utils._rebuild_tensor_v3": lambda storage, offset, shape, strides, _, __, dtype, *___: SavedTensor(
                _Storage(storage.span, dtype.kind.removeprefix("torch.")), offset, shape, strides
            ),
        }

    def find_class(self, module: str, name: str) -> Any:
        kind = f"{module}.{name}"
        return self._allowed.get(kind) or self._record(kind)

    def persistent_load(self, id: Any) -> _Storage:
        _, storage_class, key, _, _, *view = id
        if any(view):
            raise ValueError("it holds a view of a storage, which torch has not saved since 0.4")
        self.classes[key] = storage_class.kind
        return _Storage(lambda: self.storage(key), _STORAGES.get(storage_class.kind, storage_class.kind))
