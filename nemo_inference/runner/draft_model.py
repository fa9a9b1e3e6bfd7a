"""The draft model, whole, on the rank that schedules a replica's steps."""

import torch

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.layout import rank_parameters
from nemo_inference.kernels.interface import Kernels
from nemo_inference.model.cache_groups import cache_groups
from nemo_inference.model.gpt import Model
from nemo_inference.query import Output
from nemo_inference.runner import transfer
from nemo_inference.runner.batch import pack, row_inputs, unpack
from nemo_inference.runner.cuda_graphs import CudaGraphRunner
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.sampler import Sampler, SamplerOutput, SamplingMetadata, sample
from nemo_inference.settings import Settings
from nemo_inference.step import Step, blocks_for

_CACHE_TOKENS = 32_768  # it drafts for a few sequences at a time
_STEP_TOKENS = 256


class DraftModel:
    """A `DraftRunner`. No bit of an answer depends on its results, so its kernels need no check at start-up."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, settings: Settings, ranks: Ranks, step_tokens: int
    ) -> None:
        shape = checkpoint.architecture
        self.context_length, self.windows = shape.context_length, cache_groups(shape).windows
        self.step_tokens = min(step_tokens, _STEP_TOKENS)
        self._ranks, self._model = ranks, Model(checkpoint, kernels)
        tokens = min(
            _CACHE_TOKENS, settings.kv_cache_tokens or _CACHE_TOKENS, kernels.draft_budget * shape.context_length
        )
        self.cache_blocks = blocks_for(tokens) * len(self.windows)
        kernels.allocate_cache(self.cache_blocks)
        weight_bytes = int(rank_parameters(shape, 1) * self._model.weight_size)
        self.bytes = weight_bytes + self.cache_blocks * kernels.block_bytes
        self.graph_runner = None
        if kernels.supports_graphs:
            blocks = blocks_for(min(tokens, shape.context_length)) * len(self.windows)
            self.graph_runner = CudaGraphRunner(self._model, self.step_tokens, kernels.draft_budget, blocks)
            if transfer.is_gpu(kernels.device):
                self.graph_runner.capture()

    @torch.inference_mode()
    def run(self, step: Step) -> list[Output]:
        self._ranks.bind_thread()
        kernels, sampler = self._model.kernels, Sampler(step, self._model.shard.whole.vocab_size)
        message, tokens = pack(row_inputs(step)), sum(row.stop - row.start for row in step)
        sent = transfer.upload({"step": message, **sampler.metadata.arrays()}, kernels.device)
        forward = self.graph_runner if self.graph_runner and tokens <= self.step_tokens else self._model
        result = sample(kernels, forward(unpack(message, sent["step"])), SamplingMetadata.from_arrays(sent))
        return sampler.outputs(SamplerOutput.from_arrays(transfer.Download(result.arrays()).wait()))

    def close(self) -> None:
        if self.graph_runner:
            self.graph_runner.release()
        del self._model, self.graph_runner
