"""Loads a model as a NeMo script asks for it: by a path, a `Trainer` and perhaps an edited config."""

import os
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pytorch_lightning import Trainer

from nemo_inference.checkpoints.formats import open_checkpoint, read_config
from nemo_inference.compat.keys import EXPERT, PIPELINE, TENSOR, dtype_of, expert_ranks, layout_of
from nemo_inference.compat.runtime import Runtime
from nemo_inference.compat.trainer import NLPDDPStrategy, check_trainer, settings_for
from nemo_inference.errors import StartupError
from nemo_inference.parallel import RANK_ORDER, Layout
from nemo_inference.settings import DType

Override = str | os.PathLike[str] | Mapping[Any, Any] | None


def restore(
    path: str, trainer: Trainer | None, override: Override = None, hparams_file: str | None = None
) -> tuple[Runtime, DictConfig]:
    given = read_override(override)
    precision = (given or {}).get("precision") or (trainer and trainer.precision)
    dtype = dtype_of("precision", precision) if precision else DType.AUTO
    if trainer:
        check_trainer(trainer)
    stored = {} if given is None else read_config(path, hparams_file)
    # A size that is still as stored says how the files are cut, and no more.
    sizes = {key: size for key, size in (given or {}).items() if size != stored.get(key)}
    checkpoint = open_checkpoint(path, hparams_file=hparams_file, config=given)
    experts = expert_ranks(sizes.get(EXPERT), checkpoint.architecture)
    devices, nodes = (trainer.num_devices, trainer.num_nodes) if trainer else (1, 1)
    layout = layout_of(sizes, checkpoint.nemo_config, devices, nodes, experts)
    runtime = Runtime(settings_for(path, dtype, trainer, layout, experts), checkpoint)
    if trainer and isinstance(trainer.strategy, NLPDDPStrategy):
        _start_groups(trainer.strategy, layout)
    running: dict[str, Any] = {TENSOR: layout.tensor // experts, PIPELINE: layout.pipeline}
    running |= {"precision": precision} if precision else {}
    running |= {EXPERT: experts} if checkpoint.architecture.layers[-1].experts else {}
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


def _start_groups(strategy: NLPDDPStrategy, layout: Layout) -> None:
    """NeMo's scripts ask torch.distributed and Megatron for their rank, even where there is only one."""
    from megatron.core import parallel_state

    strategy.setup_environment()
    if layout.size > 1:
        parallel_state.destroy_model_parallel()  # an earlier model's
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            layout.tensor, layout.pipeline, order=RANK_ORDER, create_gloo_process_groups=False
        )
