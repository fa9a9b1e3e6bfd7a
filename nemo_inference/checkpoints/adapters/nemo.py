"""Reads a LoRA adapter that NeMo saved: a NeMo 1 archive, or a NeMo 2 folder."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.adapters.terms import Adapter, Placed, StoredTerm, indices, joined
from nemo_inference.checkpoints.layout import Slot, slots
from nemo_inference.checkpoints.nemo import distributed, fiddle, rank_files
from nemo_inference.checkpoints.nemo.config import model_section
from nemo_inference.checkpoints.nemo.mcore import short_name
from nemo_inference.checkpoints.nemo.saved import CONFIG, RANK_FILE
from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import DTYPES, ChunkedTensor, concatenate
from nemo_inference.storage.documents import read_json, read_yaml
from nemo_inference.storage.files import Tree, explained, require

METADATA = "adapter_metadata.json"

_DOWN, _UP = ".linear_in.weight", ".linear_out.weight"
_ATTENTION, _MLP = "self_attention.adapter_layer.lora_", "mlp.adapter_layer.lora_"
_FUSED = {  # NeMo 1's names. NeMo 2's are the modules' own, and ".adapter"
    names.QKV: _ATTENTION + "kqv_adapter",
    names.PROJECTION: _ATTENTION + "dense_attention_adapter",
    names.FC1: _MLP + "hto4h_adapter",
    names.FC2: _MLP + "4htoh_adapter",
}
_UNFUSED = {  # NeMo 1's "canonical" variant, with a term for each part
    names.QKV: [f"{_ATTENTION}unfused_kqv_adapter.{part}_adapter" for part in "qkv"],
    names.FC1: [f"{_MLP}unfused_hto4h_adapter.{part}_adapter" for part in ("gate", "up")],
}
_CUT_BY_INPUTS = re.compile(rf"lora_(dense_attention|4htoh)_adapter{_DOWN}$")
_NEMO2_ALPHA = 32  # the default of its class

_Tensors = dict[str, ChunkedTensor]


class SavedAdapter(NamedTuple):
    base: str | None  # the path of the model that it was trained on
    alpha: float | None  # None is the rank
    tensors: Callable[[Architecture], _Tensors]


def find(tree: Tree) -> SavedAdapter | None:
    if file := tree.get(CONFIG):
        return _from_archive(tree, model_section(read_yaml(file)))
    return _from_folder(tree) if "context" in tree.names() else None


def read_adapter(saved: SavedAdapter, shape: Architecture) -> Adapter:
    stored, adapter = saved.tensors(shape), {}
    for slot in slots(shape):
        if slot.module in _FUSED and slot.columns and (parts := _placed(stored, slot, saved.alpha)):
            adapter[names.module_of(slot.name)] = joined(slot, parts)
    if stored:
        raise StartupError(f"it holds {stored[min(stored)].name}, which is not LoRA on a linear layer of this model")
    return adapter


def _from_archive(tree: Tree, config: dict[str, Any]) -> SavedAdapter | None:
    if not isinstance(peft := config.get("peft"), dict) or (scheme := peft.get("peft_scheme")) in (None, "none"):
        return None
    if scheme not in ("lora", "qlora"):
        raise StartupError(f"the peft_scheme {scheme!r:.80} is not supported; only lora and qlora are")
    with explained("cannot use the config's peft.lora_tuning"):
        tuning = peft["lora_tuning"]
        alpha = None if tuning.get("alpha") is None else float(tuning["alpha"])
    if tuning.get("weight_tying"):
        raise StartupError("peft.lora_tuning.weight_tying is not supported")
    tensors = partial(_from_ranks, tree, config)
    if "model_weights" in tree.names():
        tensors = partial(_from_chunks, tree / "model_weights")
    return SavedAdapter(config.get("restore_from_path"), alpha, tensors)


def _from_folder(tree: Tree) -> SavedAdapter | None:
    context, weights = tree / "context", tree / "weights"
    graph = None if context.get("model.yaml") else context.get("io.json")
    model = fiddle.read_model(graph) if graph else read_yaml(require(context, "model.yaml"))
    if not (transform := model.get("model_transform")):
        return None
    if (kind := short_name(transform)) != "LoRA":
        raise StartupError(f"the model_transform {kind!r:.80} is not supported; only LoRA is")
    with explained("cannot use the model_transform's alpha"):
        alpha = float(transform.get("alpha", _NEMO2_ALPHA))
    metadata = weights.get(METADATA) or tree.get(METADATA)
    base = read_json(metadata).get("model_ckpt_path") if metadata else None
    return SavedAdapter(base, alpha, partial(_from_chunks, weights))


def _from_chunks(tree: Tree, shape: Architecture) -> _Tensors:
    return dict(distributed.read_weights(tree, shape).tensors)


def _from_ranks(tree: Tree, config: dict[str, Any], shape: Architecture) -> _Tensors:
    sizes = (config.get(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline"))
    files = rank_files.find_files(tree, RANK_FILE, *(size if isinstance(size, int) else 1 for size in sizes))
    tensors = {}
    for stage, spans in enumerate(files):
        first_layer = stage * shape.num_layers // len(files)
        ranks = [rank_files.translated(rank_files.read_state(span), span, first_layer) for span in spans]
        if any(rank.keys() != ranks[0].keys() for rank in ranks):
            raise StartupError("its ranks' files hold different tensors")
        for name in ranks[0]:
            tensors[name] = concatenate([rank[name] for rank in ranks], 1 if _CUT_BY_INPUTS.search(name) else 0)
    return tensors


def _placed(stored: _Tensors, slot: Slot, alpha: float | None) -> list[Placed]:
    """Takes the slot's terms out of `stored`."""
    prefix, inputs, parts = names.layer_prefix(slot.layer or 0), slot.columns[0], []
    for name in prefix + _FUSED[slot.module], f"{prefix}{slot.module}.adapter":
        if pair := _take(stored, name):
            term, rows = _term(*pair, alpha).checked(slot.shape[0], inputs), torch.arange(slot.shape[0])
            parts.append(Placed(term, _fc1_rows(*pair, slot) if slot.module == names.FC1 else rows, rows))
    for part, (name, size) in enumerate(zip(_UNFUSED.get(slot.module, ()), slot.parts, strict=False)):
        if pair := _take(stored, prefix + name):
            term = _term(*pair, alpha).checked(size, inputs)
            parts.append(Placed(term, torch.arange(size), indices(slot.rows_of(part))))
    return parts


