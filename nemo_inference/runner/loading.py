"""Readies one rank: its weights, its KV cache and, on a GPU, its graphs."""

import logging
from contextlib import nullcontext
from dataclasses import replace

import torch

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.quantization import WeightSizes
from nemo_inference.errors import StartupError
from nemo_inference.host import usable_memory
from nemo_inference.kernels.cuda.requirements import WITHOUT_TRITON
from nemo_inference.kernels.eager import EagerKernels
from nemo_inference.kernels.interface import Kernels
from nemo_inference.model.cache_groups import cache_groups
from nemo_inference.model.gpt import Model
from nemo_inference.model.tensor_parallel import ShmTensorParallelGroup, TensorParallelGroup
from nemo_inference.runner import transfer
from nemo_inference.runner.batch import to_batch
from nemo_inference.runner.cuda_graphs import CudaGraphRunner, padded_sizes
from nemo_inference.runner.draft_choice import DraftChoice
from nemo_inference.runner.draft_model import DraftModel
from nemo_inference.runner.dummy_run import DUMMY_STATES, PROBE_TOKENS, fullest_step, prompt_row, stream_for
from nemo_inference.runner.kernel_check import KernelCheck, failed_step
from nemo_inference.runner.memory import HOST_CACHE_SHARE, CacheSize, GpuMemory, cache_size
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.sampler import Sampler, SamplingMetadata, sample
from nemo_inference.runner.stage import Pipe, Stage
from nemo_inference.settings import Settings
from nemo_inference.step import BLOCK_TOKENS, Step, blocks_for

log = logging.getLogger(__name__)

_PROFILED_LENGTH = 1 << 17  # attention sets memory aside by the longest block table, up to a limit


@torch.inference_mode()
def load_stage(
    checkpoint: Checkpoint,
    settings: Settings,
    kernels: Kernels,
    ranks: Ranks,
    step_tokens: int,
    draft: DraftChoice | None = None,
) -> tuple[Stage, CacheSize]:
    """Also gives the size that every rank's cache has, in the memory that a `draft` model leaves."""
    whole, tp_group, pipe = checkpoint.architecture, *_connect(settings, ranks)
    layers = whole.stages(settings.pipeline_parallel)[ranks.coordinates.stage]
    memory = None
    if kernels.device.type == "cuda":
        value_bytes = WeightSizes(checkpoint).mean(slots(whole), kernels.dtype.itemsize)
        memory = GpuMemory(settings, whole, value_bytes, kernels.device)
    with memory.explained() if memory else nullcontext():
        if kernels.needs_check:
            assert isinstance(kernels, EagerKernels)
            log.info("checking the GPU kernels, and compiling those that Triton does not have in its cache")
            KernelCheck(checkpoint, kernels, tp_group, layers, padded_sizes(step_tokens)).require(ranks.exchange)
        if ranks.rank == 0:
            checkpoint.show_progress(whole, layers)
        model = Model(checkpoint, kernels, tp_group, layers)
        draft_model = DraftModel(*draft, settings, ranks, step_tokens) if draft else None
        unit = CacheSize(kernels.block_bytes, kernels.state_bytes)
        if memory:
            ranks.barrier()  # some take minutes longer to load, and a collective would time out
            size = memory.cache_size(unit, _profile(model, memory, settings, step_tokens))
        else:
            room = max(0, usable_memory() // ranks.on_this_machine - (draft_model.bytes if draft_model else 0))
            size = cache_size(settings, whole, unit, int(HOST_CACHE_SHARE * room), room)
        kernels.allocate_cache(*(size := CacheSize(*map(ranks.minimum, size))))
        graphs = _graph_runner(model, settings, ranks, size.blocks, step_tokens) if kernels.supports_graphs else None
    return Stage(model, graphs, pipe, draft_model), size


def _connect(settings: Settings, ranks: Ranks) -> tuple[TensorParallelGroup, Pipe]:
    if ranks.size == 1:
        return (alone := TensorParallelGroup()), Pipe(ranks, None, alone)
    from nemo_inference.model.megatron_core import start_group  # a single rank imports it while it reads its weights

    ranks.barrier()
    tensor = start_group(ranks.layout, "tp", settings.step_timeout)
    pipeline = start_group(ranks.layout, "pp", settings.step_timeout) if ranks.has_nccl else None
    tp_group = ShmTensorParallelGroup(tensor, ranks.communicator) if ranks.communicator else TensorParallelGroup(tensor)
    (pipe := Pipe(ranks, pipeline, tp_group)).open()
    return tp_group, pipe


def _profile(model: Model, memory: GpuMemory, settings: Settings, step_tokens: int) -> int:
    """The memory that steps need: that of the graphs, and beside it that of a step that no graph replays."""
    kernels, whole = model.kernels, model.shard.whole
    longest = (
        [0]
        * blocks_for(max(step_tokens, min(whole.context_length, _PROFILED_LENGTH)))
        * len(cache_groups(whole).windows)
    )

    def run(step: Step) -> None:
        batch = to_batch([replace(step[0], blocks=longest), *step[1:]], kernels.device)
        logits = model(batch, None if model.is_first else stream_for(batch, whole.hidden_size))
        if model.is_last and model.tp_group.rank == 0:
            metadata = transfer.upload(Sampler(step, whole.vocab_size).metadata.arrays(), kernels.device)
            sample(kernels, logits, SamplingMetadata.from_arrays(metadata))

    plain, scored = (fullest_step(whole, step_tokens, settings.max_batch_size, scored) for scored in (False, True))
    kernels.allocate_cache(max(len(row.blocks) for row in plain), DUMMY_STATES)
    try:
        return memory.peak(lambda: run(plain)) + memory.peak(lambda: run(scored))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise failed_step(kernels, error) from error
    finally:
        kernels.allocate_cache(0)


def _graph_runner(model: Model, settings: Settings, ranks: Ranks, blocks: int, step_tokens: int) -> CudaGraphRunner:
    kernels, groups = model.kernels, len(cache_groups(model.shard.whole).windows)
    longest = min(model.shard.whole.context_length, blocks // groups * BLOCK_TOKENS)
    rows = max(settings.max_batch_size, kernels.draft_budget)  # a draft token is a row
    graphs = CudaGraphRunner(model, step_tokens, rows, blocks_for(longest) * groups)
    if transfer.is_gpu(kernels.device) and (model.tp_group.size == 1 or ranks.has_nccl):
        try:
            graphs.capture()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            error.add_note("while a CUDA graph was captured")
            raise failed_step(kernels, error) from error
        sizes = differing_sizes(model, graphs, min(longest, step_tokens, PROBE_TOKENS)) if kernels.needs_check else []
        if sizes := next(filter(None, ranks.exchange(sizes)), []):
            problem = f"the CUDA graphs for steps of {str(sizes)[1:-1]} tokens give other bits than a step without one"
            raise StartupError(f"{problem}; {WITHOUT_TRITON}")
    return graphs


def differing_sizes(model: Model, graphs: CudaGraphRunner, length: int) -> list[int]:
    """The sizes of step at which a decoded token has other logits than it had as a prompt's last."""
    whole, device = model.shard.whole, model.kernels.device
    prompt, last = (to_batch([prompt_row(whole, 0, length, start)], device) for start in (0, length - 1))
    hidden = None if model.is_first else stream_for(last, whole.hidden_size)
    expected = model(prompt, stream_for(prompt, whole.hidden_size))[-1:].view(torch.int32)
    return [size for size in graphs.sizes if not torch.equal(graphs(last, hidden, size).view(torch.int32), expected)]
