"""Megatron-core's distributed checkpoints, zarr and torch_dist, whose tensors are whole but lie in chunks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.nemo import names
from nemo_inference.checkpoints.nemo.weights import SavedWeights, unstacked
from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import DTYPES, Block, Chunk, ChunkedTensor, Shape
from nemo_inference.storage.documents import read_json
from nemo_inference.storage.files import Span, Tree, explained, require
from nemo_inference.storage.pickles import SavedTensor, load_pickle, load_torch, sizes

_ZARR_DTYPES = {"<f4": "float32", "<f2": "float16", "bfloat16": "bfloat16"}


def read_weights(tree: Tree, shape: Architecture) -> SavedWeights:
    match backend := read_json(require(tree, "metadata.json")).get("sharded_backend"):
        case "zarr":
            tensors = [_zarr_tensor(tree / name, name) for name in tree.names() if _is_array(tree, name)]
        case "torch_dist":
            tensors = _torch_dist_tensors(tree)
        case _:
            raise StartupError(f"the sharded_backend {backend!r} of {tree} is not supported; zarr and torch_dist are")
    prefix = next((it for it in ("module.", "model.") if any(tensor.name.startswith(it) for tensor in tensors)), "")
    numbered = None if all(layer.attention and layer.mlp for layer in shape.layers) else shape.num_layers
    return SavedWeights(unstacked(tensors, shape), f"mcore weights in {backend}", prefix, numbered)


def read_common(tree: Tree) -> Any:
    """What was saved beside the tensors, or None. Newer versions of Megatron keep it in a chunk, not in common.pt."""
    if file := tree.get("common.pt"):
        return load_torch(file)
    if (span := tree.get(".metadata")) is None:
        return None
    metadata = load_pickle(span)
    with explained(f"{span.name} is not the index of a torch_dist checkpoint"):
        places = {index.state["fqn"]: place.state for index, place in metadata.state["storage_data"].items()}
        if (place := places.get("common_state/shard_0_1")) is None:
            return None
        path, extent = str(place["relative_path"]), sizes([place["offset"], place["length"]])
    saved = load_torch(require(tree, path).part(*extent))
    return saved[0] if isinstance(saved, list | tuple) and saved else None


def _is_array(tree: Tree, name: str) -> bool:
    """A folder with a model's name counts without its header too, so that the header is named as missing."""
    is_folder = tree.get(name) is None and name.startswith(("model.", "module.", "decoder.", "embedding."))
    return names.is_weight(name) and (is_folder or (tree / name).get(".zarray") is not None)


def _zarr_tensor(tree: Tree, name: str) -> ChunkedTensor:
    span = require(tree, ".zarray")
    header = read_json(span)
    with explained(f"cannot use {span.name}"):
        for key, value in {"order": "C", "compressor": None, "filters": None}.items():
            if (header.get(key) or value) != value:
                raise ValueError(f"its {key} is not supported")
        shape, chunk = sizes(header["shape"]), sizes(header["chunks"])
        counts = [-(-size // step) for size, step in zip(shape, chunk, strict=True)]
        if (dtype := _ZARR_DTYPES.get(header["dtype"])) is None:
            return ChunkedTensor(name, header["dtype"], shape, [])
        separator = "/" if header.get("dimension_separator") == "/" else "."
    found = []
    for index in _grid(counts):
        file = require(tree, separator.join(map(str, index)) or "0")
        if file.size != (expected := prod(chunk) * DTYPES[dtype].itemsize):
            raise StartupError(f"{file.name} is cut off or damaged: it has {file.size} bytes, and not {expected}")
        corner = tuple(place * step for place, step in zip(index, chunk, strict=True))
        # A chunk at an edge is stored at full size.
        inside = tuple(min(step, size - start) for step, size, start in zip(chunk, shape, corner, strict=True))
        found.append(Chunk(corner, inside, partial(replace, Block.dense(file, dtype, chunk), shape=inside)))
    return ChunkedTensor(name, dtype, shape, found)


def _grid(counts: list[int]) -> Iterator[Shape]:
    """Unlike itertools.product, it costs nothing for a grid that a header only claims."""
    for number in range(prod(counts)):
        yield tuple(number // prod(counts[axis + 1 :]) % count for axis, count in enumerate(counts))


def _torch_dist_tensors(tree: Tree) -> list[ChunkedTensor]:
    span = require(tree, ".metadata")
    metadata = load_pickle(span)
    places: dict[str, dict[Shape, tuple[str, int, int]]] = defaultdict(dict)
    entries = {}
    with explained(f"{span.name} is not the index of a torch_dist checkpoint"):
        for index, place in metadata.state["storage_data"].items():
            if names.is_weight(name := index.state["fqn"]) and index.state.get("offset") is not None:
                if place.state.get("transform_descriptors"):
                    raise ValueError(f"{name} is compressed")
                start, length = sizes([place.state["offset"], place.state["length"]])
                places[name][sizes(index.state["offset"])] = str(place.state["relative_path"]), start, length
        for name, entry in metadata.state["state_dict_metadata"].items():
            if names.is_weight(name) and entry.kind.endswith(".TensorStorageMetadata"):
                entries[name] = _entry(entry.state)
    file, tensors = cache(partial(require, tree)), []
    for name, (dtype, shape, chunks) in entries.items():
        found = []
        for corner, size in chunks:
            if corner in places[name]:
                path, start, length = places[name][corner]
                find = partial(_chunk, name, file(path).part(start, length), dtype, size)
                found.append(Chunk(corner, size, cache(find)))
        tensors.append(ChunkedTensor(name, dtype, shape, found))
        if not tensors[-1].is_covered():
            raise StartupError(f"the chunks that {span.name} lists for {name} leave a gap or overlap")
    return tensors


def _entry(state: Any) -> tuple[str, Shape, list[tuple[Shape, Shape]]]:
    properties, shape = state["properties"].state, sizes(state["size"])
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    chunks = [(sizes(chunk.state["offsets"]), sizes(chunk.state["sizes"])) for chunk in state["chunks"]]
    if any(len(part) != len(shape) for chunk in chunks for part in chunk):
        raise ValueError("a chunk has other axes than its tensor")
    return dtype.kind.removeprefix("torch."), shape, chunks


def _chunk(name: str, span: Span, dtype: str, shape: Shape) -> Block:
    with explained(f"cannot read {name}"):
        saved = load_torch(span)
        if not isinstance(saved, SavedTensor) or ((block := saved.block()).dtype, block.shape) != (dtype, shape):
            raise ValueError(f"its chunk in {span.name} is not the {dtype} {list(shape)} that the index lists")
        return block