def _take(stored: _Tensors, name: str) -> tuple[ChunkedTensor, ChunkedTensor] | None:
    return (stored.pop(name + _DOWN), stored.pop(name + _UP)) if {name + _DOWN, name + _UP} <= stored.keys() else None


def _term(down: ChunkedTensor, up: ChunkedTensor, alpha: float | None) -> StoredTerm:
    for tensor in down, up:
        if tensor.dtype not in DTYPES or len(tensor.shape) != 2:
            raise StartupError(f"{tensor.name} is not a matrix of {', '.join(DTYPES)}")
    scale = 1 if alpha is None else alpha / max(1, down.shape[0])
    return StoredTerm(down.name.removesuffix(_DOWN), down.read(), up.read(), scale)


def _fc1_rows(down: ChunkedTensor, up: ChunkedTensor, slot: Slot) -> Tensor:
    """The stored row for each of ours. A tensor-parallel rank holds its gates and then its ups. NeMo 1 saves its rows
    as one piece. Later versions of NeMo 2 save them as two, with all ranks' first halves first, gated or not."""
    ranks, pieces = (len({chunk.corner[0] for chunk in tensor.chunks}) for tensor in (down, up))
    rows, is_gated, is_halved = torch.arange(slot.shape[0]), len(slot.parts) == 2, pieces == 2 * ranks
    if is_gated == is_halved:
        return rows
    if len(rows) % (2 * ranks):
        raise StartupError(f"the rows of {up.name} cannot have been split among {ranks} ranks")
    return rows.view((ranks, 2, -1) if is_gated else (2, ranks, -1)).transpose(0, 1).flatten()
