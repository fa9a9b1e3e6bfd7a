"""One rank's part in a step: its pipeline stage's forward pass, and sampling if it has the logits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_inference.kernels.interface import Batch
from nemo_inference.runner.batch import AWAITED, EMBEDDED_AT, EMBEDDINGS, RowInputs, pack, unpack
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.sampler import SamplingMetadata, sample
from nemo_inference.runner.transfer import Arrays, Download, upload

if TYPE_CHECKING:  # they bring Megatron
    from nemo_inference.model.gpt import Model
    from nemo_inference.runner.cuda_graphs import CudaGraphRunner


class Pipe:
    """Carries hidden states between pipeline stages: over NCCL's `group` if there is one, else through host memory."""

    def __init__(self, ranks: Ranks, group: dist.ProcessGroup | None) -> None:
        self._ranks, self._group = ranks, group

    def open(self) -> None:
        """Send a dummy message. NCCL connects two ranks at their first one, which takes memory and may fail."""
        ranks = self._ranks
        with ranks.step():
            hidden = self.receive(1, 1) if ranks.coordinates.stage else torch.zeros(1, 1, device=ranks.device)
            if ranks.coordinates.stage < ranks.layout.pipeline - 1:
                self.send(hidden)
            hidden.item()  # waits for the device

    def receive(self, tokens: int, width: int) -> Tensor:
        ranks = self._ranks
        if not self._group:
            return upload(ranks.from_stage.receive(), ranks.device)["hidden"]
        hidden = torch.empty(tokens, width, device=ranks.device)
        dist.recv(hidden, group=self._group, group_src=ranks.coordinates.stage - 1)
        return hidden

    def send(self, hidden: Tensor) -> None:
        if self._group:
            dist.send(hidden, group=self._group, group_dst=self._ranks.coordinates.stage + 1)
        else:
            self._ranks.to_stage.send({"hidden": hidden.cpu().numpy()})


class Stage:
    """With `async_scheduling`, the sampling metadata that comes with a step is the previous step's. The tokens that
    it samples pass to this step on the device, so the host need not wait for them. Otherwise it is this step's."""

    def __init__(self, model: "Model", graph_runner: "CudaGraphRunner | None", pipe: Pipe) -> None:
        self.model, self.graph_runner = model, graph_runner
        self.async_scheduling = graph_runner is not None and model.is_first and model.is_last
        self._pipe = pipe
        self._logits = torch.empty(0)

    def run(self, step: Sequence[RowInputs], arrays: Arrays, samples: bool) -> Download | None:
        """The step may be empty. `arrays` has its images and, if this rank `samples`, the `SamplingMetadata`."""
        kernels, arrays = self.model.kernels, dict(arrays)
        if step:
            arrays["step"] = pack(step)
        sent, download = upload(arrays, kernels.device), None
        batch = unpack(arrays["step"], sent["step"]) if step else None
        if self.async_scheduling and samples:
            result = sample(kernels, self._logits, SamplingMetadata.from_arrays(sent))
            download = Download(result.arrays())
            if batch and result.tokens is not None and (pairs := sent.get(AWAITED)) is not None:
                batch.tokens[pairs[:, 0]] = result.tokens[pairs[:, 1]].clamp_(min=0)
        if not batch:
            return download
        logits = self.forward(batch, (sent[EMBEDDED_AT], sent[EMBEDDINGS]) if EMBEDDINGS in sent else None)
        if self.async_scheduling:
            self._logits = logits
            return download
        return Download(sample(kernels, logits, SamplingMetadata.from_arrays(sent)).arrays()) if samples else None

    def forward(self, batch: Batch, images: tuple[Tensor, Tensor] | None = None) -> Tensor:
        model = self.model
        if self.async_scheduling:
            model.tp_group.share(batch.tokens)
        hidden = None if model.is_first else self._pipe.receive(len(batch.tokens), model.shard.whole.hidden_size)
        # No graph replays a step with images.
        out = model(batch, images=images) if images else (self.graph_runner or model)(batch, hidden)
        if not model.is_last:
            self._pipe.send(out)
        return out

    def close(self) -> None:
        """Free the graphs and the KV cache, to make room for another model."""
        if self.graph_runner:
            self.graph_runner.release()
        self.model.kernels.allocate_cache(1)
