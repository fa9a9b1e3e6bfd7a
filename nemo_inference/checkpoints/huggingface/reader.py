"""Opens a Hugging Face model, by hub name or folder."""

import json
import logging
from dataclasses import replace
from operator import index
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.huggingface import hub
from nemo_inference.checkpoints.huggingface.config import VISIONS, read_model_config
from nemo_inference.checkpoints.huggingface.weights import find_tensors
from nemo_inference.checkpoints.names import OUTPUT, WORDS
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.checkpoints.vision.family import Vision
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Span, explained
from nemo_inference.tokenization.chat import ChatTemplate
from nemo_inference.tokenization.sentence_piece import SentencePieceTokenizer
from nemo_inference.tokenization.tokenizer import Origin, Tokenizer

log = logging.getLogger(__name__)

MOST_PADDING = 1024  # spare rows of an embedding; more suggests the wrong tokenizer


def open_checkpoint(model: str, tokenizer_name: str | None = None, chat_template: str | None = None) -> Checkpoint:
    # The config comes first, so that a model that we cannot run is refused before its download.
    folder = hub.folder(model, hub.SMALL_FILES)
    family, config, architecture, rope = read_model_config(folder)
    tokenizer = _read_tokenizer(tokenizer_name or model, None if tokenizer_name else folder, config)
    vision = _open_vision(folder, config, tokenizer)
    template = ChatTemplate(tokenizer, chat_template, wants_parts=bool(vision) and not chat_template)
    tensors = find_tensors(hub.folder(model, hub.SAFETENSORS), family, architecture)
    if architecture.vocab_size - tokenizer.size > MOST_PADDING:
        log.warning("the tokenizer has only %d of the model's %d ids", tokenizer.size, architecture.vocab_size)
    architecture = replace(
        architecture,
        vocab_size=min(architecture.vocab_size, tokenizer.size),
        tied_embeddings=OUTPUT + ".weight" not in tensors,
    )
    eos_ids = frozenset(id for id in _eos_ids(folder, config, tokenizer) if 0 <= id < architecture.vocab_size)
    dtype, format = tensors[WORDS + ".weight"].dtype, f"Hugging Face {config.model_type}, safetensors"
    return Checkpoint(
        architecture, tokenizer, template, eos_ids, dtype, tensors, rope=rope, format=format, vision=vision
    )


def read_shape(model: str) -> tuple[Architecture, Rope | None, Any]:
    """The architecture, rotary embedding and dtype as config.json has them."""
    _, config, architecture, rope = read_model_config(hub.folder(model, hub.SMALL_FILES))
    return architecture, rope, config.dtype


def load_tokenizer(folder: Path, config: Any = None) -> Any:
    """As transformers has it."""
    if not any((folder / name).exists() for name in hub.VOCABULARIES):  # transformers would make up an empty one
        raise StartupError(f"{folder} holds no tokenizer; name one with --tokenizer")
    with explained(f"cannot read the tokenizer in {folder}"):
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _open_vision(folder: Path, config: Any, tokenizer: Tokenizer) -> Vision | None:
    if (vision := VISIONS.get(config.model_type)) is None:
        return None
    with explained(f"cannot use the image processor in {folder}"):
        if (path := folder / "chat_template.json").exists():  # the processor's, which knows of images
            tokenizer.source.chat_template = json.loads(path.read_bytes())["chat_template"]
        return vision(folder, config, tokenizer)


def _eos_ids(folder: Path, config: Any, tokenizer: Tokenizer) -> set[int]:
    path = folder / "generation_config.json"
    with explained(f"cannot use eos_token_id in {path}"):
        text = config.get_text_config()
        ids = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else text.eos_token_id
        return {index(id) for id in [*(ids if isinstance(ids, list) else [ids]), tokenizer.eos_id] if id is not None}


def _read_tokenizer(name: str, folder: Path | None, config: Any) -> Tokenizer:
    if (path := Path(name).expanduser()).is_file():
        return SentencePieceTokenizer(Span.of(path))
    source = load_tokenizer(folder or hub.folder(name, hub.SMALL_FILES), config)
    with explained(f"cannot use the tokenizer of {name}"):
        origin = Origin({"library": "huggingface", "type": hub.lasting_name(name)})
        return Tokenizer(source, config.get_text_config().bos_token_id, origin=origin)
