"""One rank's part in a step: its pipeline stage's forward pass, and sampling if it has the logits."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_inference.kernels.interface import Batch
from nemo_inference.model.gpt import Model
from nemo_inference.model.tensor_parallel import TensorParallelGroup
from nemo_inference.runner.batch import AWAITED, EMBEDDED_AT, EMBEDDINGS, RowInputs, pack, unpack
from nemo_inference.runner.cuda_graphs import CudaGraphRunner
from nemo_inference.runner.draft_model import DraftModel
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.sampler import SamplingMetadata, sample
from nemo_inference.runner.transfer import Arrays, Download, upload


class Pipe:
    """Carries hidden states between pipeline stages: over NCCL's `group` if there is one, else through host memory.

    A stage's ranks all hold the same hidden state. Over NCCL each sends only its share, since the next stage is
    usually on another node, and that stage's ranks gather the shares over their faster links.
    """

    def __init__(self, ranks: Ranks, group: dist.ProcessGroup | None, tp_group: TensorParallelGroup) -> None:
        self._ranks, self._group, self._tp_group = ranks, group, tp_group

    def open(self) -> None:
        """Send a dummy message. NCCL connects two ranks at their first one, which takes memory and may fail."""
        ranks, size = self._ranks, (1, self._tp_group.size)
        with ranks.step():
            hidden = self.receive(*size) if ranks.coordinates.stage else torch.zeros(size, device=ranks.device)
            self._tp_group.all_reduce(hidden)
            if ranks.coordinates.stage < ranks.layout.pipeline - 1:
                self.send(hidden)
            hidden.sum().item()  # waits for the device

    def receive(self, tokens: int, width: int) -> Tensor:
        ranks = self._ranks
        if not self._group:
            return upload(ranks.from_stage.receive(), ranks.device)["hidden"]
        shares = self._shares(width)
        share = torch.empty(tokens * width // shares, device=ranks.device)
        dist.recv(share, group=self._group, group_src=ranks.coordinates.stage - 1)
        return (self._tp_group.all_gather(share) if shares > 1 else share).view(tokens, width)

    def send(self, hidden: Tensor) -> None:
        if self._group:
            shares = self._shares(hidden.shape[1])
            share = hidden.view(shares, -1)[self._tp_group.rank % shares]
            dist.send(share, group=self._group, group_dst=self._ranks.coordinates.stage + 1)
        else:
            self._ranks.to_stage.send({"hidden": hidden.cpu().numpy()})

    def _shares(self, width: int) -> int:
        return 1 if width % self._tp_group.size else self._tp_group.size


class Stage:
    """With `async_scheduling`, the sampling metadata that comes with a step is the previous step's. The tokens that
    it samples pass to this step on the device, so the host need not wait for them. Otherwise it is this step's."""

    def __init__(
        self,
        model: Model,
        graph_runner: CudaGraphRunner | None,
        pipe: Pipe,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.model, self.graph_runner, self.draft_model = model, graph_runner, draft_model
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
        """Let go of the graphs, the weights and the KV cache."""
        if self.graph_runner:
            self.graph_runner.release()
        if self.draft_model:
            self.draft_model.close()
        del self.model, self.graph_runner, self._logits
