"""The values of NeMo's keys that the script and the Python calls read alike. No torch."""

import os
from collections.abc import Mapping
from typing import Any

from nemo_inference.architecture import Architecture
from nemo_inference.environment import variable
from nemo_inference.errors import StartupError
from nemo_inference.parallel import Layout
from nemo_inference.settings import LONGEST_TIMEOUT, DType, Settings

KERNEL_KEYWORDS = ("compute_attention_mask", "use_flash_attention")  # of `generate`; they changed no output

TENSOR = "tensor_model_parallel_size"
PIPELINE = "pipeline_model_parallel_size"
DATA = "data_parallel_size"
EXPERT = "expert_model_parallel_size"
WORLD = "the trainer's devices x num_nodes"

_DTYPES = {"16": DType.FLOAT16, "bf16": DType.BFLOAT16, "32": DType.FLOAT32}


def dtype_of(key: str, precision: object) -> DType:
    if (dtype := _DTYPES.get(str(precision).removesuffix("-mixed").removesuffix("-true"))) is None:
        raise StartupError(f"{key}={precision} is not supported; use 16, bf16 or 32")
    return dtype


def is_chosen(size: object) -> bool:
    """A negative size leaves the choice to us."""
    return size is not None and not (isinstance(size, int) and size < 0)


def expert_ranks(size: object, shape: Architecture) -> int:
    """NeMo's expert-parallel size, which is 1 unless it was chosen."""
    if not is_chosen(size):
        return 1
    if not isinstance(size, int) or size == 0:
        raise StartupError(f"{EXPERT}={size} must be a whole number above 0, or -1")
    if size > 1 and not any(layer.experts for layer in shape.layers):
        raise StartupError(f"{EXPERT}={size} needs a mixture of experts, and this model is dense")
    return size


def layout_of(
    sizes: Mapping[str, Any], stored: Mapping[str, Any], devices: int, nodes: int, experts: int = 1
) -> Layout:
    """With no size chosen: as the checkpoint was saved, if that takes all the ranks, or else a stage for each node.

    NeMo's `experts` ranks come on top of its tensor-parallel ones. Here all of them form one tensor-parallel group.
    """
    chosen = {key: sizes[key] for key in (TENSOR, PIPELINE, DATA) if is_chosen(sizes.get(key))}
    for key, size in chosen.items():
        if not isinstance(size, int) or size == 0:
            raise StartupError(f"{key}={size} must be a whole number above 0, or -1")
    ranks, data = devices * nodes, chosen.get(DATA, 1)
    saved = Layout(stored.get(TENSOR) or 1, stored.get(PIPELINE) or 1, data)
    if saved.size == ranks and experts == 1 and not chosen.keys() & {TENSOR, PIPELINE}:
        return saved
    each = max(1, ranks // data)
    free = max(1, each // chosen[PIPELINE]) if PIPELINE in chosen else min(devices, each)
    tensor = chosen.get(TENSOR, max(1, free // experts)) * experts
    layout = Layout(tensor, chosen.get(PIPELINE) or max(1, each // tensor), data)
    if layout.size != ranks:
        given = ", ".join(f"{key}={size}" for key, size in [*chosen.items(), *[(EXPERT, experts)] * (experts > 1)])
        raise StartupError(f"{given}: {layout} must equal {WORLD}, which is {ranks}")
    return layout


def timeout(name: str) -> int:
    """One of `serve`'s timeouts, from its environment variable."""
    value = os.environ.get(variable(name)) or str(getattr(Settings, name))
    if not (value.isdecimal() and 1 <= int(value) <= LONGEST_TIMEOUT):
        raise StartupError(f"{variable(name)} must be a number of seconds from 1 to {LONGEST_TIMEOUT}")
    return int(value)
