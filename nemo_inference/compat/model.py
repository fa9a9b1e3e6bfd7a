"""`MegatronGPTModel`, and the function and the server that take one."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, Self

from flask import Flask
from omegaconf import DictConfig, OmegaConf
from pytorch_lightning import LightningModule, Trainer

from nemo_inference.checkpoints.formats import read_config
from nemo_inference.compat import calls
from nemo_inference.compat.calls import LengthParam, OutputType, SamplingParam
from nemo_inference.compat.restoring import Override, read_override, restore
from nemo_inference.compat.runtime import Runtime
from nemo_inference.errors import as_value_errors
from nemo_inference.frontend.logs import log_only_errors, set_up_log
from nemo_inference.server.listener import Listener
from nemo_inference.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

AnyPath = str | os.PathLike[str]


@dataclass
class NLPSaveRestoreConnector:
    """If `model_extracted_dir` is set, the model is read from that folder in place of `restore_path`."""

    model_extracted_dir: AnyPath | None = None


class _NemoTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_id, self.eos_id, self.vocab_size = tokenizer.bos_id, tokenizer.eos_id, tokenizer.size

    def text_to_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def ids_to_text(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([int(id) for id in ids])

    def ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self._tokenizer.spelling(int(id)) for id in ids]


class MegatronGPTModel(LightningModule):
    """Made by `restore_from` or `load_from_checkpoint`. The engine holds the weights, so it has no parameters."""

    def __init__(self, runtime: Runtime, cfg: DictConfig, trainer: Trainer | None) -> None:
        super().__init__()
        self._runtime = runtime
        self._inference_config: Mapping[str, Any] | None = None
        self.cfg = cfg
        self.tokenizer = _NemoTokenizer(runtime.frontend.tokenizer)
        self.trainer = trainer
        self.to(runtime.ranks.device)

    @classmethod
    def restore_from(
        cls,
        restore_path: AnyPath,
        override_config_path: Override = None,
        map_location: object = None,
        strict: bool = True,
        return_config: bool = False,
        save_restore_connector: NLPSaveRestoreConnector | None = None,
        trainer: Trainer | None = None,
        validate_access_integrity: bool = True,
    ) -> Any:
        """The model, on each of the trainer's devices; or with `return_config`, its OmegaConf config."""
        path = os.fspath((save_restore_connector and save_restore_connector.model_extracted_dir) or restore_path)
        with as_value_errors():
            if return_config:
                given = read_override(override_config_path)
                return OmegaConf.create(read_config(path) if given is None else given)
            _log_unused(map_location, strict, validate_access_integrity)
            return cls(*restore(path, trainer, override=override_config_path), trainer)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: AnyPath,
        map_location: object = None,
        hparams_file: AnyPath | None = None,
        strict: bool = True,
        trainer: Trainer | None = None,
    ) -> Self:
        _log_unused(map_location, strict)
        with as_value_errors():
            hparams = None if hparams_file is None else os.fspath(hparams_file)
            return cls(*restore(os.fspath(checkpoint_path), trainer, hparams_file=hparams), trainer)

    def cuda(self, device: object = None) -> Self:
        """The weights are on their device already."""
        return self

    def generate(
        self,
        inputs: Any,
        length_params: LengthParam | None,
        sampling_params: SamplingParam | None = None,
        *,
        strategy: None = None,
    ) -> OutputType | None:
        """Call it on every rank. With `compute_logprob` it scores the inputs instead."""
        return self._generate_or_score(inputs, calls.keywords(length_params, sampling_params) | {"strategy": strategy})

    def set_inference_config(self, inference_config: Mapping[str, Any] | None) -> None:
        """Keywords of the function `generate`, for `trainer.predict`."""
        self._inference_config = inference_config

    def get_inference_config(self) -> Mapping[str, Any] | None:
        return self._inference_config

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> OutputType | None:
        if (config := self._inference_config) is None:
            return None
        return self._generate_or_score(batch, {**config, "greedy": True} if config.get("compute_logprob") else config)

    def _generate_or_score(self, inputs: Any, keywords: Mapping[str, Any]) -> OutputType | None:
        if not keywords.get("compute_logprob"):
            return generate(self, inputs, **keywords)
        with as_value_errors():
            results = self._runtime.generate(inputs, {**keywords, **calls.SCORING})
            return results and calls.scores(self._runtime.frontend.tokenizer, results, inputs)


def _log_unused(map_location: object, strict: bool, validate_access_integrity: bool = True) -> None:
    if map_location is not None:
        log.info("map_location has no effect: each rank loads its part onto its own device")
    if not (strict and validate_access_integrity):
        log.warning("strict=False and validate_access_integrity=False have no effect: every tensor is checked")


def generate(model: MegatronGPTModel, inputs: Any = None, **keywords: Any) -> OutputType | None:
    """Takes `/generate`'s fields as keywords. Ranks other than 0 may call it with the model alone."""
    with as_value_errors():
        results = model._runtime.generate(inputs, keywords)
    return results and calls.reply(model._runtime.frontend.tokenizer, results)


class MegatronServer:
    """Serves all of `nemo-inference serve`'s routes but the Batch API's."""

    def __init__(self, model: MegatronGPTModel, inference_strategy: None = None) -> None:
        if inference_strategy is not None:
            raise ValueError("inference_strategy: inference strategies are not supported")
        self._runtime = model._runtime

    @cached_property
    def app(self) -> Flask:
        """From its first use, the other ranks stay in `generate(model)` until the program ends."""
        return self._runtime.open_app()

    def run(self, url: str, port: int = 5000) -> NoReturn:
        """`url` is the host to bind. Ctrl-C or SIGTERM stops every rank, by `SystemExit`."""
        set_up_log()
        if not (leads := self._runtime.ranks.rank == 0):
            log_only_errors()
        with as_value_errors():
            listener = Listener(url, port) if leads else None
            self._runtime.serve(self.app, listener)
