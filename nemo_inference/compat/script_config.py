"""The script's command line, composed by Hydra and checked. No torch."""

import argparse
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from hydra import compose, initialize_config_dir
from hydra.errors import OverrideParseException
from omegaconf import OmegaConf
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nemo_inference.compat.keys import KERNEL_KEYWORDS, dtype_of
from nemo_inference.compat.web_server import WebConfig
from nemo_inference.errors import StartupError
from nemo_inference.protocols.nemo.schemas import GenerateOptions, Sentence
from nemo_inference.protocols.validation import first_problem

log = logging.getLogger(__name__)

_DEFAULTS = Path(__file__).parent / "conf" / "megatron_gpt_inference.yaml"

# Patterns for a key's last part. What is neither here nor in the config file is refused.
_TUNING = (
    *KERNEL_KEYWORDS,
    "*_batch_size",
    "*_dropout",
    "*_fusion",
    "*_overlap",
    "activations_checkpoint_*",
    "apply_query_key_layer_scaling",
    "attention_backend",
    "cluster_type",
    "dist_ckpt_*",
    "enable_cuda_graph",
    "grad_*",
    "gradient_*",
    "mcore_gpt",
    "megatron_amp_O2",
    "overlap_*",
    "persist_layer_norm",
    "pipeline_model_parallel_split_rank",
    "sequence_parallel",
    "transformer_engine",
    "use_cpu_initialization",
)
_TRAINING = ("exp_manager", "optim")
_SPEAKERS = ("chatbot_config.user", "chatbot_config.assistant", "chatbot_config.system")
# These go to Lightning like the rest of `trainer`, and it acts on them when it predicts.
_PREDICTING = ("accelerator", "devices", "num_nodes", "precision", "logger", "profiler", "enable_progress_bar")
_NOT_FOR_THE_TRAINER = ("strategy", "plugins", "callbacks", "limit_predict_batches", "fast_dev_run")


class TrainerConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    accelerator: Literal["gpu", "cuda", "cpu", "auto"]
    devices: Any
    num_nodes: int = Field(ge=1)
    precision: Any
    enable_progress_bar: bool = True


class ScriptConfig(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    gpt_model_file: str | None
    checkpoint_dir: str | None
    checkpoint_name: str | None
    hparams_file: str | None
    trainer: TrainerConfig
    tensor_model_parallel_size: int
    pipeline_model_parallel_size: int
    pipeline_model_parallel_split_rank: int | None
    data_parallel_size: int
    expert_model_parallel_size: int = 1
    prompts: list[Sentence] | None
    prompts_jsonl: str | None
    inference: GenerateOptions
    server: bool
    host: str
    port: int = Field(ge=0, le=65535)
    web_server: bool
    share: bool | None = None

    @property
    def model(self) -> str:
        return self.gpt_model_file or os.path.join(self.checkpoint_dir or "", self.checkpoint_name or "")


def read(arguments: Sequence[str]) -> tuple[ScriptConfig, WebConfig | None]:
    """The page's keys are checked only if there is to be a page."""
    defaults: Any = OmegaConf.to_container(OmegaConf.load(_DEFAULTS))
    values = _compose(arguments, defaults)
    keys, usual = dict(_leaves(values)), dict(_leaves(defaults))
    if isinstance(inference := values.get("inference"), dict):
        values["inference"] = {key: value for key, value in inference.items() if not _only_tuned(key)}
    try:
        config = ScriptConfig.model_validate(values)
        web = WebConfig.model_validate(values) if config.server and config.web_server else None
    except ValidationError as error:
        raise StartupError(str(first_problem(error))) from None
    changed = [key for key, value in keys.items() if key not in usual or usual[key] != value]
    _check(config, changed)
    if web:
        _check_page(config, web)
    if unused := [key for key in changed if _has_no_effect(config, web, key)]:
        log.info("these keys have no effect here: %s", ", ".join(unused))
    return config, web


def _compose(arguments: Sequence[str], defaults: dict[str, Any]) -> dict[str, Any]:
    """Avoids `hydra.main`, which copies the command line, prompts and all, to a folder and into its errors."""
    parser = argparse.ArgumentParser(
        description="Generate text from a checkpoint, or serve it, as NeMo's script did.",
        epilog=_DEFAULTS.read_text(encoding="utf-8"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as Hydra reads them")
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", help="the folder of your own config file")
    parser.add_argument("--config-name", "-cn", default=_DEFAULTS.stem, help="its name")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the config, and exit")
    given = parser.parse_intermixed_args(arguments)
    try:
        with initialize_config_dir(os.path.abspath(given.config_path or _DEFAULTS.parent), version_base="1.3"):
            config = OmegaConf.merge(defaults if given.config_path else {}, compose(given.config_name, given.overrides))
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OverrideParseException as error:
        raise StartupError(
            f"cannot parse the argument for {error.override.partition('=')[0]:.80}; write key=value, and quote text "
            """that has punctuation or accents twice, as in 'prompts=["Hi, café"]' or 'checkpoint_name="a=1.ckpt"'"""
        ) from None
    except Exception as error:  # Hydra, OmegaConf and YAML each have their own
        raise StartupError(f"cannot compose the config: {' '.join(str(error).split())}") from None
    if given.cfg:
        print(OmegaConf.to_yaml(config), end="")
        raise SystemExit(0)
    return dict(values)


def _leaves(values: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{within}{key}.")
        else:
            yield f"{within}{key}", value


def _check(config: ScriptConfig, changed: Sequence[str]) -> None:
    for key in changed:
        group, _, name = key.partition(".")
        known = group in (*ScriptConfig.model_fields, *WebConfig.model_fields) or _only_tuned(key)
        if not known or (group == "trainer" and name.partition(".")[0] in _NOT_FOR_THE_TRAINER):
            raise StartupError(f"the key {key} is not supported")
    if config.share:
        raise StartupError("share=True: a public link is not supported; reach the page through a tunnel or a proxy")
    dtype_of("trainer.precision", config.trainer.precision)
    if not (config.gpt_model_file or config.checkpoint_dir):
        raise StartupError("need at least a nemo file or checkpoint dir: set gpt_model_file or checkpoint_dir")
    if not (config.gpt_model_file or config.checkpoint_name):
        raise StartupError("checkpoint_dir needs checkpoint_name")


def _check_page(config: ScriptConfig, web: WebConfig) -> None:
    if web.web_port == config.port != 0:
        raise StartupError(f"web_port={web.web_port} must differ from port, which has no login")
    if web.chat and web.chatbot_config.value:
        raise StartupError("chatbot_config.value=True: SteerLM's labels are not supported on the page")


def _only_tuned(key: str) -> bool:
    """Whether the key is for NeMo's training or its kernels."""
    *groups, name = key.split(".")
    return any(group in _TRAINING for group in groups) or any(fnmatchcase(name, pattern) for pattern in _TUNING)


def _has_no_effect(config: ScriptConfig, web: WebConfig | None, key: str) -> bool:
    group, _, name = key.partition(".")
    if group == "chatbot_config":
        return not (web and web.chat and key in _SPEAKERS)
    idle = ["prompts", "prompts_jsonl", "inference"] if config.server else ["host", "port", "web_server"]
    idle += () if web else WebConfig.model_fields
    idle += ("checkpoint_dir", "checkpoint_name", "hparams_file") if config.gpt_model_file else ()
    return group in idle or _only_tuned(key) or (group == "trainer" and name not in _PREDICTING)
