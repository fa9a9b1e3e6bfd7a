import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.quantized_forms import FORMS

ROOT = Path(__file__).parents[2]
A100, H100, B200 = (80, 108, 166_912), (90, 132, 232_448), (100, 148, 232_448)
EVERY_SIZE = "llama-3-8b:1:all:lora llama-3-70b:8:all llama-3-70b:4:all nemotron-4-340b:8:all deepseek-v3:8:all:lora"
RARER = "rare-layers:8:all:lora recurrent-layers:8:all:lora llama-3-70b:8:one-tile"
QUANTIZED = " ".join(f"llama-3-8b:1:all:{form} deepseek-v3:8:16:{form}:lora" for form in FORMS)


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("gpu", "models", "most_spilled"),
    [
        pytest.param(
            H100,
            "llama-3-70b:8:all:lora nemotron-4-340b:8:16 rare-layers:8:16 recurrent-layers:8:16 llama-3-70b:8:16:q4_k",
            0,
            id="sm_90",
        ),
        slow(H100, f"{EVERY_SIZE} {RARER} {QUANTIZED}", 0, id="sm_90, every size"),
        slow(A100, f"{EVERY_SIZE} {RARER} {QUANTIZED}", 32, id="sm_80"),
        slow(B200, f"{EVERY_SIZE} {RARER} {QUANTIZED}", 32, id="sm_100"),
    ],
)
def test_every_triton_kernel_compiles_at_large_models_shapes_within_shared_memory_and_registers(
    gpu, models, most_spilled
):
    pytest.importorskip("triton", reason="Triton has wheels for Linux only")
    command = [sys.executable, "-m", "tests.kernels.compile_triton", *map(str, gpu), *models.split()]
    compiled = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}))
    source = "".join(path.read_text() for path in ROOT.glob("nemo_inference/*/cuda/*.py"))
    kernels = {function.partition("(")[0] for function in source.split("\ndef ") if "take_turn(CHAINED)" in function}
    assert {name for name, *_ in compiled} == kernels
    assert max(shared for _, shared, _ in compiled) <= gpu[-1]
    assert [(name, spilled) for name, _, spilled in compiled if spilled > most_spilled] == []
