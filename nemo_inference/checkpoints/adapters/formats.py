"""The way in for every format of adapter."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from nemo_inference.checkpoints.adapters import nemo, peft
from nemo_inference.checkpoints.adapters.terms import Adapter
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.huggingface import hub
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Folder, open_archive

_FILES = [peft.CONFIG, *peft.WEIGHTS, *hub.SMALL_FILES, "*.nemo", "context/*", "weights/*"]


class AdapterBase(NamedTuple):
    """What an adapter says that it was trained on."""

    model: str
    revision: str | None = None
    tokenizer: str | None = None  # the adapter's own folder, if that has one


def open_adapter(name: str, base: Checkpoint, revision: str | None = None) -> Adapter:
    """From a path, or a name on the Hugging Face hub. Every tensor is read, and checked against the base."""
    with _named(name):
        if isinstance(found := _find(name, revision), Path):
            adapter = peft.read_adapter(found, base)
        else:
            adapter = nemo.read_adapter(found, base.architecture)
        if not adapter:
            raise StartupError("it holds no weights")
        return adapter


def base_of(name: str, revision: str | None = None) -> AdapterBase:
    with _named(name):
        if isinstance(found := _find(name, revision), Path):
            config = peft.read_config(found)
            tokenizer = str(found) if any((found / file).exists() for file in hub.VOCABULARIES) else None
            base = AdapterBase(config.get("base_model_name_or_path") or "", config.get("revision"), tokenizer)
        else:
            base = AdapterBase(found.base or "")
        if not (isinstance(base.model, str) and base.model):
            raise StartupError(f"it does not name its base model; give that as MODEL, with --lora NAME={name}")
        return base._replace(revision=None if hub.is_local(base.model) else base.revision)


def checksum(adapter: Adapter) -> str:
    digest = hashlib.sha256()
    for module, term in sorted(adapter.items()):
        digest.update(module.encode() + term.down.numpy().tobytes() + term.up.numpy().tobytes())
    return digest.hexdigest()[:16]


def _find(name: str, revision: str | None) -> Path | nemo.SavedAdapter:
    """peft's folder, or what NeMo saved."""
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        path = hub.folder(name, _FILES, revision)
        if (path / peft.CONFIG).exists():
            return path
        if len(archives := [*path.glob("*.nemo")]) == 1:
            path = archives[0]
    if saved := nemo.find(Folder(path) if path.is_dir() else open_archive(path)):
        return saved
    raise StartupError(f"it has no {peft.CONFIG}, and is not one of NeMo's PEFT checkpoints")


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except (StartupError, OSError) as error:
        raise StartupError(f"cannot use the adapter {name}: {error}") from error
