"""Opens the checkpoint that the settings name: a model, random weights, or an adapter's base. It reads no weights."""

from dataclasses import replace
from functools import partial

import torch

from nemo_inference.adapter import AdapterSource
from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.adapters.formats import base_of
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.huggingface.hub import is_local
from nemo_inference.checkpoints.random_weights import random_checkpoint
from nemo_inference.errors import IsAdapterError, StartupError
from nemo_inference.kernels.choice import Backend
from nemo_inference.model.tp_invariance import with_segments
from nemo_inference.settings import DType, Settings


def open_model(settings: Settings) -> Checkpoint:
    if settings.random_weights:
        return random_checkpoint(settings.model, settings.chat_template, settings.revision, settings.max_model_len)
    if not is_local(settings.model):  # kernels that cannot run here are refused before a download
        Backend(replace(settings, dtype=DType.AUTO, gpu_memory_fraction=None), torch.float32)
    try:
        return _open_weights(settings)
    except IsAdapterError:
        return _open_base(settings)


def _open_base(settings: Settings) -> Checkpoint:
    """Of the adapter that was given as MODEL."""
    base = base_of(settings.model, settings.revision)
    tokenizer = settings.tokenizer or base.tokenizer
    of_base = replace(settings, model=base.model, revision=base.revision, tokenizer=tokenizer)
    try:
        return replace(_open_weights(of_base), adapter=AdapterSource(settings.model, settings.revision))
    except StartupError as error:
        remedy = f"give the base as MODEL, with --lora NAME={settings.model}"
        raise StartupError(f"cannot open the adapter's base model: {error}; {remedy}") from error


def _open_weights(settings: Settings) -> Checkpoint:
    return open_checkpoint(
        settings.model,
        settings.tokenizer,
        settings.chat_template,
        revision=settings.revision,
        max_model_len=settings.max_model_len,
        check=partial(laid_out, settings),
    )


def laid_out(settings: Settings, shape: Architecture) -> Architecture:
    """With its experts dealt among the ranks, if they are to be. A layout that cannot hold it is refused."""
    if settings.expert_parallel:
        shape = shape.with_expert_parallel(settings.tensor_parallel)
    shape.shard(settings.tensor_parallel), shape.stages(settings.pipeline_parallel)
    return with_segments(shape, settings.tensor_parallel) if settings.tp_invariant else shape
