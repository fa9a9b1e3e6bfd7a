"""One rank's side of loading and unloading LoRA adapters."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from nemo_inference.adapter import LoadAdapter, UnloadAdapter, adapter_name
from nemo_inference.checkpoints.adapters.formats import checksum, open_adapter
from nemo_inference.checkpoints.adapters.terms import Adapter
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.errors import InvalidRequestError
from nemo_inference.kernels.eager import EagerKernels
from nemo_inference.runner.adapter_check import check_adapter_kernels
from nemo_inference.runner.stage import Stage

log = logging.getLogger(__name__)


class AdapterLoader:
    def __init__(self, checkpoint: Checkpoint, stage: Stage) -> None:
        self._checkpoint, self._stage = checkpoint, stage
        self._is_checked = False

    @torch.inference_mode()
    def start(self, adapters: Mapping[str, Adapter]) -> None:
        """With those that the settings name, by id."""
        changes = [self._stage.model.adapters.add(id, self._pack(adapter)) for id, adapter in adapters.items()]
        self._capture_if(any(changes))

    def load(self, command: LoadAdapter) -> Callable[[], str]:
        """Applying it gives the adapter's checksum. Steps wait meanwhile, so nothing is downloaded."""
        held, name = self._stage.model.adapters, adapter_name(command.id)
        if name in map(adapter_name, held.numbers):
            raise InvalidRequestError("lora_name", f"{name} is already loaded")
        if not os.path.exists(os.path.expanduser(command.path)):
            raise InvalidRequestError("lora_path", f"there is no file or folder {command.path}")
        adapter = open_adapter(command.path, self._checkpoint)
        packed, digest = self._pack(adapter), checksum(adapter)

        def apply() -> str:
            self._capture_if(held.add(command.id, packed))
            return digest

        return apply

    def unload(self, command: UnloadAdapter) -> Callable[[], None]:
        if command.id not in (held := self._stage.model.adapters).numbers:
            raise InvalidRequestError("lora_name", f"{adapter_name(command.id)} is not loaded")
        return lambda: self._capture_if(held.remove(command.id))

    def _pack(self, adapter: Adapter) -> Any:
        if (kernels := self._stage.model.kernels).needs_check and not self._is_checked:
            assert isinstance(kernels, EagerKernels)
            check_adapter_kernels(kernels)
            self._is_checked = True
        return self._stage.model.adapters.pack(adapter)

    def _capture_if(self, is_needed: bool) -> None:
        if is_needed and (graphs := self._stage.graph_runner):
            try:
                graphs.capture_adapted()
            except torch.OutOfMemoryError:
                log.warning("there is no memory for more CUDA graphs, so some steps with adapters will be slower")
