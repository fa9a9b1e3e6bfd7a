"""Finds a Lightning checkpoint's files, its config, and the folders where its tokenizer may be."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from nemo_inference.checkpoints.nemo import distributed, nemo2
from nemo_inference.checkpoints.nemo.config import model_section
from nemo_inference.checkpoints.nemo.rank_files import RANK_FOLDER, find_files
from nemo_inference.checkpoints.nemo.saved import CONFIG, Saved, read_ranks
from nemo_inference.errors import StartupError
from nemo_inference.storage.documents import plain, read_yaml
from nemo_inference.storage.files import Folder, Span, explained
from nemo_inference.storage.pickles import load_torch, unwrap

_KIND = "Lightning checkpoint"
_HPARAMS = "hparams.yaml"
_SIGNS = "config.json, model_config.yaml, context folder, iter_* folder, .nemo or .ckpt"


def names_checkpoint(path: Path) -> bool:
    """A .ckpt file, with or without its rank's folder, or the folder that mcore writes in its place."""
    if _mcore_folder(path):
        return True
    files = [path, *(folder / path.name for folder in _rank_folders(path.parent))] if path.suffix == ".ckpt" else []
    return any(map(os.path.isfile, files))


def open_checkpoint(path: Path, hparams_file: str | Path | None) -> Saved:
    """The config is the hparams file's, or else the checkpoint's own, or else that of an hparams.yaml nearby."""
    path = Path(os.path.abspath(path))
    if RANK_FOLDER.fullmatch(path.parent.name):
        path = path.parent.parent / path.name
    hparams = Path(os.path.expanduser(hparams_file)) if hparams_file else None
    folder, mcore = Folder(path.parent), _mcore_folder(path)
    config = None if hparams else _own_config(mcore.get("common.pt") if mcore else find_files(folder, path.name)[0][0])
    if config is None:
        if (hparams := hparams or _nearby_hparams(path.parent)) is None:
            if _is_nemo2(path.parent) or os.path.isfile(path.parent / CONFIG):
                raise StartupError(f"{path} is only a part of a checkpoint; name its folder, {path.parent}")
            raise StartupError(f"{path} holds no config, and there is no {_HPARAMS} beside or above it")
        config = model_section(read_yaml(Span.of(hparams)))
    places = [Folder(place) for place in [*([hparams.parent] if hparams else []), *path.parents[:2]]]
    weights = partial(distributed.read_weights, mcore) if mcore else partial(read_ranks, folder, path.name, config)
    return Saved(_KIND, config, weights, places)


def open_run(run: Path, hparams_file: str | None) -> Saved:
    """The one checkpoint in a training run's folder. Naming the folder names its hparams.yaml too."""
    found = set()
    for folder in run, run / "checkpoints":
        for place in folder, *_rank_folders(folder):
            found |= {folder / name for name in Folder(place).names() if not name.startswith(".")}
    checkpoints = sorted(path for path in found if names_checkpoint(path) or _is_nemo2(path))
    if not checkpoints:
        raise StartupError(f"{run} holds no model: no {_SIGNS}")
    if len(checkpoints) > 1:
        listed = ", ".join(str(path.relative_to(run)) for path in checkpoints)
        raise StartupError(f"{run} holds several checkpoints; name one of them: {listed}")
    if _is_nemo2(checkpoints[0]) and not hparams_file:
        return nemo2.from_folder(Folder(checkpoints[0]))
    return open_checkpoint(checkpoints[0], hparams_file or _nearby_hparams(checkpoints[0].absolute().parent))


def _is_nemo2(path: Path) -> bool:
    return os.path.isdir(path / "context") and os.path.isdir(path / "weights")


def _mcore_folder(path: Path) -> Folder | None:
    """NeMo drops the suffix from the name that its users give."""
    folders = [Folder(path), Folder(path.with_suffix(""))] if path.suffix == ".ckpt" else [Folder(path)]
    return next(
        (it for it in folders if it.get("metadata.json") and (it.get("common.pt") or it.get(".metadata"))), None
    )


def _rank_folders(folder: Path) -> list[Path]:
    return [folder / name for name in Folder(folder).names() if RANK_FOLDER.fullmatch(name)]


def _nearby_hparams(folder: Path) -> Path | None:
    return next((place / _HPARAMS for place in (folder, folder.parent) if os.path.isfile(place / _HPARAMS)), None)


def _own_config(file: Span | None) -> dict[str, Any] | None:
    saved = load_torch(file) if file else None
    if not (file and isinstance(saved, dict)):
        return None
    with explained(f"cannot read hyper_parameters in {file.name}"):
        values = plain(saved.get("hyper_parameters"), unwrap)
        return model_section(values) if values else None
