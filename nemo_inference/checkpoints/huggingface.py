"""Opens a Hugging Face model, by hub name or folder."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import index
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer

from nemo_inference.checkpoints.chat import ChatTemplate
from nemo_inference.checkpoints.checkpoint import OUTPUT, WORDS, Checkpoint
from nemo_inference.checkpoints.families import FAMILIES, Family
from nemo_inference.checkpoints.hf_weights import find_tensors
from nemo_inference.checkpoints.tokenizer import Tokenizer
from nemo_inference.errors import StartupError

log = logging.getLogger(__name__)

_MOST_PADDING = 1024  # spare rows of an embedding; more suggests the wrong tokenizer
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = [
    *_VOCABULARIES,
    "added_tokens.json",
    "additional_chat_templates/*",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
]


def open_checkpoint(model: str, tokenizer_name: str | None = None, chat_template: str | None = None) -> Checkpoint:
    # The config comes first, so that a model that we cannot run is refused before its download.
    folder = _folder(model, _SMALL_FILES)
    family, config = _read_config(folder / "config.json")
    with _explained(f"cannot use {folder / 'config.json'}"):
        architecture = family.describe(config)
    tokenizer = _read_tokenizer(_folder(tokenizer_name, _SMALL_FILES) if tokenizer_name else folder, config)
    template = ChatTemplate(tokenizer, chat_template)
    tensors = find_tensors(_folder(model, ["model*.safetensors", "model.safetensors.index.json"]), family, architecture)
    if architecture.vocab_size - tokenizer.size > _MOST_PADDING:
        log.warning("the tokenizer has only %d of the model's %d ids", tokenizer.size, architecture.vocab_size)
    architecture = replace(
        architecture,
        vocab_size=min(architecture.vocab_size, tokenizer.size),
        tied_embeddings=OUTPUT + ".weight" not in tensors,
    )
    eos_ids = frozenset(id for id in _eos_ids(folder, config, tokenizer) if 0 <= id < architecture.vocab_size)
    return Checkpoint(architecture, tokenizer, template, eos_ids, tensors[WORDS + ".weight"].dtype, tensors)


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    """The libraries raise many kinds of error for a bad file or name; each becomes one line."""
    try:
        yield
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise StartupError(f"{problem}: {cause}") from error


def _folder(name: str, files: list[str]) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"{name} is a file; give the folder of a Hugging Face model, or its name on the hub")
    if name.startswith(("/", ".", "~")):
        raise StartupError(f"there is no folder {name}")
    with _explained(f"{name} is not a folder, and cannot be fetched from the Hugging Face hub"):
        return Path(snapshot_download(name, allow_patterns=files))


def _read_config(path: Path) -> tuple[Family, Any]:
    with _explained(f"cannot use {path}"):
        values = json.loads(path.read_bytes())
        if (family := FAMILIES.get(kind := values.get("model_type"))) is None:
            raise StartupError(f"the model_type {kind!r} is not supported; those that are: {', '.join(FAMILIES)}")
        config = AutoConfig.for_model(**values)
        for option, value in {"quantization_config": None, "is_causal": True, **family.required}.items():
            if getattr(config, option, value) != value:
                raise StartupError(f"{option} is supported only as {json.dumps(value)}")
        return family, config


def _eos_ids(folder: Path, config: Any, tokenizer: Tokenizer) -> set[int]:
    path = folder / "generation_config.json"
    with _explained(f"cannot use eos_token_id in {path}"):
        ids = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else config.eos_token_id
        return {index(id) for id in [*(ids if isinstance(ids, list) else [ids]), tokenizer.eos_id] if id is not None}


def _read_tokenizer(folder: Path, config: Any) -> Tokenizer:
    if not any((folder / name).exists() for name in _VOCABULARIES):  # transformers would make up an empty one
        raise StartupError(f"{folder} holds no tokenizer; name one with --tokenizer")
    with _explained(f"cannot read the tokenizer in {folder}"):
        return Tokenizer(
            AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False), config.bos_token_id
        )
