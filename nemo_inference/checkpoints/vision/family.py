"""What a family of models that take images provides. Its language model is one of `huggingface/families`."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from nemo_inference.checkpoints.huggingface.weights import read_tensors
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import explained
from nemo_inference.tokenization.tokenizer import Tokenizer


class Vision(ABC):
    """The chat template writes one `placeholder` for each image, which gives way to the image's `spelling`.
    There, each tile has a run of placeholders, one for each of its embeddings.

    With `one_tile`, an image is not cut up, whatever its size.
    """

    text_base: ClassVar[str]  # in the weights, before every name of the language model's but the output layer's
    tower_bases: ClassVar[tuple[str, ...]]  # before those of each module of the tower

    def __init__(self, folder: Path, config: Any, tokenizer: Tokenizer) -> None:
        self.folder, self.config, self.tokenizer = folder, config, tokenizer
        self.placeholder: int = config.image_token_id
        if tokenizer.special_id(tokenizer.spelling(self.placeholder)) is None:  # or a message could spell it out
            raise StartupError(f"image_token_id, {self.placeholder}, is not one of the tokenizer's special tokens")

    @abstractmethod
    def spelling(self, width: int, height: int, one_tile: bool) -> str: ...

    @abstractmethod
    def tiles(self, image: Image, one_tile: bool) -> Tensor:
        """The tower's inputs, all of one shape. The image is RGB."""

    @abstractmethod
    def modules(self) -> list[nn.Module]:
        """The tower with no weights: one module for each of `tower_bases`."""

    @abstractmethod
    def embed(self, modules: list[nn.Module], tile: Tensor) -> Tensor:
        """[tokens, the language model's width]."""

    def load(self, device: torch.device, dtype: torch.dtype) -> list[nn.Module]:
        from transformers.initialization import no_init_weights

        with explained(f"cannot load the vision tower in {self.folder}"):
            with no_init_weights():
                modules = self.modules()
            for base, module in zip(self.tower_bases, modules, strict=True):
                module.requires_grad_(False).eval().to(device, dtype)
                read_tensors(self.folder, base, into=module.state_dict())
        return modules
