"""Checks a checkpoint's tensors against its config: none may be missing, misshapen or left over."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names as ours
from nemo_inference.checkpoints.layout import Slot, slots
from nemo_inference.checkpoints.nemo import names
from nemo_inference.checkpoints.nemo.experts import separated
from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import DTYPES, ChunkedTensor, concatenate

_STACK = re.compile(r"decoder\.layers\.(\D.*)")
# The endings under which a distributed checkpoint stores the parts of one tensor, in their order.
_PARTS = (
    ("_w", "_v"),  # a gated MLP's gate and up halves, with `singleton_local_shards`
    (".z", ".x", ".B", ".C", ".dt"),  # a Mamba layer's input projection
    (".x", ".B", ".C"),  # and its convolution
)


@dataclass(frozen=True)
class SavedWeights:
    tensors: dict[str, ChunkedTensor]  # by our names
    format: str
    prefix: str = "model."
    layers_per_stage: int | None = None  # if each layer is stored under its number, and not in a stack

    def vocabulary_rows(self) -> int:
        name = ours.WORDS + ".weight"
        if name not in self.tensors or len(self.tensors[name].shape) != 2:
            raise StartupError(f"the weights lack the matrix {self.prefix}{name}")
        return self.tensors[name].shape[0]

    def stored_name(self, slot: Slot) -> str:
        """What a missing tensor would have been called."""
        name = names.bare(slot.name)
        if slot.layer is not None and self.layers_per_stage is None:
            name = names.stacked(names.bare(slot.module + slot.ending))
        elif slot.layer is not None and self.layers_per_stage:
            stage, layer = divmod(slot.layer, self.layers_per_stage)
            name = names.bare(slot._replace(layer=layer).name) + (f" of pipeline stage {stage}" if stage else "")
        return self.prefix + (names.legacy(name) if "language_model" in self.prefix else name)


def by_name(tensors: Iterable[tuple[str, ChunkedTensor]]) -> dict[str, ChunkedTensor]:
    found: dict[str, ChunkedTensor] = {}
    for name, tensor in tensors:
        if found.setdefault(name, tensor) is not tensor:
            raise StartupError(f"the weights hold both {found[name].name} and {tensor.name} for one place")
    return found


def unstacked(tensors: Iterable[ChunkedTensor], shape: Architecture) -> dict[str, ChunkedTensor]:
    """Tensors by our names, with each stack cut into its layers and experts."""
    found, layers = [], shape.num_layers
    for tensor in tensors:
        name = names.translate(tensor.name)
        if not (stack := _STACK.fullmatch(name)):
            found.append((name, tensor))
        elif tensor.shape[:1] != (layers,):
            raise StartupError(f"{tensor.name} has the shape {list(tensor.shape)}; the config's num_layers is {layers}")
        else:
            found += [(ours.layer_prefix(layer) + stack[1], tensor.select(layer)) for layer in range(layers)]
    return _with_parts_joined(by_name(separated(by_name(found), shape)))


def _with_parts_joined(tensors: dict[str, ChunkedTensor]) -> dict[str, ChunkedTensor]:
    for endings in _PARTS:
        for name in [it.removesuffix(endings[0]) for it in tensors if it.endswith(endings[0])]:
            if name not in tensors and all(name + ending in tensors for ending in endings):
                whole = concatenate([tensors.pop(name + ending) for ending in endings], 0, equal=len(endings) == 2)
                tensors[name] = replace(whole, name=whole.name.removesuffix(endings[0]))
    return tensors


def checked(weights: SavedWeights, shape: Architecture, position_rows: int) -> dict[str, ChunkedTensor]:
    """Without the rows of padded ids and of positions beyond the context."""
    stored, padded = dict(weights.tensors), weights.vocabulary_rows()
    rows = {ours.WORDS: padded, ours.OUTPUT: padded, ours.POSITIONS: position_rows}
    tensors = {}
    for slot in slots(shape):
        if (tensor := stored.pop(slot.name, None)) is None:
            raise StartupError(f"the weights lack {weights.stored_name(slot)}")
        if tensor.dtype not in DTYPES:
            raise StartupError(f"{tensor.name} is stored as {tensor.dtype}; only {', '.join(DTYPES)} are supported")
        if tensor.shape != (expected := (rows.get(slot.module, slot.shape[0]), *slot.columns)):
            raise StartupError(f"{tensor.name} has the shape {list(tensor.shape)}; the config implies {list(expected)}")
        tensors[slot.name] = tensor.narrow(0, 0, slot.shape[0])
    if stored:
        raise StartupError(f"the weights hold {next(iter(stored.values())).name}, for which the config has no place")
    return tensors
