"""Opens a Hugging Face model, by hub name or folder."""

import json
import logging
from dataclasses import replace
from operator import index
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.huggingface import hub
from nemo_inference.checkpoints.huggingface.config_keys import rope_of
from nemo_inference.checkpoints.huggingface.families import FAMILIES
from nemo_inference.checkpoints.huggingface.family import Family
from nemo_inference.checkpoints.huggingface.weights import find_tensors
from nemo_inference.checkpoints.names import OUTPUT, WORDS
from nemo_inference.checkpoints.rope import Rope
from nemo_inference.checkpoints.vision.family import Vision
from nemo_inference.checkpoints.vision.idefics3 import Idefics3
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Span, explained
from nemo_inference.tokenization.chat import ChatTemplate
from nemo_inference.tokenization.sentence_piece import SentencePieceTokenizer
from nemo_inference.tokenization.tokenizer import Origin, Tokenizer

log = logging.getLogger(__name__)

MOST_PADDING = 1024  # spare rows of an embedding; more suggests the wrong tokenizer
_REQUIRED = {"quantization_config": None, "is_causal": True, "dual_chunk_attention_config": None}
VISIONS: dict[str, type[Vision]] = {"idefics3": Idefics3}


def open_checkpoint(model: str, tokenizer_name: str | None = None, chat_template: str | None = None) -> Checkpoint:
    # The config comes first, so that a model that we cannot run is refused before its download.
    folder = hub.folder(model, hub.SMALL_FILES)
    family, config, architecture = _describe(folder)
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
    rope = rope_of(config.get_text_config())
    return Checkpoint(
        architecture, tokenizer, template, eos_ids, dtype, tensors, rope=rope, format=format, vision=vision
    )


def read_shape(model: str) -> tuple[Architecture, Rope | None, Any]:
    """The architecture, rotary embedding and dtype as config.json has them."""
    _, config, architecture = _describe(hub.folder(model, hub.SMALL_FILES))
    return architecture, rope_of(config.get_text_config()), config.dtype


def load_tokenizer(folder: Path, config: Any = None) -> Any:
    """As transformers has it."""
    if not any((folder / name).exists() for name in hub.VOCABULARIES):  # transformers would make up an empty one
        raise StartupError(f"{folder} holds no tokenizer; name one with --tokenizer")
    with explained(f"cannot read the tokenizer in {folder}"):
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _describe(folder: Path) -> tuple[Family, Any, Architecture]:
    family, config = _read_config(folder / "config.json")
    with explained(f"cannot use {folder / 'config.json'}"):
        architecture = family.describe(config.get_text_config())
        return family, config, replace(architecture, tied_embeddings=config.tie_word_embeddings)


def _read_config(path: Path) -> tuple[Family, Any]:
    with explained(f"cannot use {path}"):
        values = json.loads(path.read_bytes())
        _check_kind(values.get("model_type"), [*FAMILIES, *VISIONS])
        config = AutoConfig.for_model(**values)
        _check_kind((text := config.get_text_config()).model_type, [*FAMILIES])
        family = FAMILIES[text.model_type]
        for option, value in {**_REQUIRED, **family.required}.items():
            if any(getattr(section, option, value) != value for section in (config, text)):
                raise StartupError(f"{option} is supported only as {json.dumps(value)}")
        if vision := VISIONS.get(config.model_type):
            family = replace(family, base=vision.text_base, others=vision.tower_bases)
        return family, config


def _check_kind(kind: object, known: list[str]) -> None:
    if kind not in known:
        raise StartupError(f"the model_type {kind!r} is not supported; those that are: {', '.join(known)}")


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
