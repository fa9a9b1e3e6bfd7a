"""The start-up check of kernels that are compiled on the user's machine: are they right, and batch-invariant?

It runs each kind of layer op by op, at this rank's shapes, before the weights are loaded. Its weights are random:
trained ones can make attention so sharp that two correct back ends disagree. They are quantised as the
model's are, and layers that differ in that count as different kinds.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.names import WORDS
from nemo_inference.checkpoints.quantization import stored_forms
from nemo_inference.checkpoints.random_weights import random_like
from nemo_inference.errors import StartupError
from nemo_inference.kernels.cuda.requirements import WITHOUT_TRITON, one_line
from nemo_inference.kernels.eager import EagerKernels, Observer
from nemo_inference.kernels.interface import Draw, Kernels
from nemo_inference.kernels.ops import GroupedLinear, Op, Program, Route
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.kernels.weights import Parameters, WeightStore
from nemo_inference.model.lowering import lower_layers, lower_output_layer
from nemo_inference.model.shard import Shard
from nemo_inference.model.tensor_parallel import TensorParallelGroup
from nemo_inference.runner.batch import to_batch
from nemo_inference.runner.dummy_run import DUMMY_STATES, PROBE_TOKENS, prompt_row, stream_for
from nemo_inference.settings import Quantize
from nemo_inference.step import Step

log = logging.getLogger(__name__)

_DRAWS = Draw(0, 0, 1, 0, 0.5), Draw(1, 20, 1, 0, 0.9), Draw(0.8, 0, 0.8, 0, 0.6), Draw(1.5, 0, 1, 0.05, 0.3)


class KernelCheck:
    """`kernels` has compiled nothing yet. A method finishes whatever it finds, so that the ranks' collectives match."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: EagerKernels,
        tp_group: TensorParallelGroup,
        layers: range,
        sizes: Sequence[int],
    ) -> None:
        self._kernels, self._tp_group, self._sizes = kernels, tp_group, sizes
        self._shape = shape = checkpoint.architecture
        self._shard = shard = Shard(replace(checkpoint, tensors=random_like(checkpoint)), tp_group.rank, tp_group.size)
        forms = defaultdict[int | None, tuple[object, ...]](tuple)
        for slot, it in stored_forms(checkpoint):
            forms[slot.layer] += (slot.module, it.kind, it.group_size, it.offsets is None, it.order is None)
        firsts = sorted({(shape.layers[index], forms[index]): index for index in reversed(layers)}.values())
        place = tp_group.size, tp_group.rank
        self._programs = [lower_layers(shard.architecture, range(n, n + 1), *place) for n in firsts]
        self._samples = layers.stop == shape.num_layers
        self._programs += [lower_output_layer(shard.architecture)] * self._samples
        self._embeds = layers.start == 0 and (WORDS in forms[None] or checkpoint.rounding != Quantize.NONE)

    def require(self, exchange: Callable[[object], list[str]]) -> None:
        """Raise a `StartupError` unless the kernels pass on every rank. `exchange` gives every rank's value.

        Tiles of different shapes use different tensor-core instructions, and NVIDIA does not promise that these
        round alike. If they do not, every rank falls back to one shape.
        """
        for is_last_try in False, True:
            wrong, varying = (next(filter(None, exchange(found)), "") for found in self._problems())
            if wrong or (varying and is_last_try):
                raise StartupError(f"the {self._kernels.name} kernels fail here: {wrong or varying}; {WITHOUT_TRITON}")
            if not varying:
                return
            log.warning("%s; to keep batch invariance, all steps will use one tile shape, which is slower", varying)
            self._kernels.use_one_tile_shape()

    def _problems(self) -> tuple[str, str]:
        """The first op that is wrong, and the first that is not batch-invariant."""
        wrong, varying = list[str](), list[str]()
        try:
            for program in self._programs:
                subject = _Subject(self._kernels, program, cache(self._shard.read), self._tp_group, self._shape)
                wrong += subject.wrong_ops(self._sizes[-1])
                varying += subject.varying_ops(self._sizes)
                del subject  # before the next one's weights come
            if self._embeds:
                wrong += _wrong_embedding(self._kernels, self._shard)
            if self._samples:
                wrong += _wrong_sampling(self._kernels, self._shape.vocab_size)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise failed_step(self._kernels, error) from error
        return next(iter(wrong), ""), next(iter(varying), "")


def failed_step(kernels: Kernels, error: Exception) -> StartupError:
    """A launch notes its kernel's name on an error."""
    place = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
    cure = f"; {WITHOUT_TRITON}" if kernels.supports_graphs else ""
    return StartupError(f"the {kernels.name} kernels failed{place}: {one_line(error)}{cure}")


