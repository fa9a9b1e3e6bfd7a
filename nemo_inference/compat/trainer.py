"""What NeMo's scripts give to Lightning's `Trainer`, and what a `Trainer` then means for loading a model."""

import os
import signal
import sys
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from lightning_fabric.plugins.environments import LightningEnvironment
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks.progress.tqdm_progress import Tqdm, TQDMProgressBar
from pytorch_lightning.strategies import DDPStrategy

from nemo_inference.cluster import launcher
from nemo_inference.cluster.job import Job, join, start_lone_group
from nemo_inference.compat.keys import WORLD, timeout
from nemo_inference.errors import StartupError
from nemo_inference.parallel import Layout
from nemo_inference.settings import DType, KernelChoice, Settings


class _Environment(LightningEnvironment):
    """Lightning's SLURM environment would, in a batch script's shell, wait for ranks that only `srun` starts."""

    @property
    def creates_processes_externally(self) -> bool:
        return launcher.assigned() is not None

    def local_rank(self) -> int:
        return mine.local_rank if (mine := launcher.assigned()) else 0

    def node_rank(self) -> int:
        return mine.node if (mine := launcher.assigned()) else launcher.node_rank()

    def teardown(self) -> None:
        """WORLD_SIZE stays, for the next model."""


class NLPDDPStrategy(DDPStrategy):
    """All of the trainer's devices share one model, so each is given every batch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cluster_environment = self.cluster_environment or _Environment()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": 1, "rank": 0}

    def _configure_launcher(self) -> None:
        if self.world_size > 1:  # a launcher would leave its variables in the environment, and refuse a notebook
            if not launcher.assigned():
                launcher.forget_rank()
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if self.world_size > 1:
            _join(self).start_group(self.root_device)
        elif not dist.is_initialized():
            start_lone_group(on_gpu=self.root_device.type == "cuda")
        super().setup_distributed()

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._on_sigterm = signal.getsignal(signal.SIGTERM)

    def on_predict_start(self) -> None:
        """Lightning has just taken SIGTERM. It would go on predicting, or wait in a broadcast that no rank joins."""
        with suppress(TypeError, ValueError):  # a handler that is not Python's, or not the main thread
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        """Without the watchdog, a barrier would wait half an hour for a rank that is lost."""
        if self.world_size > 1 and dist.is_initialized():
            with _join(self).watchdog.watching_ranks(timeout("join_timeout")):
                super().barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Sends JSON, because Lightning's broadcast would unpickle what it read from a socket."""
        if self.world_size == 1 or not dist.is_initialized():
            return obj
        with (job := _join(self)).watchdog.watching_ranks(timeout("join_timeout")):
            if self.global_rank != src:
                return job.exchange(None)[src]
            job.exchange(os.fspath(obj) if isinstance(obj, os.PathLike) else obj)
        return obj


def _join(strategy: NLPDDPStrategy) -> Job:
    return join(strategy.world_size, WORLD, strategy.num_nodes, timeout("join_timeout"))


class CustomProgressBar(TQDMProgressBar):
    """Draws on standard error, so that standard output holds the results alone."""

    def init_predict_tqdm(self) -> Tqdm:
        return Tqdm(desc=self.predict_description, disable=self.is_disabled, dynamic_ncols=True, file=sys.stderr)


def check_trainer(trainer: Trainer) -> None:
    """Also meets the ranks that a launcher has started, so that they learn at once if this one fails to load."""
    devices, device = trainer.num_devices, trainer.strategy.root_device.type
    if device not in ("cpu", "cuda"):
        raise StartupError(f"the accelerator {device} is not supported; use gpu or cpu")
    if device == "cuda" and trainer.device_ids != list(range(devices)):
        raise StartupError(f"devices={trainer.device_ids}: give their number, and choose with CUDA_VISIBLE_DEVICES")
    if (ranks := devices * trainer.num_nodes) > 1:
        if not isinstance(trainer.strategy, NLPDDPStrategy):
            raise StartupError(f"a Trainer with {ranks} devices needs strategy=NLPDDPStrategy()")
        if launcher.assigned():
            _join(trainer.strategy)


def settings_for(model: str, dtype: DType, trainer: Trainer | None, layout: Layout, experts: int = 1) -> Settings:
    on_cpu = trainer is not None and trainer.strategy.root_device.type == "cpu"
    return Settings(
        model,
        dtype=dtype,
        kernels=KernelChoice.CPU if on_cpu and torch.cuda.is_available() else KernelChoice.AUTO,
        tensor_parallel=layout.tensor,
        pipeline_parallel=layout.pipeline,
        data_parallel=layout.data,
        expert_parallel=experts > 1,
        nodes=trainer.num_nodes if trainer else 1,
        join_timeout=timeout("join_timeout"),
        rank_timeout=timeout("rank_timeout"),
    )
