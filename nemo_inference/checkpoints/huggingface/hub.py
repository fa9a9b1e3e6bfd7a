"""Fetches from the Hugging Face hub the files that a model needs, and no others."""

import os
from glob import escape
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.utils import tqdm

from nemo_inference.errors import StartupError
from nemo_inference.storage.files import explained

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SMALL_FILES = [
    *VOCABULARIES,
    "added_tokens.json",
    "additional_chat_templates/*",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
]
SAFETENSORS = ["model*.safetensors", "model.safetensors.index.json"]
_NEMO_CONFIGS = ["model_config.yaml", "context/*"]
_NEMO_FILES = ["model_weights*", "?p_rank_*", "weights/*", "*.model", "*.json", "*.txt", "*.vocab", "tokenizer/*"]


class _LateBar(tqdm):
    """Shows nothing for files that are in the cache."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, delay=1, **options)  # type: ignore[no-untyped-call]


def is_local(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or os.path.exists(name)


def lasting_name(name: str) -> str:
    """One that still means the same from another working folder."""
    return os.path.abspath(os.path.expanduser(name)) if is_local(name) else name


def folder(name: str, files: list[str]) -> Path:
    """A local folder, or one that holds these files of a repository."""
    if not is_local(name):
        with explained(f"{name} is not a folder, and cannot be fetched from the Hugging Face hub"):
            return Path(snapshot_download(name, allow_patterns=files, tqdm_class=_LateBar))
    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    if os.path.exists(path):
        raise StartupError(f"{name} is a file; give the folder of a Hugging Face model, or its name on the hub")
    raise StartupError(f"there is no folder {name}")


def fetch_nemo(name: str, with_weights: bool) -> Path | None:
    """The NeMo checkpoint in a repository, or None if it holds a model for transformers.

    `owner/repository/path.nemo` picks one archive of several.
    """
    if name.endswith(".nemo") and name.count("/") >= 2:
        owner, repository, archive = name.split("/", 2)
        return _fetch_archive(f"{owner}/{repository}", archive)
    snapshot = folder(name, [*SMALL_FILES, *_NEMO_CONFIGS])
    if (snapshot / "model_config.yaml").exists() or (snapshot / "context").exists():
        return folder(name, _NEMO_FILES) if with_weights else snapshot
    if (snapshot / "config.json").exists() and any(snapshot.glob(SAFETENSORS[0])):
        return None
    files = _list(name, snapshot)
    archives = sorted(file for file in files if file.endswith(".nemo"))
    if not archives or ("config.json" in files and any(file.endswith(".safetensors") for file in files)):
        return None
    if len(archives) > 1:
        raise StartupError(f"{name} holds {', '.join(archives)}; name one, as in {name}/{archives[0]}")
    return _fetch_archive(name, archives[0])


def _fetch_archive(repository: str, archive: str) -> Path:
    if not (path := folder(repository, [escape(archive)]) / archive).is_file():
        raise StartupError(f"{repository} on the Hugging Face hub holds no {archive}")
    return path


def _list(name: str, snapshot: Path) -> list[str]:
    try:
        return list_repo_files(name)
    except Exception:  # offline, in one of many ways; the snapshot then has what was fetched before
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
