"""Readies one rank: its weights, its KV cache and, on a GPU, its graphs."""

import logging
from contextlib import nullcontext

import torch
import torch.distributed as dist

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.errors import StartupError
from nemo_inference.host import usable_memory
from nemo_inference.kernels.interface import Kernels
from nemo_inference.model.gpt import Model, start_group
from nemo_inference.model.tensor_parallel import ShmTensorParallelGroup, TensorParallelGroup
from nemo_inference.runner.batch import to_batch
from nemo_inference.runner.cuda_graphs import CudaGraphRunner
from nemo_inference.runner.dummy_run import fullest_step, prompt_row, stream_for
from nemo_inference.runner.memory import HOST_CACHE_SHARE, GpuMemory, cache_blocks
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.sampler import Sampler, SamplingMetadata, sample
from nemo_inference.runner.stage import Pipe, Stage
from nemo_inference.runner.transfer import upload
from nemo_inference.settings import Settings
from nemo_inference.step import BLOCK_TOKENS, Step, blocks_for

log = logging.getLogger(__name__)

_PROBE_TOKENS = 300  # more than a span of keys


@torch.inference_mode()
def load_stage(
    checkpoint: Checkpoint, settings: Settings, kernels: Kernels, ranks: Ranks, step_tokens: int
) -> tuple[Stage, int]:
    """Also gives the blocks that every rank's cache has."""
    whole, tp_group, pipe = checkpoint.architecture, *_connect(settings, ranks)
    layers = whole.stages(settings.pipeline_parallel)[ranks.coordinates.stage]
    if ranks.rank == 0:
        checkpoint.show_progress(whole, layers)
    memory = GpuMemory(settings, whole, kernels.dtype, kernels.device) if kernels.device.type == "cuda" else None
    with memory.explained() if memory else nullcontext():
        model = Model(checkpoint, kernels, tp_group, layers)
        if memory:
            ranks.barrier()  # some take minutes longer to load, and a collective would time out
            if kernels.supports_graphs:
                log.info("compiling the GPU kernels, unless Triton has them in its cache")
            blocks = memory.cache_blocks(kernels.block_bytes, _profile(model, memory, settings, step_tokens))
        else:
            room = usable_memory() // ranks.on_this_machine
            blocks = cache_blocks(settings, whole, kernels.block_bytes, int(HOST_CACHE_SHARE * room), room)
        kernels.allocate_cache(blocks := ranks.minimum(blocks))
        graphs = _graph_runner(model, settings, blocks, step_tokens) if kernels.supports_graphs else None
    return Stage(model, graphs, pipe), blocks


def _connect(settings: Settings, ranks: Ranks) -> tuple[TensorParallelGroup, Pipe]:
    if ranks.size == 1:
        return TensorParallelGroup(), Pipe(ranks, None)
    ranks.barrier()
    tensor = start_group(ranks.layout, "tp", settings.step_timeout)
    pipeline = start_group(ranks.layout, "pp", settings.step_timeout) if ranks.has_nccl else None
    (pipe := Pipe(ranks, pipeline)).open()
    tp_group = ShmTensorParallelGroup(tensor, ranks.communicator) if ranks.communicator else TensorParallelGroup(tensor)
    return tp_group, pipe


def _profile(model: Model, memory: GpuMemory, settings: Settings, step_tokens: int) -> int:
    """The memory that steps need: that of the graphs, and beside it that of a step that no graph replays."""
    kernels, whole = model.kernels, model.shard.whole

    def run(step: Step) -> None:
        batch = to_batch(step, kernels.device)
        logits = model(batch, None if model.is_first else stream_for(batch, whole.hidden_size))
        if model.is_last and model.tp_group.rank == 0:
            metadata = upload(Sampler(step, whole.vocab_size).metadata.arrays(), kernels.device)
            sample(kernels, logits, SamplingMetadata.from_arrays(metadata))

    plain, scored = (fullest_step(whole, step_tokens, settings.max_batch_size, scored) for scored in (False, True))
    kernels.allocate_cache(max(len(row.blocks) for row in plain))
    try:
        return memory.peak(lambda: run(plain)) + memory.peak(lambda: run(scored))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[-400:]
        way_round = "; --kernels torch does without them" if kernels.supports_graphs else ""
        raise StartupError(f"the {kernels.name} kernels failed their first step: {cause}{way_round}") from error
    finally:
        kernels.allocate_cache(0)


def _graph_runner(model: Model, settings: Settings, blocks: int, step_tokens: int) -> CudaGraphRunner:
    longest = min(model.shard.whole.context_length, blocks * BLOCK_TOKENS)
    graphs = CudaGraphRunner(model, step_tokens, settings.max_batch_size, blocks_for(longest))
    if model.kernels.device.type == "cuda" and (model.tp_group.size == 1 or "nccl" in dist.get_backend()):
        graphs.capture()
        if sizes := differing_sizes(model, graphs, min(longest, step_tokens, _PROBE_TOKENS)):
            message = "answers may depend on their batch: this GPU rounds otherwise in steps of %s tokens"
            log.log(logging.WARNING if model.is_first else logging.ERROR, message, sizes)  # other ranks log only errors
    return graphs


def differing_sizes(model: Model, graphs: CudaGraphRunner, length: int) -> list[int]:
    """The sizes of step at which a decoded token has other logits than it had as a prompt's last.

    Tiles of different shapes use different tensor-core instructions. That these round alike is true
    of the GPUs that we know, but NVIDIA does not promise it.
    """
    whole, device = model.shard.whole, model.kernels.device
    prompt, last = (to_batch([prompt_row(whole, 0, length, start)], device) for start in (0, length - 1))
    hidden = None if model.is_first else stream_for(last, whole.hidden_size)
    expected = model(prompt, stream_for(prompt, whole.hidden_size))[-1:].view(torch.int32)
    return [size for size in graphs.sizes if not torch.equal(graphs(last, hidden, size).view(torch.int32), expected)]
