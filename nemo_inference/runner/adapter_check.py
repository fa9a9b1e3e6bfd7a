"""The check of the GPU's adapter kernels, before the first adapter is loaded: are they right, and batch-invariant?"""

from copy import copy
from functools import partial

import torch
from torch import Tensor

from nemo_inference.architecture import RouterSpec
from nemo_inference.errors import StartupError
from nemo_inference.kernels.cuda.requirements import WITHOUT_TRITON
from nemo_inference.kernels.eager import EagerKernels
from nemo_inference.kernels.interface import Batch, Compiled
from nemo_inference.kernels.ops import Add, Combine, GroupedLinear, Linear, Program, Route
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.kernels.weights import Parameters, WeightStore
from nemo_inference.model.tensor_parallel import TensorParallelGroup
from nemo_inference.runner.kernel_check import failed_step
from nemo_inference.storage.low_rank import LowRank

_WIDTH = 1040  # more than one split of a sum
_SHAPES = {"fc1": (96, _WIDTH), "router": (2, 48), "first": (16, 48), "second": (16, 48), "fc2": (_WIDTH, 16)}
_PROGRAM = Program(
    (
        Linear("x", "inner", "fc1", "silu", gated=True),
        Linear("inner", "logits", "router", precise=True),
        Route("logits", "routes", RouterSpec(2), range(2)),  # both experts, so no rounding decides between them
        GroupedLinear("inner", "slots", ("first", "second"), 2, "routes", shares_input=True),
        Combine("slots", "mixed", "routes"),
        Linear("mixed", "update", "fc2"),
        Add("update", "x"),
    ),
    "x",
    "x",
)
_RANKS = 4, 24
_ROWS = 1, -1, 0, 1  # each row's adapter


def check_adapter_kernels(kernels: EagerKernels) -> None:
    """It leaves `kernels` as they are."""
    try:
        problem = _problem(kernels)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise failed_step(kernels, error) from error
    if problem:
        raise StartupError(f"the {kernels.name} kernels fail here: {problem}; {WITHOUT_TRITON}")


def _problem(kernels: EagerKernels) -> str | None:
    ours, reference = (_compiled(it) for it in (copy(kernels), TorchKernels(kernels.dtype, kernels.device)))
    x = _random(len(_ROWS), _WIDTH).to(kernels.device) * _WIDTH**0.5
    adapters = torch.tensor(_ROWS, dtype=torch.int32, device=kernels.device)

    def run(program: Compiled, rows: slice, adapters: Tensor | None) -> Tensor:
        unread = x.new_empty(0)
        return program(x[rows].clone(), Batch(unread, unread, unread, unread, unread, adapters=adapters)).sub(x[rows])

    found, expected = (run(it, slice(None), adapters) for it in (ours, reference))
    error = float((found - expected).norm() / expected.norm())
    if not error <= max(1e-3, 16 * torch.finfo(kernels.dtype).eps):
        return f"the adapters' terms differ from the torch back end's by {error:.2g} of their size"
    if not torch.equal(found[1:2], run(ours, slice(1, 2), None)):
        return "a token with no adapter gets other bits beside tokens with one"
    if not torch.equal(found[2:3], run(ours, slice(2, 3), adapters[2:3])):
        return "a token with an adapter gets other bits beside tokens with another"
    return None


def _compiled(kernels: EagerKernels) -> Compiled:
    kernels.matrices, generator = {}, torch.Generator().manual_seed(1)
    random = partial(_random, generator=generator)
    weights = {name: Parameters(random(*shape), random(shape[0])) for name, shape in _SHAPES.items()}
    program = kernels.compile(_PROGRAM, WeightStore(weights.__getitem__), TensorParallelGroup())
    adapters = [
        {name: LowRank(random(rank, inputs), random(outputs, rank)) for name, (outputs, inputs) in _SHAPES.items()}
        for rank in _RANKS
    ]
    kernels.use_adapters([])  # a copy must not write to the original's tables
    kernels.use_adapters([kernels.pack_adapter(adapter) for adapter in adapters])
    return program


def _random(*shape: int, generator: torch.Generator | None = None) -> Tensor:
    return torch.randn(shape, generator=generator or torch.Generator().manual_seed(0)) * float(shape[-1] ** -0.5)