class _Subject:
    """One program, compiled by a copy of the kernels and by the torch back end."""

    def __init__(
        self,
        kernels: EagerKernels,
        program: Program,
        read: Callable[[str], Parameters],
        tp_group: TensorParallelGroup,
        shape: Architecture,
    ) -> None:
        self._ours, self._reference = deepcopy(kernels), TorchKernels(kernels.dtype, kernels.device)
        self._compiled = {it: it.compile(program, WeightStore(read), tp_group) for it in (self._ours, self._reference)}
        self._shape = shape

    def wrong_ops(self, most_tokens: int) -> list[str]:
        """Each op's output is replaced by the reference's once it has been compared, so errors do not add up."""
        length = min(PROBE_TOKENS, most_tokens, self._shape.context_length)
        step, expected, problems = [prompt_row(self._shape, 0, length, scored=True)], deque[tuple[str, Tensor]](), []
        # A wrong kernel is out by about 1. Rounding the queries of Gemma 4's unscaled attention costs up to 7 eps.
        tolerance = max(1e-3, 16 * torch.finfo(self._ours.dtype).eps)

        def compare(op: Op, buffers: dict[str, Tensor]) -> None:
            while (written := expected.popleft())[0] != op.output:
                pass  # an op that ours has fused into this one
            if not (error := _error(op, _defined(op, buffers), written[1])) <= tolerance:
                problems.append(f"{_name(op)} differs from the torch back end's by {error:.2g} of its size")
            buffers[op.output].copy_(written[1])

        for kernels in self._compiled:
            kernels.allocate_cache(len(step[0].blocks), DUMMY_STATES)
        self._run(self._reference, step, lambda op, buffers: expected.append((op.output, buffers[op.output].clone())))
        self._run(self._ours, step, compare)
        return problems

    def varying_ops(self, sizes: Sequence[int]) -> Iterator[str]:
        """A prompt's last token must get the same bits again when it is decoded, at the end of each size of step."""
        shape, longest = self._shape, min(sizes[-1], self._shape.context_length)
        length, first = min(PROBE_TOKENS, longest), len(prompt_row(shape, 0, longest).blocks)
        prompt, last = prompt_row(shape, 0, length, scored=True), prompt_row(shape, 0, length, length - 1)
        prompt.blocks = last.blocks = [first + block for block in prompt.blocks]  # the other rows share those before
        self._ours.allocate_cache(first + len(prompt.blocks), DUMMY_STATES)
        expected = self._last_rows([prompt])
        for size in sizes:
            lengths = [min(longest, left) for left in range(size - 1, 0, -longest)]
            others = [prompt_row(shape, n, length, scored=True) for n, length in enumerate(lengths, 1)]
            found = self._last_rows([*others, last])
            for (op, row), (_, expected_row) in zip(found, expected, strict=True):
                if not torch.equal(row.view(torch.uint8), expected_row.view(torch.uint8)):
                    yield f"{_name(op)} gives a token other bits in a step of {size} than in a prompt of {length}"

    def _last_rows(self, step: Step) -> list[tuple[Op, Tensor]]:
        rows: list[tuple[Op, Tensor]] = []
        self._run(self._ours, step, lambda op, buffers: rows.append((op, _defined(op, buffers)[-1].clone())))
        return rows

    def _run(self, kernels: EagerKernels, step: Step, observer: Observer) -> None:
        batch = to_batch(step, kernels.device)
        self._compiled[kernels](stream_for(batch, self._shape.hidden_size), batch, observer)


def _wrong_embedding(kernels: Kernels, shard: Shard) -> Iterator[str]:
    ids = torch.tensor([0, shard.architecture.vocab_size - 1], dtype=torch.int32, device=kernels.device)
    found, expected = (
        it.embedding(WORDS, WeightStore(shard.read))(ids)
        for it in (kernels, TorchKernels(kernels.dtype, kernels.device))
    )
    if not torch.allclose(found, expected):
        yield "the embedding differs from the torch back end's"


def _wrong_sampling(kernels: Kernels, vocab_size: int) -> Iterator[str]:
    reference = TorchKernels(kernels.dtype, device := kernels.device)
    logits = (4 * torch.randn(len(_DRAWS), vocab_size, generator=torch.Generator().manual_seed(0))).to(device)
    if not torch.allclose(kernels.log_softmax(logits), reference.log_softmax(logits), rtol=0, atol=1e-3):
        yield "the log-softmax differs from the torch back end's"
    draws = torch.tensor(_DRAWS, dtype=torch.float64, device=device)
    if not torch.equal(kernels.sample(logits, draws), reference.sample(logits, draws)):
        yield "sampling draws other tokens than the torch back end"


def _defined(op: Op, buffers: dict[str, Tensor]) -> Tensor:
    """An op's output, with zeros in the slots of another rank's experts, which may hold anything."""
    if isinstance(op, GroupedLinear) and op.routes:
        is_local = buffers[op.routes][:, : op.slots, None] >= 0
        return torch.where(is_local, buffers[op.output].unflatten(1, (op.slots, -1)), 0).flatten(1)
    return buffers[op.output]


def _error(op: Op, found: Tensor, expected: Tensor) -> float:
    """Of the worst row, beside that row's size or the mean row's, whichever is greater."""
    if isinstance(op, Route):  # an expert's number is no quantity
        numbers = torch.arange(2 * op.spec.top_k, device=found.device) < op.spec.top_k
        found, expected = torch.where(numbers, found != expected, found), torch.where(numbers, 0, expected)
    sizes = expected.norm(dim=1)
    errors = (found - expected).norm(dim=1) / sizes.maximum(sizes.mean()).clamp(min=1e-6)
    ties = len(errors) // 100 if isinstance(op, Route) else 0  # a rounding may decide between two experts
    return float(errors.kthvalue(len(errors) - ties).values)


def _name(op: Op) -> str:
    return f"the {type(op).__name__} op from {op.input!r} to {op.output!r}"
