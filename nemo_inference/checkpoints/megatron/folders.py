"""Finds a Megatron checkpoint from any of its paths, and tells its three kinds apart."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from nemo_inference.checkpoints.megatron import rank_files
from nemo_inference.checkpoints.megatron.arguments import from_arguments
from nemo_inference.checkpoints.megatron.run_config import from_run_config
from nemo_inference.checkpoints.nemo import distributed
from nemo_inference.checkpoints.nemo.saved import Saved
from nemo_inference.errors import StartupError
from nemo_inference.storage.documents import plain, read_yaml
from nemo_inference.storage.files import Folder, explained
from nemo_inference.storage.pickles import load_torch, unwrap

_TRACKER = "latest_checkpointed_iteration.txt"
_RUN_CONFIG = "run_config.yaml"
_ITERATION = re.compile(r"iter_\d+|release")
_KIND = "Megatron-LM checkpoint"


def find(path: Path) -> Saved | None:
    """`path` is the folder given to --save, an iteration's folder, or a rank's folder or file."""
    path = _iteration(Path(os.path.abspath(path)))
    folder, places = Folder(path), [Folder(place) for place in (path, *path.parents[:2])]
    if first := rank_files.first_file(folder):
        if (arguments := _arguments(state := load_torch(first), first.name)) is None:
            raise StartupError(f"{first.name} holds no args, from which the model's shape is read")
        weights = partial(rank_files.read_weights, folder, arguments)
        rank_files.check_version(state, first)
        return Saved(_KIND, from_arguments(arguments, folder), weights, places, is_nemo=False)
    is_distributed, run_config = folder.get("metadata.json"), folder.get(_RUN_CONFIG)
    if not is_distributed and folder.get(".metadata") and (run_config or _ITERATION.fullmatch(path.name)):
        raise StartupError(f"{path / 'metadata.json'} is missing: the save is unfinished, or its format is FSDP's")
    if not is_distributed:
        return None
    weights = partial(distributed.read_weights, folder)
    if arguments := _arguments(distributed.read_common(folder), str(path)):
        return Saved(_KIND, from_arguments(arguments, folder), weights, places, is_nemo=False)
    if run_config:
        config = from_run_config(read_yaml(run_config), folder)
        return Saved("Megatron-Bridge checkpoint", config, weights, places, is_nemo=False)
    if _ITERATION.fullmatch(path.name):
        raise StartupError(f"{path} holds neither args nor {_RUN_CONFIG}, from which the model's shape is read")
    return None


def _iteration(path: Path) -> Path:
    if path.name == rank_files.FILE:
        path = path.parent
    if Folder(path).get(rank_files.FILE):
        return path.parent
    if tracker := Folder(path).get(_TRACKER):
        text = tracker.head().decode(errors="replace").strip()
        name = f"iter_{int(text):07}" if text.isdecimal() else text
        if not (_ITERATION.fullmatch(name) and os.path.isdir(path / name)):
            raise StartupError(f"{tracker.name} names the iteration {text!r}, which {path} does not hold")
        return path / name
    found = [name for name in Folder(path).names() if _ITERATION.fullmatch(name) and os.path.isdir(path / name)]
    if not found or any(map(Folder(path).get, ("config.json", "model_config.yaml"))):
        return path
    if len(found) > 1:
        raise StartupError(f"{path} holds several checkpoints and no {_TRACKER}; name one of them: {', '.join(found)}")
    return path / found[0]


def _arguments(state: Any, name: str) -> dict[str, Any] | None:
    with explained(f"cannot read args in {name}"):
        arguments = plain(state.get("args"), unwrap) if isinstance(state, dict) else None
    return arguments if isinstance(arguments, dict) else None
