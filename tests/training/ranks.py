"""What each rank runs in the tests of several ranks."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel

from nemo_inference import Generator
from nemo_inference.checkpoints.adapters.formats import open_adapter
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.model.gpt import Model
from nemo_inference.model.tensor_parallel import TensorParallelGroup
from nemo_inference.model.tp_invariance import with_segments
from nemo_inference.runner.batch import to_batch
from nemo_inference.runner.dummy_run import DUMMY_STATES, prompt_row
from tests.checkpoints.write_megatron import OnCpu, build
from tests.support.backends import triton_kernels

SMALL = {"kernels": "cpu", "threads": 1, "kv_cache_tokens": 1024, "max_batch_size": 4}


def answers(generator):
    """A prompt of more than a block, so that a second call would find it in the prefix cache."""
    results = generator.generate([list(range(3, 43)), [5]], max_tokens=6, logprobs=2, prompt_logprobs=0, seed=1)
    assert [result["error"] for result in results] == [None] * 2
    results += generator.generate([list(range(3, 43))], max_tokens=2, logprobs=0, seed=1)
    return [result["choices"] for result in results]


def update_from_gpt_model(name, folder, tokenizer, trainers, options):
    """Megatron loads a checkpoint into each of the `trainers` layouts, and hands it to a generator that has lost it."""
    with Generator(folder, tokenizer=tokenizer, spmd=True, **SMALL, **options) as generator:
        expected = answers(generator)
        for layout in trainers:
            model = _trainer(name, folder, layout)
            generator.sleep(weights=True)
            is_last = dist.get_rank() == dist.get_world_size() - 1
            with pytest.raises(ValueError, match="int64"):  # on every rank, although only the last is at fault
                generator.update_weights({"output_layer.weight": torch.tensor([1])} if is_last else model)
            generator.update_weights(model)
            generator.wake()
            assert answers(generator) == expected
            parallel_state.destroy_model_parallel()
        with torch.no_grad():
            model.decoder.layers[0].self_attention.linear_proj.weight.mul_(2)
        generator.update_weights(model)
        assert answers(generator) != expected


def _trainer(name, folder, layout):
    """Megatron names CUDA outright, even for a model on the CPU."""
    with (
        OnCpu(),
        mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", synchronize=mock.Mock(), Stream=mock.Mock()),
        mock.patch.object(tensor_parallel.random.CudaRNGStatesTracker, "fork", return_value=nullcontext()),
    ):
        parallel_state.initialize_model_parallel(**layout)
        model = build(name, layout)
        model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), folder), strict=False)
    return model


def update_from_rank_0(old, new, options):
    """Without spmd, the other ranks have no tensors of their own."""
    from transformers import AutoModelForCausalLM

    with Generator(old, **SMALL, **options) as generator:
        generator.update_weights(AutoModelForCausalLM.from_pretrained(new))
        from_tensors = answers(generator)
        generator.update_weights_from_disk(old)
        return from_tensors, answers(generator)


def answers_of(folders, options):
    found = []
    for folder in folders:
        with Generator(folder, spmd=True, tensor_parallel=dist.get_world_size(), **SMALL, **options) as generator:
            found.append(answers(generator))
    return found


def triton_logits(folder, dtype, is_invariant, adapter=None):
    checkpoint = open_checkpoint(folder)
    if is_invariant:
        checkpoint = replace(checkpoint, architecture=with_segments(checkpoint.architecture, dist.get_world_size()))
    with torch.inference_mode():
        model = Model(checkpoint, triton_kernels(getattr(torch, dtype)), TensorParallelGroup(dist.group.WORLD))
        if adapter:
            model.adapters.add("a", model.adapters.pack(open_adapter(adapter, checkpoint)))
        return logits_of(model).tolist()


def logits_of(model):
    row = prompt_row(model.shard.whole, 0, 3)
    model.kernels.allocate_cache(len(row.blocks), DUMMY_STATES)
    batch = to_batch([row], model.kernels.device)
    return model(batch._replace(adapters=torch.zeros_like(batch.tokens)) if model.adapters.numbers else batch)
