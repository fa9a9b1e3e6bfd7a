"""Idefics3 and SmolVLM: a grid of square tiles, and then the whole image as one more."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn

from nemo_inference.checkpoints.vision.family import Vision
from nemo_inference.errors import StartupError
from nemo_inference.tokenization.tokenizer import Tokenizer


class Idefics3(Vision):
    text_base = "model.text_model."
    tower_bases = ("model.vision_model.", "model.connector.")

    def __init__(self, folder: Path, config: Any, tokenizer: Tokenizer) -> None:
        super().__init__(folder, config, tokenizer)
        self._cutter: Any = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        side, longest = self._cutter.max_image_size["longest_edge"], self._cutter.size["longest_edge"]
        if not self._cutter.do_resize or longest % side:  # transformers then miscounts the tiles
            raise StartupError(f"do_resize must be true, and size.longest_edge a multiple of {side}")
        tokens = (side // config.vision_config.patch_size // config.scale_factor) ** 2
        self._processor = transformers.Idefics3Processor(self._cutter, deepcopy(tokenizer.source), tokens)

    def spelling(self, width: int, height: int, one_tile: bool) -> str:
        _, rows, columns = self._cutter.get_number_of_image_patches(height, width, _options(one_tile))
        return self._processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)

    def tiles(self, image: Image, one_tile: bool) -> Tensor:
        return torch.from_numpy(self._cutter([[image]], **_options(one_tile), do_pad=True)["pixel_values"][0])

    def modules(self) -> list[nn.Module]:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

        return [Idefics3VisionTransformer(self.config.vision_config), Idefics3Connector(self.config)]

    def embed(self, modules: list[nn.Module], tile: Tensor) -> Tensor:
        encoder, connector = modules
        embeddings: Tensor = connector(encoder(tile[None]).last_hidden_state)
        return embeddings[0]


def _options(one_tile: bool) -> dict[str, bool]:
    return {"do_image_splitting": False} if one_tile else {}
