"""Opens `--draft-model`, and refuses one that cannot draft for the model."""

from typing import NamedTuple

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.quantization import quantize
from nemo_inference.checkpoints.random_weights import random_checkpoint
from nemo_inference.errors import StartupError
from nemo_inference.kernels.choice import Backend
from nemo_inference.kernels.interface import Kernels
from nemo_inference.runner.ranks import Ranks
from nemo_inference.settings import Quantize, Settings


class DraftChoice(NamedTuple):
    checkpoint: Checkpoint
    kernels: Kernels  # its own, since they hold a KV cache


def open_draft(settings: Settings, model: Checkpoint, backend: Backend, ranks: Ranks) -> DraftChoice | None:
    """Only rank 0, which schedules, has one."""
    if not (name := settings.draft_model) or ranks.rank:
        return None
    kernels = backend.kernels(ranks.device, ranks.threads)
    if not kernels.draft_budget:
        raise StartupError(f"--draft-model needs the CPU or Triton kernels; the {kernels.name} back end never drafts")
    _refuse_recurrent(model, settings.model)
    try:
        draft = random_checkpoint(name) if settings.random_weights else open_checkpoint(name)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from error
    _refuse_recurrent(draft, name)
    if difference := _vocabulary_difference(model, draft):
        raise StartupError(f"--draft-model {name} has another vocabulary than {settings.model}: {difference}")
    draft = draft.limited(min(model.architecture.context_length, draft.architecture.context_length))
    # On a CPU its time is that of reading its weights. Four bits take long to round, and cost acceptance.
    rounding = Quantize.NONE if draft.quantization or kernels.supports_graphs else Quantize.INT8
    return DraftChoice(quantize(draft, rounding, threads=ranks.threads), kernels)


def _refuse_recurrent(checkpoint: Checkpoint, name: str) -> None:
    if checkpoint.architecture.is_recurrent:
        raise StartupError(
            f"--draft-model cannot be used, since {name} has recurrent layers, "
            "and a rejected draft token cannot be taken out of their state"
        )


def _vocabulary_difference(model: Checkpoint, draft: Checkpoint) -> str | None:
    """Models of one series may give their spare special tokens other names, which does no harm."""
    size, draft_size = model.architecture.vocab_size, draft.architecture.vocab_size
    if size != draft_size:
        return f"it has {draft_size} tokens, not {size}"
    for id in range(size):
        ours, its = model.tokenizer.spelling(id), draft.tokenizer.spelling(id)
        if ours != its and (model.tokenizer.special_id(ours) != id or draft.tokenizer.special_id(its) != id):
            return f"its token {id} is {its!r}, not {ours!r}"
    return None
