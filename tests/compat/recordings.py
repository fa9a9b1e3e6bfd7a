"""Checkpoints that NeMo wrote, with the replies that its server gave."""

import json
import tarfile
from pathlib import Path

import pytest
from omegaconf import OmegaConf

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures" / "nemo"
LLAMA = FIXTURES / "mcore_llama_torch_dist.nemo"


def recorded(model, route=None):
    cases = json.loads((FIXTURES / f"{Path(model).stem}.expected.json").read_bytes())
    return [(case["request"], case["response"]) for case in cases if case.get("route") == route]


def close_to(values):
    return pytest.approx(values, abs=1e-4)


def unpacked(archive, folder, changes=None):
    with tarfile.open(archive) as members:
        members.extractall(folder, filter="data")
    config = folder / "model_config.yaml"
    OmegaConf.save(OmegaConf.merge(OmegaConf.load(config), changes or {}), config)
    return folder
