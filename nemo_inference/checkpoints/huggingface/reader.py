"""Opens a Hugging Face model, by hub name or folder."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from operator import index
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.generation import listed_eos_ids, sampling_defaults
from nemo_inference.checkpoints.huggingface import hub
from nemo_inference.checkpoints.huggingface.config import VISIONS, read_model_config
from nemo_inference.checkpoints.huggingface.files import DTYPES, SAFETENSORS_FILE, weights_file
from nemo_inference.checkpoints.huggingface.schemes import read_scheme
from nemo_inference.checkpoints.huggingface.weights import find_tensors
from nemo_inference.checkpoints.names import OUTPUT, WORDS
from nemo_inference.checkpoints.quantization import quantize
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.checkpoints.vision.family import Vision
from nemo_inference.errors import StartupError
from nemo_inference.storage.documents import read_json
from nemo_inference.storage.files import Folder, Span, explained
from nemo_inference.tokenization.chat import ChatTemplate
from nemo_inference.tokenization.sentence_piece import SentencePieceTokenizer
from nemo_inference.tokenization.tokenizer import Origin, Tokenizer

log = logging.getLogger(__name__)

MOST_PADDING = 1024  # spare rows of an embedding; more suggests the wrong tokenizer


def open_checkpoint(
    model: str,
    tokenizer_name: str | None = None,
    chat_template: str | None = None,
    *,
    revision: str | None = None,
    max_model_len: int | None = None,
    check: Callable[[Architecture], object] = lambda shape: None,
    running: Tokenizer | None = None,
) -> Checkpoint:
    """The weights come last, so that a model that we or `check` refuse is not downloaded.

    With the tokenizer of a `running` model, the folder needs none.
    """
    folder = hub.config_folder(model, revision)
    family, config, architecture, rope = read_model_config(folder, max_model_len)
    scheme = read_scheme(folder)
    check(architecture)
    tokenizer = running or read_tokenizer(tokenizer_name or model, None if tokenizer_name else folder, config)
    vision = _open_vision(folder, config, tokenizer)
    may_be_processors = not running and bool(vision or not tokenizer.source.chat_template)
    is_processors = may_be_processors and _use_processors_template(folder, tokenizer)
    template = ChatTemplate(tokenizer, chat_template, wants_parts=bool(vision or is_processors) and not chat_template)
    generation = read_generation_config(folder, config)
    tensors = find_tensors(weights := hub.weights_folder(model, folder, revision), family, architecture, scheme)
    if architecture.vocab_size - tokenizer.size > MOST_PADDING:
        log.warning("the tokenizer has only %d of the model's %d ids", tokenizer.size, architecture.vocab_size)
    architecture = replace(
        architecture,
        vocab_size=min(architecture.vocab_size, tokenizer.size),
        tied_embeddings=OUTPUT + ".weight" not in tensors,
    )
    ends = {tokenizer.eos_id, *generation["eos_token_id"]}
    files = "safetensors" if weights_file(weights) == SAFETENSORS_FILE else weights_file(weights)
    if mixed := next((name for name, tensor in tensors.items() if tensor.is_mixed), None):
        log.warning("only some parts of %s are quantised, so it and any like it are held dequantised", mixed)
    checkpoint = Checkpoint(
        architecture,
        tokenizer,
        template,
        frozenset(id for id in ends if id is not None and 0 <= id < architecture.vocab_size),
        tensors[WORDS + ".weight"].dtype or (config.dtype if config.dtype in DTYPES.values() else torch.bfloat16),
        tensors,
        rope=rope,
        format=f"Hugging Face {config.model_type}, {files}",
        vision=vision,
        family=family,
        generation_config=sampling_defaults(generation),
        quantization=scheme.name,
    )
    return quantize(checkpoint, scheme.rounding)


def read_shape(model: str) -> tuple[Architecture, Rope | None, Any]:
    """The architecture, rotary embedding and dtype as config.json has them."""
    _, config, architecture, rope = read_model_config(hub.config_folder(model))
    return architecture, rope, config.dtype


def read_generation_config(folder: Path, config: Any) -> dict[str, Any]:
    """Its "eos_token_id" is a list, which comes from the model's config if there is no such file."""
    file = Folder(folder).get("generation_config.json")
    values = read_json(file) if file else {"eos_token_id": getattr(config.get_text_config(), "eos_token_id", None)}
    with explained(f"cannot use eos_token_id in {folder / 'generation_config.json'}"):
        return values | {"eos_token_id": list(map(index, listed_eos_ids(values)))}


def load_tokenizer(folder: Path, config: Any = None) -> Any:
    """As transformers has it."""
    if not any((folder / name).exists() for name in hub.VOCABULARIES):  # transformers would make up an empty one
        raise StartupError(f"{folder} holds no tokenizer; name one with --tokenizer")
    with explained(f"cannot read the tokenizer in {folder}"):
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _use_processors_template(folder: Path, tokenizer: Tokenizer) -> bool:
    """A multimodal model may keep its template with its processor. That one takes a message as a list of parts."""
    if exists := (path := folder / "chat_template.json").exists():
        with explained(f"cannot use {path}"):
            tokenizer.source.chat_template = json.loads(path.read_bytes())["chat_template"]
    return exists


def _open_vision(folder: Path, config: Any, tokenizer: Tokenizer) -> Vision | None:
    if (vision := VISIONS.get(config.model_type)) is None:
        return None
    with explained(f"cannot use the image processor in {folder}"):
        return vision(folder, config, tokenizer)


def read_tokenizer(name: str, folder: Path | None, config: Any) -> Tokenizer:
    if (path := Path(name).expanduser()).is_file():
        return SentencePieceTokenizer(Span.of(path))
    source = load_tokenizer(folder or hub.folder(name, hub.SMALL_FILES), config)
    with explained(f"cannot use the tokenizer of {name}"):
        origin = Origin({"library": "huggingface", "type": hub.lasting_name(name)})
        return Tokenizer(source, config.get_text_config().bos_token_id, origin=origin)
