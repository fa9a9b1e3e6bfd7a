"""Runs a torch module's large operations on the CPU kernels, with the same bits for any number of threads.

Torch's own threads cut sums by their count. Here an operation is cut into parts by its shapes alone.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nemo_inference.images.thread_pool import ThreadPool
from nemo_inference.images.turns import Check
from nemo_inference.kernels.cpu.packing import Packer
from nemo_inference.kernels.weights import Parameters

_LINEAR_ROWS, _GELU_ROWS = 256, 64  # in a part


class Spreader:
    """Its modules take and give float32."""

    def __init__(self, native: ModuleType, path: str, threads: int) -> None:
        self._native, self._path, self._pool = native, path, ThreadPool(threads)

    def pack(self, modules: Sequence[nn.Module], dtype: torch.dtype) -> None:
        """Replace their linear layers by ones that hold the weights packed, in `dtype`."""
        packer = Packer(self._native, self._path, dtype)
        for parent in [parent for module in modules for parent in module.modules() if any(parent.children())]:
            for name, child in parent.named_children():
                if isinstance(child, nn.Linear):
                    matrix = packer.matrix(packer.pack(Parameters(child.weight, child.bias)))
                    setattr(parent, name, _Layer(partial(self._linear, matrix, child.out_features)))

    @contextmanager
    def spreading(self, check: Check) -> Iterator[None]:
        """Applies to this thread's torch calls, between which `check` can end the work."""
        ours: dict[Any, Any] = {functional.gelu: self._gelu, functional.scaled_dot_product_attention: self._attention}
        with self._pool.joined(), _Replacing(ours, check):
            yield

    def _machine(self) -> Any:
        """It serves one caller at a time, and with one thread costs nothing to make."""
        return self._native.Machine(self._path, 1)

    def _linear(self, matrix: Any, outputs: int, input: Tensor) -> Tensor:
        def run(rows: Tensor, out: Tensor) -> None:
            self._machine().linear(matrix, rows.numpy(), out.numpy())

        return self._by_rows(input, outputs, _LINEAR_ROWS, run)

    def _gelu(self, input: Tensor, **options: Any) -> Tensor:
        def run(rows: Tensor, out: Tensor) -> None:
            torch.ops.aten.gelu.out(rows, out=out, **options)

        return self._by_rows(input, input.shape[-1], _GELU_ROWS, run)

    def _by_rows(self, input: Tensor, outputs: int, rows: int, run: Callable[[Tensor, Tensor], None]) -> Tensor:
        flat = input.reshape(-1, input.shape[-1])
        out = flat.new_empty(len(flat), outputs)
        self._pool.each(zip(flat.split(rows), out.split(rows), strict=True), lambda part: run(*part))
        return out.view(*input.shape[:-1], outputs)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Head by head, if every token sees every other. The tensors are [batch, heads, tokens, head size]."""
        if options.get("attn_mask") is not None or options.get("is_causal") or query.shape != value.shape:
            return functional.scaled_dot_product_attention(query, key, value, **options)
        out, scale = torch.empty_like(query), options.get("scale")
        factor = 1 if scale is None else scale * query.shape[-1] ** 0.5  # over the kernel's own

        def run(head: tuple[int, ...]) -> None:
            qkv = torch.cat([query[head] * factor, key[head], value[head]], dim=1)
            out[head] = torch.from_numpy(self._machine().attend_all(qkv.numpy()))

        self._pool.each(product(*map(range, query.shape[:2])), run)
        return out


class _Layer(nn.Module):
    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = forward


class _Replacing(TorchFunctionMode):
    def __init__(self, ours: Mapping[Any, Callable[..., Tensor]], check: Check) -> None:
        self._ours, self._check = ours, check

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function in self._ours:
            self._check()
        return self._ours.get(function, function)(*args, **kwargs or {})
