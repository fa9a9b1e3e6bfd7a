"""One rank's part in a step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_inference.kernels.interface import Batch
from nemo_inference.runner.batch import EMBEDDED_AT, EMBEDDINGS, Piece, pack, unpack
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.sampler import answer
from nemo_inference.runner.transfer import Arrays, Download, upload

if TYPE_CHECKING:  # they bring Megatron
    from nemo_inference.model.gpt import Model
    from nemo_inference.runner.cuda_graphs import CudaGraphRunner


class Pipe:
    """Carries the residual stream from stage to stage: over NCCL's `group` if there is one, else through the hosts."""

    def __init__(self, ranks: Ranks, group: dist.ProcessGroup | None) -> None:
        self._ranks, self._group = ranks, group

    def open(self) -> None:
        """NCCL connects two ranks at their first message. That may fail and takes memory, so no caller's is first."""
        ranks = self._ranks
        with ranks.step():
            hidden = self.take(1, 1) if ranks.coordinates.stage else torch.zeros(1, 1, device=ranks.device)
            if ranks.coordinates.stage < ranks.layout.pipeline - 1:
                self.give(hidden)
            hidden.item()  # waits for the device

    def take(self, tokens: int, width: int) -> Tensor:
        ranks = self._ranks
        if not self._group:
            return upload(ranks.from_stage.receive(), ranks.device)["hidden"]
        hidden = torch.empty(tokens, width, device=ranks.device)
        dist.recv(hidden, group=self._group, group_src=ranks.coordinates.stage - 1)
        return hidden

    def give(self, hidden: Tensor) -> None:
        if self._group:
            dist.send(hidden, group=self._group, group_dst=self._ranks.coordinates.stage + 1)
        else:
            self._ranks.to_stage.send({"hidden": hidden.cpu().numpy()})


class Stage:
    """With `looks_ahead`, the questions that come with a step are about the step before. Its tokens then pass
    to this step on the device, so the host need not wait for them. Otherwise they are about this step."""

    def __init__(self, model: "Model", replay: "CudaGraphRunner | None", pipe: Pipe) -> None:
        self.model, self.replay = model, replay
        self.looks_ahead = replay is not None and model.is_first and model.is_last
        self._pipe = pipe
        self._logits = torch.empty(0)

    def run(self, step: Sequence[Piece], arrays: Arrays, asked: bool) -> Download | None:
        """The step may be empty. `arrays` has its images and, if `asked`, questions, whose answers are returned."""
        kernels, arrays = self.model.kernels, dict(arrays)
        if step:
            arrays["step"] = pack(step)
        sent, download = upload(arrays, kernels.device), None
        batch = unpack(arrays["step"], sent["step"]) if step else None
        if self.looks_ahead and asked:
            download = Download(answers := answer(kernels, self._logits, sent))
            if batch and (pairs := sent.get("awaited")) is not None:
                batch.tokens[pairs[:, 0]] = answers["tokens"][pairs[:, 1]].clamp_(min=0)
        if not batch:
            return download
        logits = self.forward(batch, (sent[EMBEDDED_AT], sent[EMBEDDINGS]) if EMBEDDINGS in sent else None)
        if self.looks_ahead:
            self._logits = logits
            return download
        return Download(answer(kernels, logits, sent)) if asked else None

    def forward(self, batch: Batch, images: tuple[Tensor, Tensor] | None = None) -> Tensor:
        model = self.model
        if self.looks_ahead:
            model.tp_group.share(batch.tokens)
        hidden = None if model.is_first else self._pipe.take(len(batch.tokens), model.shard.whole.width)
        # No graph replays a step with images.
        out = model(batch, images=images) if images else (self.replay or model)(batch, hidden)
        if not model.is_last:
            self._pipe.give(out)
        return out

    def close(self) -> None:
        """Give the graphs and the cache back, to make room for another model."""
        if self.replay:
            self.replay.release()
        self.model.kernels.allocate_cache(1)
