"""A trainer's tensors, while they are in its memory: named ones, or a rank's part of a megatron-core `GPTModel`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.huggingface.files import DTYPES, Entry
from nemo_inference.checkpoints.huggingface.schemes import Scheme
from nemo_inference.checkpoints.huggingface.weights import join_entries
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.nemo.names import is_weight, translate
from nemo_inference.command import TensorPart
from nemo_inference.errors import StartupError
from nemo_inference.storage.tensor import ALL, StoredTensor

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MEGATRON_NAME = re.compile(r"((model|module|language_model)\.)*(decoder|encoder|embedding|output_layer)\.")
_TORCH_WRAPPERS = re.compile(r"^(module\.)+|_(orig_mod|checkpoint_wrapped_module)\.")  # of DDP, compile and so on
_LOCAL_EXPERT = re.compile(r"(?<=\.experts\.local_experts\.)\d+")
_TE_EXPERT = re.compile(r"(?<=\.experts\.)(linear_fc\d\.(?:weight|bias))(\d+)")


class LiveTensors(NamedTuple):
    """Both by our names."""

    tensors: Mapping[str, StoredTensor]
    parts: dict[str, TensorPart]
    is_model: bool = False  # together, the ranks' must be the whole model


def live_tensors(source: Any, checkpoint: Checkpoint) -> LiveTensors:
    """`source` is a mapping, pairs of a name and a tensor, a module, or a list of a `GPTModel`'s virtual stages."""
    if isinstance(source, nn.Module):
        source = _gpt_models([source]) or source.state_dict()
    items: list[Any] = list(source.items() if isinstance(source, Mapping) else source)
    if items and all(isinstance(it, nn.Module) for it in items) and (models := _gpt_models(items)):
        return _by_megatron_names((it for model in models for it in _shards(model)), is_model=True)
    if not all(isinstance(it, tuple | list) and len(it) == 2 and isinstance(it[0], str) for it in items):
        raise StartupError("the weights must be a module, a mapping, or pairs of a name and a tensor")
    items = [(name, _checked(name, tensor)) for name, tensor in items if is_weight(name)]
    if not items or _MEGATRON_NAME.match(items[0][0]):
        return _by_megatron_names((_ours(name), tensor, 0, 1) for name, tensor in items)
    return _by_huggingface_names([(_TORCH_WRAPPERS.sub("", name), it) for name, it in items], checkpoint)


@dataclass(frozen=True)
class _HeldTensor:
    tensor: Tensor

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        return self.tensor[(rows, columns)[: self.tensor.dim()]]


def _checked(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.is_meta or type(tensor) not in (Tensor, nn.Parameter):
        raise StartupError(f"{name} must be a plain tensor with values, and is a {type(tensor).__name__}")
    if tensor.dtype not in _DTYPE_NAMES:
        raise StartupError(f"{name} is {tensor.dtype}; only float32, bfloat16 and float16 are supported")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise StartupError(f"the memory of {name} has been freed")
    return tensor.detach()


def _by_megatron_names(shards: Iterable[tuple[str, Tensor, int, int]], is_model: bool = False) -> LiveTensors:
    tensors, parts = dict[str, StoredTensor](), dict[str, TensorPart]()
    for name, tensor, number, of in shards:
        if name in tensors:
            raise StartupError(f"the weights hold {name} twice")
        tensors[name], parts[name] = _HeldTensor(tensor), TensorPart(tuple(tensor.shape), number, of)
    return LiveTensors(tensors, parts, is_model)


def _by_huggingface_names(items: list[tuple[str, Tensor]], checkpoint: Checkpoint) -> LiveTensors:
    if not (family := checkpoint.family):
        problem = "and the model was not loaded in a format that has Hugging Face's"
        raise StartupError(f"{items[0][0]} is not one of Megatron's names, {problem}")
    if len(dict(items)) < len(items):
        raise StartupError("the weights hold a name twice")
    if checkpoint.vision and (tower := [name for name, _ in items if name.startswith(checkpoint.vision.tower_bases)]):
        raise StartupError(f"{tower[0]} is the vision tower's, which cannot be updated; give only the language model's")

    def rows(least: int, *modules: str) -> int:
        """The model may use only the first rows of an embedding."""
        endings = tuple(f"{family.modules[it][0]}.weight" for it in modules if it in family.modules)
        return max([least, *(len(it) for name, it in items if name.endswith(endings) and it.dim())])

    shape = checkpoint.architecture
    stored = replace(
        shape,
        vocab_size=rows(shape.vocab_size, names.WORDS, names.OUTPUT),
        context_length=rows(shape.context_length, names.POSITIONS),
    )
    entries = [Entry(Path(), name, tuple(it.shape), _DTYPE_NAMES[it.dtype], held=it) for name, it in items]
    tensors = join_entries(entries, family, stored, Scheme(), some=True)
    shapes = {slot.name: slot.shape for slot in slots(replace(stored, tied_embeddings=False))}
    return LiveTensors(tensors, {name: TensorPart(shapes[name]) for name in tensors})


def _ours(name: str) -> str:
    """Some of Megatron's tensors, such as a router's `expert_bias`, have no ending."""
    name = _TE_EXPERT.sub(r"local_experts.\2.\1", translate(name))
    return name if name.endswith((".weight", ".bias")) else name + ".weight"


def _gpt_models(modules: list[nn.Module]) -> list[Any]:
    """Inside any wrappers, such as Megatron's `DistributedDataParallel`."""
    from megatron.core.models.gpt import GPTModel  # which takes seconds, so not before a model has been loaded

    return [inner for module in modules for inner in module.modules() if isinstance(inner, GPTModel)]


def _shards(model: Any) -> Iterator[tuple[str, Tensor, int, int]]:
    """A rank numbers its layers and its experts from 0. A tensor comes with its place in the group that splits it."""
    for stored, tensor in model.state_dict().items():
        if not is_weight(stored):
            continue
        if (name := _ours(stored)).startswith(names.OUTPUT) and model.share_embeddings_and_output_weights:
            continue
        group = model.pg_collection.tp
        if name.startswith("decoder.layers."):
            _, _, index, name = name.split(".", 3)
            layer = model.decoder.layers[int(index)]
            if expert := _LOCAL_EXPERT.search(name):
                number, group = layer.mlp.local_expert_indices[int(expert[0])], model.pg_collection.expt_tp
                name = _LOCAL_EXPERT.sub(str(number), name)
            name = names.layer_prefix(layer.layer_number - 1) + name
        yield name, _checked(stored, tensor), group.rank() if group else 0, group.size() if group else 1
