"""Fetches from the Hugging Face hub the files that a model needs, and no others."""

import os
from collections.abc import Collection
from fnmatch import fnmatch
from glob import escape
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from huggingface_hub.utils import tqdm

from nemo_inference.checkpoints.huggingface.files import PICKLE_FILE, SAFETENSORS_FILE, weights_file
from nemo_inference.errors import IsAdapterError, StartupError
from nemo_inference.storage.files import Folder, one_line

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
SMALL_FILES = [
    *VOCABULARIES,
    "added_tokens.json",
    "additional_chat_templates/*",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
]
SAFETENSORS = ["model*.safetensors", "model.safetensors.index.json"]
_PICKLES = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
_NEMO_CONFIGS = ["model_config.yaml", "context/*"]
NEMO_FILES = ["model_weights*", "?p_rank_*", "weights/*", "*.model", "*.json", "*.txt", "*.vocab", "tokenizer/*"]


class _LateBar(tqdm):
    """Shows nothing for files that are in the cache."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, delay=1, **options)  # type: ignore[no-untyped-call]


def is_local(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or os.path.exists(name)


def lasting_name(name: str) -> str:
    """One that still means the same from another working folder."""
    return os.path.abspath(os.path.expanduser(name)) if is_local(name) else name


def folder(name: str, files: list[str], revision: str | None = None) -> Path:
    """A local folder, or one that holds these files of a repository."""
    if not is_local(name):
        return _snapshot(name, files, revision)
    refuse_revision(name, revision)
    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    if os.path.exists(path):
        raise StartupError(f"{name} is a file; give the folder of a Hugging Face model, or its name on the hub")
    raise StartupError(f"there is no folder {name}")


def refuse_revision(path: str, revision: str | None) -> None:
    if revision:
        raise StartupError(f"--revision goes with a name on the Hugging Face hub, and {path} is a path")


def config_folder(name: str, revision: str | None = None) -> Path:
    """A folder with a model's config.json and its other small files."""
    if not ((path := folder(name, SMALL_FILES, revision)) / "config.json").exists():
        refuse_other_kinds(name, _list(name, path, revision))
        raise StartupError(f"{name} holds no config.json")
    return path


def weights_folder(name: str, small: Path, revision: str | None = None) -> Path:
    """`small` is the model's `config_folder`. Pickles are fetched only from a repository without safetensors."""
    files = _list(name, small, revision) if weights_file(small) != SAFETENSORS_FILE else [SAFETENSORS_FILE]
    for patterns in SAFETENSORS, _PICKLES:
        if any(fnmatch(file, pattern) for file in files for pattern in patterns):
            return folder(name, patterns, revision)
    refuse_other_kinds(name, files)
    raise StartupError(f"{name} holds no weights: neither {SAFETENSORS_FILE} nor {PICKLE_FILE}, nor their shards")


def refuse_other_kinds(name: str, files: Collection[str]) -> None:
    """For a folder or a repository in which no model was found."""
    if "adapter_config.json" in files:
        raise IsAdapterError(f"{name} holds an adapter, not a model; merge the adapter into its base model first")
    if gguf := sorted(file for file in files if file.endswith(".gguf")):
        raise StartupError(f"{name} holds GGUF files; name one, as in {name.rstrip('/')}/{gguf[0]}")


def fetch_nemo(name: str, revision: str | None = None) -> Path | None:
    """The NeMo checkpoint in a repository, or None if it holds a model for transformers.

    `owner/repository/path.nemo` picks one archive of several. A folder comes without its weights.
    """
    if name.endswith(".nemo") and name.count("/") >= 2:
        owner, repository, archive = name.split("/", 2)
        return _fetch_archive(f"{owner}/{repository}", archive, revision)
    snapshot = folder(name, [*SMALL_FILES, *_NEMO_CONFIGS], revision)
    if (snapshot / "model_config.yaml").exists() or (snapshot / "context").exists():
        return snapshot
    if (snapshot / "config.json").exists() and weights_file(snapshot):
        return None
    files = _list(name, snapshot, revision)
    archives = sorted(file for file in files if file.endswith(".nemo"))
    if not archives or ("config.json" in files and any(file.endswith(".safetensors") for file in files)):
        return None
    if len(archives) > 1:
        raise StartupError(f"{name} holds {', '.join(archives)}; name one, as in {name}/{archives[0]}")
    return _fetch_archive(name, archives[0], revision)


def _fetch_archive(repository: str, archive: str, revision: str | None) -> Path:
    if not (path := folder(repository, [escape(archive)], revision) / archive).is_file():
        raise StartupError(f"{repository} on the Hugging Face hub holds no {archive}")
    return path


def _snapshot(name: str, files: list[str], revision: str | None) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=files, revision=revision, tqdm_class=_LateBar))
    except Exception as error:
        # Offline, the cache may lack files that the model does without. Its readers name any that they need.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached)
        raise StartupError(f"{_problem(name, revision, error)}: {one_line(error)}") from error


def _problem(name: str, revision: str | None, error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return f"{name} is gated; ask for access on its page on the Hugging Face hub, and set HF_TOKEN to your token"
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no revision {revision or 'main'!r} on the Hugging Face hub"
    responses = (getattr(it, "response", None) for it in (error, error.__cause__))
    is_denied = any(getattr(response, "status_code", None) in (401, 403, 404) for response in responses)
    remedy = " (a private or gated model needs a token with access to it in HF_TOKEN)" * is_denied
    return f"{name} is not a folder, and cannot be fetched from the Hugging Face hub{remedy}"


def _list(name: str, snapshot: Path, revision: str | None) -> list[str]:
    if is_local(name):
        return Folder(snapshot).names()
    try:
        return list_repo_files(name, revision=revision)
    except Exception:  # offline, in one of many ways; the snapshot then has what was fetched before
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
