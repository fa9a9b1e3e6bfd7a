"""Stand-ins for CUDA's graphs, events and pinned memory, so that the runner's GPU branches run without a GPU."""

from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nemo_inference.runner import cuda_graphs, transfer

_HOST_CALLS = {"item", "tolist", "numpy", "cpu", "tensor", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class StandInGraph:
    """As a CUDA graph, it runs nothing while it is captured, and replays each launch with the same arguments."""

    def __init__(self):
        self.launches, self.replays = [], 0

    def replay(self):
        self.replays += 1
        for launch in self.launches:
            launch()


class _NoHostCalls(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in _HOST_CALLS:
            raise RuntimeError(f"{function.__name__} needs the host, which a graph cannot capture")
        return function(*arguments, **options or {})


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self._launches = graph.launches

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        run = partial(op, *arguments, **(options := options or {}))
        with self:
            if (result := op.decompose(*arguments, **options)) is not NotImplemented:
                return result
        if op.is_view or "empty" in op.__name__:
            return run()
        if op.namespace == "c10d":  # of the fake process group, which moves nothing
            self._launches.append(run)
            return run()
        if op._schema.is_mutable:
            self._launches.append(run)
            return options.get("out", arguments[0])
        # A meta tensor has no values, so an op whose result's shape depends on them is refused here.
        device = options.get("device") or next(it for it in tree_leaves(arguments) if torch.is_tensor(it)).device
        arguments, options = tree_map_only(torch.Tensor, lambda it: it.to("meta"), (arguments, options))
        results = tree_map_only(torch.Tensor, partial(torch.empty_like, device=device), op(*arguments, **options))
        self._launches.append(lambda: list(map(torch.Tensor.copy_, tree_leaves(results), tree_leaves(run()))))
        return results


@contextmanager
def capturing(graph, pool=None, capture_error_mode=None):
    from nemo_inference.kernels.cuda.gpu import Gpu

    def record(gpu, *arguments, launch=Gpu.launch, **options):
        graph.launches.append(partial(launch, gpu, *arguments, **options))

    with patch.object(Gpu, "launch", record), _NoHostCalls(), _Recorder(graph):
        yield


class _Torch:
    """`torch`, as the runner's modules see it."""

    cuda = SimpleNamespace(
        CUDAGraph=StandInGraph,
        graph=capturing,
        graph_pool_handle=object,
        Event=lambda blocking: SimpleNamespace(record=lambda: None, synchronize=lambda: None),
    )

    def empty(self, *size, pin_memory=False, **options):
        return torch.empty(*size, **options)

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def stand_in_gpu():
    with ExitStack() as patches:
        patches.enter_context(patch.object(transfer, "is_gpu", lambda device: True))
        for module in transfer, cuda_graphs:
            patches.enter_context(patch.object(module, "torch", _Torch()))
        yield
