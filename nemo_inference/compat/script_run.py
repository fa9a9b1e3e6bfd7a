"""The script's work: load the model that its config names, and print the replies to its prompts."""

import logging
import math
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.warnings import PossibleUserWarning
from omegaconf import DictConfig
from pydantic_core import to_jsonable_python
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.cluster import launcher
from nemo_inference.compat import calls
from nemo_inference.compat.keys import DATA, PIPELINE, TENSOR, WORLD, dtype_of, expert_ranks, layout_of
from nemo_inference.compat.model import MegatronGPTModel
from nemo_inference.compat.runtime import Runtime
from nemo_inference.compat.script_config import ScriptConfig, TrainerConfig
from nemo_inference.compat.trainer import CustomProgressBar, NLPDDPStrategy, check_trainer, settings_for
from nemo_inference.engine.call import Caller
from nemo_inference.errors import InvalidRequestError, StartupError
from nemo_inference.parallel import Layout
from nemo_inference.protocols.nemo import generation
from nemo_inference.protocols.nemo.schemas import GenerateOptions, Sentence
from nemo_inference.settings import DType

log = logging.getLogger(__name__)

_RULE = "*" * 27
_PRINTED = 2  # prompts in each printed dict, as NeMo's batches had
_COMPUTED = 1024  # prompts that the engine is given at once


def load(config: ScriptConfig) -> tuple[Trainer, Runtime]:
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", PossibleUserWarning)  # advice on training, such as to load data with more workers
    warnings.filterwarnings("ignore", module="pytorch_lightning", category=FutureWarning)
    on_gpu, dtype = _choose_device(config.trainer)
    trainer = _trainer(config.trainer, on_gpu)
    if not dist.is_initialized():
        launcher.check_size(trainer.num_devices * trainer.num_nodes, WORLD, trainer.num_nodes)
    check_trainer(trainer)
    checkpoint = open_checkpoint(config.model, hparams_file=None if config.gpt_model_file else config.hparams_file)
    experts = expert_ranks(config.expert_model_parallel_size, checkpoint.architecture)
    layout = _layout(config, checkpoint.nemo_config, trainer, experts)
    return trainer, Runtime(settings_for(config.model, dtype, trainer, layout, experts), checkpoint)


def _choose_device(config: TrainerConfig) -> tuple[bool, DType]:
    dtype = dtype_of("trainer.precision", config.precision)
    if config.accelerator != "cpu" and torch.cuda.is_available():
        return True, dtype
    changes = []
    if config.accelerator in ("gpu", "cuda"):
        changes.append(f"there is no GPU, so trainer.accelerator={config.accelerator} runs on the CPU")
    if dtype is DType.FLOAT16:
        changes.append(f"trainer.precision={config.precision} runs as float32")
        dtype = DType.FLOAT32
    if changes:
        log.info("%s", ", and ".join(changes))
    return False, dtype


def _trainer(config: TrainerConfig, on_gpu: bool) -> Trainer:
    """The precision is the engine's business, so Lightning is not told of it."""
    arguments = config.model_dump(exclude={"precision"})
    arguments["accelerator"] = "cuda" if on_gpu else "cpu"
    if not on_gpu:  # Lightning takes these two forms only for GPUs
        devices = config.devices
        arguments["devices"] = len(devices) if isinstance(devices, list) else 1 if devices == -1 else devices
    arguments["callbacks"] = [CustomProgressBar()] if config.enable_progress_bar else []
    try:
        return Trainer(strategy=NLPDDPStrategy(), **arguments)
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise StartupError(f"trainer: {' '.join(str(error).split())}") from None


def _layout(config: ScriptConfig, stored: Mapping[str, Any], trainer: Trainer, experts: int) -> Layout:
    sizes, world = config.model_dump(include={TENSOR, PIPELINE, DATA}), (trainer.num_devices, trainer.num_nodes)
    try:
        return layout_of(sizes, stored, *world, experts)
    except StartupError:
        # If any of its three sizes was negative, NeMo put a legacy archive's own in place of those given.
        least = min(sizes[TENSOR], sizes[PIPELINE], config.pipeline_model_parallel_split_rank or 0)
        saved = Layout(stored.get(TENSOR) or 1, stored.get(PIPELINE) or 1)
        is_legacy = config.gpt_model_file and stored and not stored.get("mcore_gpt")
        if not (is_legacy and least < 0 and sizes[DATA] == 1 and saved.size == math.prod(world)):
            raise
    log.info("the parallel sizes given make way for the legacy archive's own, %s", saved)
    return saved


def predict(trainer: Trainer, runtime: Runtime, prompts: Mapping[str, Sentence], options: GenerateOptions) -> None:
    try:  # now, so that an error names its line and costs no generation
        checked = options.model_copy(update=calls.SCORING if options.compute_logprob else {})
        runtime.frontend.prepare(generation.to_request(prompts, checked), Caller())
    except InvalidRequestError:
        if runtime.ranks.rank == 0:
            raise
        return
    model = MegatronGPTModel(runtime, DictConfig({}), trainer)
    model.set_inference_config(options.model_dump())
    size = _COMPUTED if options.scoring is None else _PRINTED  # a batch's tensors are as wide as its longest row
    loader: DataLoader[Any] = DataLoader(to_jsonable_python([*prompts.values()]), batch_size=size, collate_fn=list)
    replies: Any = trainer.predict(model, loader)
    if runtime.ranks.rank == 0:
        text, encoding = repr([part for reply in replies for part in _parts(reply)]), sys.stdout.encoding or "utf-8"
        print(_RULE, text.encode(encoding, "backslashreplace").decode(encoding), _RULE, sep="\n")  # in any locale


def _parts(reply: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for first in range(0, len(reply["sentences"]), _PRINTED):
        yield {key: None if rows is None else rows[first : first + _PRINTED] for key, rows in reply.items()}
