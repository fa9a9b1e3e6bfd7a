"""Weights saved as one `torch.save` file for each rank, joined into whole tensors."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names as ours
from nemo_inference.checkpoints.nemo import names
from nemo_inference.checkpoints.nemo.experts import separated
from nemo_inference.checkpoints.nemo.weights import SavedWeights, by_name
from nemo_inference.errors import StartupError
from nemo_inference.storage.chunks import ChunkedTensor, concatenate, describe
from nemo_inference.storage.files import Span, Tree, explained, require
from nemo_inference.storage.pickles import SavedTensor, load_torch

RANK_FOLDER = re.compile(r"mp_rank_(\d+)|tp_rank_(\d+)_pp_rank_(\d+)")
_LAYER = re.compile(r"decoder\.layers\.\d+\.")
_FC1 = "linear_fc1"  # of a dense MLP or of an expert
_CUT_BY_ROWS: tuple[str, ...] = (ours.WORDS, ours.OUTPUT, ours.QKV, _FC1, names.UP)
_CUT_BY_ROWS += (ours.DT_BIAS, ours.A_LOG, ours.SKIP, ours.RECURRENT_NORM)
_CUT_BY_COLUMNS = (ours.PROJECTION + ".weight", ours.RECURRENT_OUT + ".weight", "linear_fc2.weight")
_TIED_COPIES = ("word_embeddings.weight", ours.OUTPUT + ".weight")  # in the last stage: legacy, mcore


def find_files(tree: Tree, name: str, tensor_parallel: int = 1, stages: int = 1) -> list[list[Span]]:
    """Each stage's files, by rank. The folders say how many there are; the config's sizes show missing last ones."""
    if whole := tree.get(name):
        return [[whole]]
    found = [match for folder in tree.names() if (match := RANK_FOLDER.fullmatch(folder))]
    tensor_parallel = max([1, tensor_parallel, *(int(match[1] or match[2]) + 1 for match in found)])
    stages = max([1, stages, *(int(match[3] or 0) + 1 for match in found)])
    is_staged = stages > 1 or any(match[3] for match in found)
    folder = "tp_rank_{:02}_pp_rank_{:03}/" if is_staged else "mp_rank_{:02}/" if found or tensor_parallel > 1 else ""
    return [
        [require(tree, folder.format(rank, stage) + name) for rank in range(tensor_parallel)] for stage in range(stages)
    ]


def read_weights(files: list[list[Span]], shape: Architecture) -> SavedWeights:
    per_stage, rest = divmod(shape.num_layers, len(files))
    if rest:
        raise StartupError(f"the config's num_layers, {shape.num_layers}, cannot be split into {len(files)} stages")
    found: list[tuple[str, ChunkedTensor]] = []
    for stage, spans in enumerate(files):
        states = (translated(read_state(span), span, stage * per_stage) for span in spans)
        tensors = join_ranks([by_name(separated(state, shape)) for state in states], spans, shape)
        is_copied = shape.tied_embeddings and 0 < stage == len(files) - 1
        found += [(name, tensor) for name, tensor in tensors.items() if not (is_copied and name in _TIED_COPIES)]
    is_legacy = any("language_model." in tensor.name for _, tensor in found)
    format = f"{'legacy' if is_legacy else 'mcore'} weights saved at TP {len(files[0])}, PP {len(files)}"
    return SavedWeights(by_name(found), format, "model." + "language_model." * is_legacy, per_stage)


def read_state(span: Span) -> dict[str, object]:
    saved = load_torch(span)
    if isinstance(saved, dict):
        saved = saved.get("state_dict", saved)
    if not isinstance(saved, dict) or not all(isinstance(name, str) for name in saved):
        raise StartupError(f"{span.name} holds no state dict")
    return dict(dict.items(saved))


def translated(state: Mapping[str, object], span: Span, first_layer: int) -> dict[str, ChunkedTensor]:
    """One rank's weights, by our names."""
    found = []
    for name, value in state.items():
        if value is None or not names.is_weight(name):
            continue
        if not isinstance(value, SavedTensor):
            raise StartupError(f"{name!r} in {span.name} is not a plain tensor")
        with explained(f"cannot read {name} in {span.name}"):
            if (block := value.block()).shape != (0,):  # Transformer Engine's stand-in for a bias that is off
                found.append((names.translate(name, first_layer), ChunkedTensor.of(name, block)))
    return by_name(found)


def join_ranks(
    ranks: list[dict[str, ChunkedTensor]], spans: list[Span], shape: Architecture
) -> dict[str, ChunkedTensor]:
    first = ranks[0]
    for rank, span in zip(ranks[1:], spans[1:], strict=True):
        for name in sorted(first.keys() ^ rank.keys()):
            holder, lacker = (spans[0], span) if name in first else (span, spans[0])
            raise StartupError(f"{lacker.name} lacks {(first | rank)[name].name}, which {holder.name} holds")
        for name, tensor in rank.items():
            if (tensor.shape, tensor.dtype) != (first[name].shape, first[name].dtype):
                raise StartupError(f"{span.name} holds {describe(tensor)}, and rank 0 {describe(first[name])}")
    joined, gated, sections = {}, shape.first_mlp.gated, _mamba_sections(shape)
    for name in first:
        parts = [rank[name] for rank in ranks]
        if sizes := sections.get(_LAYER.sub("", name).rpartition(".")[0]):
            joined[name] = _by_section(parts, [size // len(parts) for size in sizes])
        elif gated and _FC1 + "." in name:
            up = name.replace(_FC1, _FC1 + "_up")
            joined[name] = _gate_and_up(parts, [rank[up] for rank in ranks] if up in first else None)
        elif not (gated and names.UP in name and name.replace(names.UP, ours.FC1) in first):
            joined[name] = _join(name, parts)
    return joined


def _join(name: str, parts: list[ChunkedTensor]) -> ChunkedTensor:
    if name.endswith(_CUT_BY_COLUMNS):
        return concatenate(parts, 1)
    return concatenate(parts, 0) if name.rpartition(".")[0].endswith(_CUT_BY_ROWS) else parts[0]


def _gate_and_up(gates: list[ChunkedTensor], ups: list[ChunkedTensor] | None) -> ChunkedTensor:
    if ups is not None:
        return concatenate([*gates, *ups], 0)
    return _by_section(gates, [size // 2 for size in gates[0].shape[:1]] * 2)


def _mamba_sections(shape: Architecture) -> dict[str, list[int]]:
    if not (spec := next((layer.recurrence for layer in shape.layers if layer.recurrence), None)):
        return {}
    return {ours.RECURRENT_IN: [*spec.columns.values()], ours.CONVOLUTION: [*spec.convolved.values()]}


def _by_section(parts: list[ChunkedTensor], sizes: list[int]) -> ChunkedTensor:
    """Each rank holds its rows of the first section, then its rows of the next. `sizes` are one rank's."""
    whole = concatenate(parts, 0)
    if parts[0].shape[0] != sum(sizes):  # the check of shapes names it
        return whole
    rows = pairwise([0, *accumulate(sizes)])
    return concatenate([part.narrow(0, start, stop) for start, stop in rows for part in parts], 0, equal=False)
