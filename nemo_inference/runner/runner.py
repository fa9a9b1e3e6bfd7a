"""A model, loaded on every rank."""

import gc
import logging

import torch

from nemo_inference import __version__
from nemo_inference.adapter import OWN_ADAPTER, LoadAdapter, UnloadAdapter, adapter_name, named_adapters
from nemo_inference.checkpoints.adapters.formats import checksum, open_adapter
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.fingerprint import weights_fingerprint
from nemo_inference.checkpoints.quantization import WeightSizes, check_layout, quantize
from nemo_inference.errors import StartupError
from nemo_inference.kernels.choice import Backend
from nemo_inference.kernels.interface import Kernels
from nemo_inference.model.cache_groups import cache_groups
from nemo_inference.model.tp_invariance import check_invariance
from nemo_inference.runner.adapters import AdapterLoader
from nemo_inference.runner.batch import DeltaCodec
from nemo_inference.runner.commands import COMMAND, RankCommands
from nemo_inference.runner.draft_choice import open_draft
from nemo_inference.runner.loading import load_stage
from nemo_inference.runner.ranks import Ranks
from nemo_inference.runner.replica import DELTA, SAMPLE, Replica
from nemo_inference.runner.updates import WeightUpdates
from nemo_inference.settings import Quantize, Settings
from nemo_inference.step import BLOCK_TOKENS

log = logging.getLogger(__name__)


class ModelRunner:
    """Rank 0 gives steps to the `replicas`. The other ranks `follow`."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, backend: Backend | None = None) -> None:
        whole, layout = checkpoint.architecture, settings.layout
        whole.shard(layout.tensor), whole.stages(layout.pipeline)  # they refuse a layout before any rank starts
        check_layout(checkpoint, layout.tensor)
        if (stored := checkpoint.quantization) and settings.quantize != Quantize.NONE:
            effect = "rounds only the other matrices" if checkpoint.rounding == Quantize.NONE else "has no effect"
            log.warning("the model is stored as %s, so --quantize %s %s", stored, settings.quantize, effect)
        if settings.draft_model and layout.data > 1:  # `serve` makes each replica a job of its own
            raise StartupError("--draft-model goes with --data-parallel only in `serve`")
        sources = ({OWN_ADAPTER: checkpoint.adapter} if checkpoint.adapter else {}) | named_adapters(settings)
        adapters = {id: open_adapter(it.path, checkpoint, it.revision) for id, it in sources.items()}
        self.adapter_checksums = {adapter_name(id): checksum(it) for id, it in adapters.items()}
        backend = backend or Backend(settings, checkpoint.dtype)
        if whole.sum_segments:
            check_invariance(checkpoint, layout.tensor, backend.triton)
        self.warning = backend.warning
        if self.warning:
            log.warning(self.warning)
        self.ranks = ranks = Ranks(settings, backend.on_gpu)
        step_tokens = max(backend.step_tokens, settings.max_batch_size)
        with ranks.waiting():
            kernels = backend.kernels(ranks.device, ranks.threads)
            draft = open_draft(settings, checkpoint, backend, ranks)
            if ranks.size > 1:
                ranks.connect(rank_facts(checkpoint, settings, kernels) | {"the adapters": str(self.adapter_checksums)})
            threads = max(1, ranks.threads // torch.get_num_threads())  # of our own, each with all of torch's
            rounded = quantize(checkpoint, settings.quantize, ranks.device, threads)
            self.weight_sizes = WeightSizes(rounded)
            self.stage, cache = load_stage(rounded, settings, kernels, ranks, step_tokens, draft)
            (loader := AdapterLoader(checkpoint, self.stage)).start(adapters)
            ranks.barrier()
        self.commands = RankCommands(ranks)
        self.commands.handlers |= {LoadAdapter: loader.load, UnloadAdapter: loader.unload}
        self.updates = WeightUpdates(checkpoint, settings, ranks, self.stage, cache)
        self.commands.handlers |= self.updates.handlers()
        self.replicas = [Replica(n, ranks, self.stage, step_tokens, cache, self.commands) for n in range(layout.data)]
        self._codec = DeltaCodec()
        log.info(
            "loaded %s: %s, %s kernels on %s, %d rank(s) of %d thread(s), a KV cache of %d tokens%s",
            settings.model,
            str(backend.dtype).removeprefix("torch.") + _weights_in_words(checkpoint, settings),
            kernels.name,
            ranks.device.type,
            ranks.size,
            ranks.threads,
            cache.blocks // len(cache_groups(whole).windows) * BLOCK_TOKENS,
            f" and {cache.states} recurrent states" * bool(cache.states),
        )

    @torch.inference_mode()
    def follow(self) -> None:
        """Take part in rank 0's steps, until it says to stop."""
        ranks = self.ranks
        ranks.bind_thread()
        with ranks.working():
            while message := ranks.receive():
                if COMMAND in message:
                    self.commands.follow(message)
                    continue
                with ranks.step():
                    step = self._codec.decode(message.pop(DELTA)) if DELTA in message else []
                    if download := self.stage.run(step, message, samples=message.pop(SAMPLE, None) is not None):
                        ranks.to_rank[0].send(download.wait())

    def close(self) -> None:
        """Give the device's memory back, even if something still refers to this runner. No step may be in flight."""
        self.commands.handlers.clear()
        self.stage.close()
        gc.collect()  # Megatron's modules refer to each other
        if self.ranks.device.type == "cuda":
            torch.cuda.empty_cache()


def _weights_in_words(checkpoint: Checkpoint, settings: Settings) -> str:
    schemes = [name for name in (checkpoint.quantization, settings.quantize) if name and name != Quantize.NONE]
    return f" with {' and '.join(schemes)} weights" if schemes else ""


def rank_facts(checkpoint: Checkpoint, settings: Settings, kernels: Kernels) -> dict[str, object]:
    """What every rank must have alike. A model's path is not among them, since nodes may mount it differently."""
    device = torch.cuda.get_device_name(kernels.device) if kernels.device.type == "cuda" else "CPU"
    return {
        "the version of nemo-inference": __version__,
        "the layout": str(settings.layout),
        **{f"the model's {name}": value for name, value in weights_fingerprint(checkpoint).items()},
        "the dtype": str(kernels.dtype).removeprefix("torch."),
        "--expert-parallel": settings.expert_parallel,
        "--tp-invariant": settings.tp_invariant,
        "--quantize": str(settings.quantize),
        "the kernels (--kernels can choose a path that all have)": f"{kernels.name} on {device}",
        "the kernels' compiler": kernels.compiler,
        "--max-batch-size": settings.max_batch_size,
        "--kv-cache-tokens": settings.kv_cache_tokens,
        "--rank-timeout": settings.rank_timeout,
    }
