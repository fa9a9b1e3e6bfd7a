"""What NeMo's scripts give to Lightning's `Trainer`, and what a `Trainer` then means for loading a model."""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from lightning_fabric.plugins.environments import LightningEnvironment
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks.progress.tqdm_progress import Tqdm, TQDMProgressBar
from pytorch_lightning.strategies import DDPStrategy

from nemo_inference.errors import StartupError
from nemo_inference.runner.ranks import start_lone_group
from nemo_inference.settings import DType, KernelChoice, Settings


class NLPDDPStrategy(DDPStrategy):
    """All of the trainer's devices share one model, so each is given every batch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Inside a SLURM job Lightning would wait for ranks that only `srun` starts.
        self.cluster_environment = self.cluster_environment or LightningEnvironment()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": 1, "rank": 0}

    def _configure_launcher(self) -> None:
        if self.world_size > 1:  # a launcher would leave its variables in the environment, and refuse a notebook
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if self.world_size == 1 and not dist.is_initialized():
            start_lone_group(on_gpu=self.root_device.type == "cuda")
        super().setup_distributed()


class CustomProgressBar(TQDMProgressBar):
    """Draws on standard error, so that standard output holds the results alone."""

    def init_predict_tqdm(self) -> Tqdm:
        return Tqdm(desc=self.predict_description, disable=self.is_disabled, dynamic_ncols=True, file=sys.stderr)


def settings_for(model: str, dtype: DType, trainer: Trainer | None) -> Settings:
    """One tensor-parallel rank for each of the trainer's devices."""
    if trainer is None:
        return Settings(model, dtype=dtype)
    ranks, device = trainer.num_devices, trainer.strategy.root_device.type
    if trainer.num_nodes > 1:
        raise StartupError(f"num_nodes={trainer.num_nodes}: several nodes are not supported")
    if ranks > 1 and not isinstance(trainer.strategy, NLPDDPStrategy):
        raise StartupError(f"a Trainer with {ranks} devices needs strategy=NLPDDPStrategy()")
    if ranks > 1 and int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and "LOCAL_RANK" not in os.environ:
        raise StartupError("srun's tasks cannot be the ranks; run one task, which starts the others")
    if device not in ("cpu", "cuda"):
        raise StartupError(f"the accelerator {device} is not supported; use gpu or cpu")
    if device == "cuda" and trainer.device_ids != list(range(ranks)):
        raise StartupError(f"devices={trainer.device_ids}: give their number, and choose with CUDA_VISIBLE_DEVICES")
    kernels = KernelChoice.CPU if device == "cpu" and torch.cuda.is_available() else KernelChoice.AUTO
    return Settings(model, dtype=dtype, kernels=kernels, tensor_parallel=ranks)
