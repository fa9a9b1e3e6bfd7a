"""Megatron-LM's `torch` format: one `model_optim_rng.pt` for each rank, joined into whole tensors."""

import re
from collections.abc import Iterator, Mapping
from itertools import count, product, takewhile
from typing import Any

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names as ours
from nemo_inference.checkpoints.nemo.experts import separated
from nemo_inference.checkpoints.nemo.rank_files import join_ranks, translated
from nemo_inference.checkpoints.nemo.weights import SavedWeights, by_name
from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import ChunkedTensor
from nemo_inference.storage.files import Span, Tree, require
from nemo_inference.storage.pickles import load_torch

FILE = "model_optim_rng.pt"
_FOLDER = re.compile(r"mp_rank_\d+(_\d+){0,2}")
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")
_TIED_COPIES = ("word_embeddings_for_head.weight", ours.OUTPUT + ".weight")  # in the last stage: legacy, mcore
_MOST_DEPTH = 4  # of a legacy model's dicts


def first_file(folder: Tree) -> Span | None:
    return next(
        filter(None, (folder.get(f"{name}/{FILE}") for name in folder.names() if _FOLDER.fullmatch(name))), None
    )


def check_version(state: Mapping[str, Any], file: Span) -> None:
    """Before version 2, the rows of the QKV matrix were in other orders."""
    version = state.get("checkpoint_version", 0)
    if not isinstance(version, int | float) or version < 2:
        raise StartupError(f"the checkpoint_version {version!r} of {file.name} is not supported; 2 and 3 are")


def read_weights(folder: Tree, arguments: Mapping[str, Any], shape: Architecture) -> SavedWeights:
    """Each stage numbers its layers from 0, and may have any number. Virtual stages go round the pipeline."""
    ranks, stages, dealt = (_size(arguments, kind) for kind in ("tensor", "pipeline", "expert"))
    if shape.first_experts and (split := arguments.get("expert_tensor_parallel_size")) not in (None, ranks):
        raise StartupError(f"args.expert_tensor_parallel_size: {split} is supported only in a distributed checkpoint")
    files = {
        (stage, expert): [_file(folder, rank, (stage, stages), (expert, dealt)) for rank in range(ranks)]
        for stage in range(stages)
        for expert in range(dealt)
    }
    models = {span.name: _models(span) for spans in files.values() for span in spans}
    if len(counts := set(map(len, models.values()))) > 1:
        raise StartupError(f"the ranks' files in {folder} hold different numbers of virtual pipeline stages")
    found: list[tuple[str, ChunkedTensor]] = []
    for virtual, stage in product(range(counts.pop()), range(stages)):
        first = len({match[1] for name, _ in found if (match := _LAYER.match(name))})
        for expert in range(dealt):
            spans = files[stage, expert]
            states = (translated(models[span.name][virtual], span, first) for span in spans)
            parts = [by_name(separated(state, shape, expert, dealt)) for state in states]
            tensors = join_ranks(parts, spans, shape)
            found += [it for it in tensors.items() if not (shape.tied_embeddings and it[0] in _TIED_COPIES)]
    is_legacy = any(tensor.name.startswith("language_model.") for _, tensor in found)
    format = f"{'legacy' if is_legacy else 'mcore'} weights saved at TP {ranks}, PP {stages}" + f", EP {dealt}" * (
        dealt > 1
    )
    return SavedWeights(by_name(found), format, "language_model." * is_legacy, shape.num_layers)


def _size(arguments: Mapping[str, Any], kind: str) -> int:
    size = arguments.get(f"{kind}_model_parallel_size")
    return size if isinstance(size, int) and size > 0 else 1


def _file(folder: Tree, rank: int, *others: tuple[int, int]) -> Span:
    """`others` are the pipeline's and the experts' ranks and sizes. A size of 1 is left out of the name."""
    suffix = "".join(f"_{number:03}" for number, size in others if size > 1)
    return require(folder, f"mp_rank_{rank:02}{suffix}/{FILE}")


def _models(span: Span) -> list[dict[str, object]]:
    """A flat state dict for each virtual stage."""
    saved = load_torch(span)
    saved = saved if isinstance(saved, dict) else {}
    keys = ["model"] if "model" in saved else list(takewhile(saved.__contains__, map("model{}".format, count())))
    if not keys or not all(isinstance(saved[key], dict) for key in keys):
        raise StartupError(f"{span.name} holds no model")
    return [dict(_flattened(saved[key])) for key in keys]


def _flattened(state: dict[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, object]]:
    for key, value in dict.items(state):
        if isinstance(value, dict) and len(path) < _MOST_DEPTH:
            yield from _flattened(value, (*path, str(key)))
        else:
            yield ".".join((*path, str(key))), value
