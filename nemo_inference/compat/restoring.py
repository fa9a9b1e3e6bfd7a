"""Loads a model as a NeMo script asks for it: by a path, a `Trainer` and perhaps an edited config."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pytorch_lightning import Trainer

from nemo_inference.checkpoints.formats import open_checkpoint, read_config
from nemo_inference.compat.keys import EXPERT, PIPELINE, TENSOR, check_size, dtype_of
from nemo_inference.compat.runtime import Runtime
from nemo_inference.compat.trainer import NLPDDPStrategy, settings_for
from nemo_inference.errors import StartupError
from nemo_inference.settings import DType

Override = str | os.PathLike[str] | Mapping[Any, Any] | None


def restore(
    path: str, trainer: Trainer | None, override: Override = None, hparams_file: str | None = None
) -> tuple[Runtime, DictConfig]:
    given = read_override(override)
    precision = (given or {}).get("precision") or (trainer and trainer.precision)
    settings = settings_for(path, dtype_of("precision", precision) if precision else DType.AUTO, trainer)
    if given is not None:
        stored = read_config(path, hparams_file)
        for key in PIPELINE, EXPERT, TENSOR:  # a size that is still as stored says how the files are cut, and no more
            if given.get(key) != stored.get(key):
                check_size(key, given.get(key), settings.tensor_parallel)
    checkpoint = open_checkpoint(path, hparams_file=hparams_file, config=given)
    if settings.tensor_parallel > 1:
        _forget_groups()
    runtime = Runtime(settings, checkpoint)
    if trainer and isinstance(trainer.strategy, NLPDDPStrategy):
        _start_groups(trainer.strategy)
    running = {TENSOR: settings.tensor_parallel, PIPELINE: 1} | ({"precision": precision} if precision else {})
    return runtime, OmegaConf.create({**(checkpoint.nemo_config or read_config(path)), **running})


def read_override(override: Override) -> dict[str, Any] | None:
    if override is None:
        return None
    try:
        config: Any = OmegaConf.load(os.fspath(override)) if isinstance(override, str | os.PathLike) else override
        values: Any = OmegaConf.to_container(OmegaConf.create(config), resolve=True)
        return dict(values.get("model", values))
    except Exception as error:  # YAML, OmegaConf and the file system each have their own
        raise StartupError(f"cannot use override_config_path: {' '.join(str(error).split())}") from error


def _start_groups(strategy: NLPDDPStrategy) -> None:
    """NeMo's scripts ask torch.distributed and Megatron for their rank, even where there is only one."""
    strategy.setup_environment()
    if not (state := _parallel_state()).model_parallel_is_initialized():
        state.initialize_model_parallel(strategy.world_size, create_gloo_process_groups=False)


def _forget_groups() -> None:
    """Megatron refuses to make a second model's groups while it knows of the first's, which stay usable."""
    if "megatron.core.parallel_state" in sys.modules:
        _parallel_state().destroy_model_parallel()


def _parallel_state() -> Any:
    from megatron.core import parallel_state

    return parallel_state
