"""The way in for every format: tells them apart, and opens a model or reads only its config."""

import os
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.checkpoint import Checkpoint, limited
from nemo_inference.checkpoints.huggingface import hub
from nemo_inference.checkpoints.huggingface import reader as huggingface
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.megatron import folders as megatron
from nemo_inference.checkpoints.nemo import lightning, nemo2
from nemo_inference.checkpoints.nemo.config import describe, model_section
from nemo_inference.checkpoints.nemo.export import config_for
from nemo_inference.checkpoints.nemo.rank_files import RANK_FOLDER
from nemo_inference.checkpoints.nemo.saved import CONFIG, RANK_FILE, Saved, from_archive
from nemo_inference.checkpoints.progress import watched
from nemo_inference.errors import StartupError
from nemo_inference.storage.files import Folder, Tree, open_archive


def open_checkpoint(
    model: str,
    tokenizer_name: str | None = None,
    chat_template: str | None = None,
    *,
    hparams_file: str | None = None,
    config: Mapping[str, Any] | None = None,
    revision: str | None = None,
    max_model_len: int | None = None,
    check: Callable[[Architecture], object] = lambda shape: None,
) -> Checkpoint:
    """`config` replaces the stored NeMo config. Tensors are checked here, and read when they are asked for.

    `check` may refuse the model by its config, before its weights are downloaded.
    """

    def check_all(shape: Architecture) -> None:
        check(limited(shape, max_model_len))

    config = None if config is None else model_section(config)
    if saved := _find_saved(model, hparams_file, revision):
        check_all(describe(saved.config if config is None else config, vocab_size=1).architecture)
        if _is_on_hub(model) and isinstance(saved.places[0], Folder):  # an archive has come whole
            saved = _open(hub.folder(model, hub.NEMO_FILES, revision)) or saved
        checkpoint = saved.open(config, tokenizer_name, chat_template)
    else:
        checkpoint = _reader(model).open_checkpoint(
            model, tokenizer_name, chat_template, revision=revision, max_model_len=max_model_len, check=check_all
        )
        checkpoint = checkpoint if config is None else _reconfigured(checkpoint, _made_up_config(model), config)
    return watched(checkpoint.limited(max_model_len))


def read_config(model: str, hparams_file: str | None = None) -> dict[str, Any]:
    """Any model's config, with NeMo 1's keys."""
    saved = _find_saved(model, hparams_file)
    return saved.config if saved else _made_up_config(model)


def lacks_weights(model: str, revision: str | None = None) -> bool:
    """Whether it is a Hugging Face model whose weights are not on this machine."""
    if _is_gguf(model) or _find_saved(model, None, revision):
        return False
    folder = hub.config_folder(model, revision)
    return not any(file for pattern in ("*.safetensors", "pytorch_model*.bin") for file in folder.glob(pattern))


def _find_saved(model: str, hparams_file: str | None, revision: str | None = None) -> Saved | None:
    """None for a Hugging Face or GGUF model."""
    path = Path(os.path.expanduser(model))
    if not (is_on_hub := _is_on_hub(model)):
        hub.refuse_revision(model, revision)
    if _is_gguf(model):
        saved = None
    elif is_on_hub:
        fetched = hub.fetch_nemo(model, revision)
        saved = _open(fetched) if fetched else None
    elif os.path.exists(path) and (found := megatron.find(path)):
        saved = found
    elif lightning.names_checkpoint(path):
        return lightning.open_checkpoint(path, hparams_file)
    elif not os.path.exists(path):
        raise StartupError(f"there is no file or folder {model}")
    elif (saved := _open(path)) is None and not (path / "config.json").exists():
        hub.refuse_other_kinds(model, Folder(path).names())
        return lightning.open_run(path, hparams_file)
    if hparams_file:
        raise StartupError(f"an hparams file goes with a Lightning checkpoint, and {model} is not one")
    return saved


def _is_gguf(model: str) -> bool:
    return model.endswith(".gguf") and not os.path.isdir(os.path.expanduser(model))


def _reader(model: str) -> ModuleType:
    if not _is_gguf(model):
        return huggingface
    from nemo_inference.checkpoints.gguf import reader  # the gguf package would slow every other model's start

    return reader


def _is_on_hub(model: str) -> bool:
    return not (hub.is_local(model) or _is_missing_file(model) or lightning.names_checkpoint(Path(model)))


def _is_missing_file(model: str) -> bool:
    """Unless its first folder exists, `owner/repository/file.nemo` is on the hub."""
    is_short = model.count("/") < 2
    return model.endswith(".ckpt") or (model.endswith(".nemo") and (is_short or os.path.isdir(model.split("/")[0])))


def _open(path: Path) -> Saved | None:
    if not path.is_dir():
        if saved := _open_tree(open_archive(path), ".nemo archive"):
            return saved
        raise StartupError(f"{path} holds no {CONFIG}")
    if saved := _open_tree(Folder(path), "unpacked .nemo archive"):
        return saved
    archives = [name for name in Folder(path).names() if name.endswith(".nemo") and not name.startswith(".")]
    if not archives or ((path / "config.json").exists() and any(path.glob("*.safetensors"))):
        return None
    if len(archives) > 1:
        raise StartupError(f"{path} holds {', '.join(archives)}; name one of them")
    return _open(path / archives[0])


def _open_tree(tree: Tree, kind: str) -> Saved | None:
    names = set(tree.names())
    ranks = (tree / name for name in names if RANK_FOLDER.fullmatch(name))
    if {CONFIG, "model_weights"} & names or any(folder.get(RANK_FILE) for folder in (tree, *ranks)):
        return from_archive(tree, kind)
    return nemo2.from_folder(tree) if "context" in names or (tree / "weights").get("metadata.json") else None


def _made_up_config(model: str) -> dict[str, Any]:
    tokenizer = {"library": "huggingface", "type": hub.lasting_name(model), "use_fast": True}
    return config_for(*_reader(model).read_shape(model)) | {"tokenizer": tokenizer}


def _reconfigured(checkpoint: Checkpoint, made_up: dict[str, Any], config: dict[str, Any]) -> Checkpoint:
    """A Hugging Face model, with the changes that a caller made to its made-up config."""
    if config.get("tokenizer") and any(config["tokenizer"].get(key) != it for key, it in made_up["tokenizer"].items()):
        raise StartupError("a config cannot change a Hugging Face model's tokenizer; name one with --tokenizer")
    mine = checkpoint.architecture
    (before, _), (after, rope) = (describe(it, mine.vocab_size) for it in (made_up, config))
    architecture = _changed(mine, before, after)
    if list(slots(architecture)) != list(slots(mine)):
        changes = ", ".join(before.differences(after))
        raise StartupError(f"the config changes the model's {changes}, which its weights do not fit")
    return replace(checkpoint, architecture=architecture, rope=rope, nemo_config=config)


def _changed(mine: Any, before: Any, after: Any) -> Any:
    """`mine`, with what changed from `before` to `after`. What NeMo's keys cannot say stays as it is."""
    if before == after:
        return mine
    if is_dataclass(before) and len({type(mine), type(before), type(after)}) == 1:
        names = [it.name for it in fields(before)]
        return replace(mine, **{name: _changed(*(getattr(it, name) for it in (mine, before, after))) for name in names})
    if isinstance(before, tuple) and len(mine) == len(before) == len(after):
        return tuple(map(_changed, mine, before, after))
    return after
