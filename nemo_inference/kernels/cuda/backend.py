"""The Triton kernels behind the common interface. No call waits for the GPU, so a graph can capture a step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
import triton
from torch import Tensor

from nemo_inference.architecture import RotarySpec
from nemo_inference.kernels.cuda import adapters, experts, pointwise, quantized, sampling
from nemo_inference.kernels.cuda.attention import LOG2_E, AttentionKernel
from nemo_inference.kernels.cuda.gpu import Gpu
from nemo_inference.kernels.cuda.matmul import Matrix, multiply
from nemo_inference.kernels.cuda.norms import add_terms, normalize
from nemo_inference.kernels.cuda.recurrence import RecurrenceKernel
from nemo_inference.kernels.cuda.work import Work, cut
from nemo_inference.kernels.eager import EagerKernels, EagerProgram, ForwardContext, Launch, for_group
from nemo_inference.kernels.fusion import fuse_all_reduces, fuse_residuals
from nemo_inference.kernels.interface import Batch, Collectives
from nemo_inference.kernels.ops import (
    AllReduce,
    AllReduceAdd,
    Attention,
    CacheGroup,
    Combine,
    Gate,
    GroupedLinear,
    Linear,
    Norm,
    Op,
    Program,
    Recurrence,
    Route,
    Scale,
)
from nemo_inference.kernels.recurrent_weights import RecurrentWeights
from nemo_inference.kernels.weights import Parameters, Weight, WeightStore, dense
from nemo_inference.step import BLOCK_TOKENS
from nemo_inference.storage.low_rank import LowRank
from nemo_inference.storage.quantized import Quantized


class TritonKernels(EagerKernels):
    name = "triton"
    supports_graphs = True
    needs_check = True
    draft_budget = 16  # the rows of the smallest matrix tile

    def __init__(self, dtype: torch.dtype, device: torch.device, gpu: Gpu) -> None:
        super().__init__(dtype, device)
        self.gpu = gpu
        # By spec and context length: cosines and sines, [positions, 2, pairs]. They are made with the cache.
        self._rotary_tables: dict[tuple[RotarySpec, int], Tensor] = {}
        self._terms: dict[tuple[str, ...], adapters.TermTable] = {}  # by an op's weights

    @property
    def compiler(self) -> str:
        return f"Triton {triton.__version__}" + " with one tile shape" * self.gpu.one_tile_shape

    def use_one_tile_shape(self) -> None:
        self.gpu = replace(self.gpu, one_tile_shape=True)

    def compile(self, program: Program, weights: WeightStore, tp_group: Collectives) -> EagerProgram:
        self._norm_terms = tp_group.size if any(isinstance(op, AllReduce) for op in program.ops) else 1
        return super().compile(fuse_all_reduces(fuse_residuals(program)), weights, tp_group)

    def pack_adapter(self, terms: Mapping[str, LowRank]) -> dict[str, LowRank]:
        return {it: adapters.pack(terms[it], self.matrices[it].gated, self.device, self.dtype) for it in terms}

    def use_adapters(self, packed: Sequence[Mapping[str, LowRank]]) -> bool:
        old, adapted = self._terms, {self.matrices[name].weights for adapter in packed for name in adapter}
        self._terms = {names: adapters.TermTable.of(names, packed, old.get(names)) for names in adapted}
        return adapted != old.keys() or any(self._terms[it].entries is not old[it].entries for it in adapted)

    @property
    def block_bytes(self) -> int:
        """With the rotary tables, which have at most a row for each slot."""
        return super().block_bytes + BLOCK_TOKENS * sum(8 * len(spec.frequencies) for spec, _ in self._rotary_tables)

    def allocate_cache(self, blocks: int, states: int = 0) -> None:
        super().allocate_cache(blocks, states)
        for rotary, context_length in self._rotary_tables:
            positions = torch.arange(min(context_length, blocks * BLOCK_TOKENS), device=self.device)
            angles = positions[:, None] * torch.tensor(rotary.frequencies, device=self.device)
            self._rotary_tables[rotary, context_length] = (
                torch.stack([angles.cos(), angles.sin()], dim=1) * rotary.magnitude
            )

    def embedding(self, name: str, weights: WeightStore) -> Callable[[Tensor], Tensor]:
        table = weights.load(name, partial(self._pack, gated=False))
        return super().embedding(name, weights) if table.scales is None else partial(quantized.embed, self.gpu, table)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return sampling.log_softmax(self.gpu, logits)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return sampling.sample(self.gpu, logits, draws)

    def top(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return sampling.top(logprobs, count)

    def _launch(self, op: Op, weights: WeightStore, tp_group: Collectives, dtype: torch.dtype) -> Launch:
        match op:
            case Norm():
                return self._norm(op, weights, dtype, self._norm_terms)
            case AllReduce() | AllReduceAdd():
                return self._all_reduce(op, weights, tp_group, dtype)
        return super()._launch(op, weights, tp_group, dtype)

    def _norm(self, op: Norm, weights: WeightStore, dtype: torch.dtype, ranks: int = 1) -> Launch:
        norm = weights.norm(op.weight, op.spec, self.device)
        no_terms = torch.empty(0, dtype=self.dtype, device=self.device)

        def launch(context: ForwardContext) -> Tensor:
            x = context.buffers[op.input]
            normalize(self.gpu, op.spec, norm, no_terms, ranks, x, out := torch.empty_like(x, dtype=dtype))
            return out

        return launch

    def _all_reduce(self, op: Op, weights: WeightStore, tp_group: Collectives, dtype: torch.dtype) -> Launch:
        """The ranks send their terms in the model's dtype."""
        residual, norm = (op.residual, op.norm) if isinstance(op, AllReduceAdd) else (None, None)
        weight = norm and weights.norm(norm.weight, norm.spec, self.device)

        def launch(context: ForwardContext) -> Tensor:
            mine = context.buffers[op.input].to(self.dtype)
            terms = tp_group.exchange(mine, lambda share: add_terms(self.gpu, share, torch.empty_like(share[0])))
            if not residual:
                return add_terms(self.gpu, terms, torch.empty_like(mine, dtype=dtype))
            hidden = context.buffers[residual]
            if not (norm and weight):
                return add_terms(self.gpu, terms, hidden, accumulate=True)
            normalize(
                self.gpu, norm.spec, weight, terms, tp_group.size, hidden, out := torch.empty_like(mine, dtype=dtype)
            )
            return out

        return launch

    def _linear(self, op: Linear, weights: WeightStore, dtype: torch.dtype) -> Launch:
        weight = weights.load(op.weight, partial(self._pack, gated=op.gated))
        matrix = Matrix.of(weight, op.activation, op.gated, op.accumulate)
        outputs = len(weight.data) // (1 + op.gated)

        def launch(context: ForwardContext) -> Tensor:
            x = context.buffers[op.input].to(self.dtype)
            out = context.buffers[op.output] if op.accumulate else x.new_empty(len(x), outputs, dtype=dtype)
            return self._product(op, context, matrix, x, out, self._multiply)

        return launch

    def _product(
        self,
        op: Linear | GroupedLinear,
        context: ForwardContext,
        matrix: Matrix,
        x: Tensor,
        out: Tensor,
        multiply: Callable[[Matrix, Tensor, Tensor], None],
    ) -> Tensor:
        """With adapters, the matrix gives only its sums, and their kernels do the rest."""
        if context.adapters is None or not (table := self._terms.get(op.weights)):
            multiply(matrix, x, out)
        else:
            sums = out.new_empty(len(out), out.shape[1] * (1 + op.gated), dtype=torch.float32)
            multiply(matrix._replace(activation="none", gated=False, adds=False), x, sums)
            table.add(self.gpu, op, context, x, sums, out)
        return out

    def _attention(self, op: Attention, weights: WeightStore, layer: int) -> Launch:
        spec, head_norms = op.spec, self._head_norms(op, weights)
        sinks = self._vector(op.sinks, weights)
        sinks = None if sinks is None else weights.derived(partial(torch.mul, sinks, LOG2_E))
        kernel = AttentionKernel(self.gpu, spec, self.dtype, sinks, op.latent_size)
        self._rotary_tables[rotary := (spec.rotary, op.context_length)] = torch.empty(0)

        def launch(context: ForwardContext) -> Tensor:
            qkv, cache = context.buffers[op.input], self._cache_layers[layer]
            work = context.once(self._cut_for, op.group, spec.window, kernel.tile_tokens, kernel.most_spans)
            queries = qkv.new_empty(len(qkv), spec.num_heads * spec.head_size, dtype=self.dtype)
            cos_sin = self._rotary_tables[rotary]
            pointwise.rotate_and_cache(self.gpu, spec, head_norms, cos_sin, qkv, work, queries, cache)
            return self._attend(kernel, work, queries, cache)

        return launch

    def _cut_for(self, batch: Batch, group: CacheGroup, *sizes: int) -> Work:
        return self._cut(for_group(batch, group), *sizes)

    def _recurrence(self, op: Recurrence, weights: WeightStore, layer: int, dtype: torch.dtype) -> Launch:
        kernel = RecurrenceKernel(self.gpu, op, RecurrentWeights.load(op, weights, self.device))
        return lambda context: kernel(context.buffers[op.input], context.batch, self._states[layer], dtype)

    def _gate(self, op: Gate) -> Launch:
        def launch(context: ForwardContext) -> Tensor:
            pointwise.gate(self.gpu, context.buffers[op.input], x := context.buffers[op.output])
            return x

        return launch

    def _route(self, op: Route, weights: WeightStore) -> Launch:
        bias, scales = (self._vector(name, weights) for name in (op.selection_bias, op.expert_scales))

        def launch(context: ForwardContext) -> Tensor:
            context.derived.pop(op.output, None)
            return experts.route(self.gpu, op, context.buffers[op.input], bias, scales)

        return launch

    def _grouped_linear(self, op: GroupedLinear, weights: WeightStore, dtype: torch.dtype) -> Launch:
        stack = weights.stack(op.weights, partial(self._pack, gated=op.gated))
        matrix = Matrix.of(stack, op.activation, op.gated)
        outputs = op.slots * stack.data.shape[1] // (1 + op.gated)

        def launch(context: ForwardContext) -> Tensor:
            x = context.buffers[op.input].to(self.dtype)
            if op.routes and op.routes not in context.derived:
                context.derived[op.routes] = experts.group(self.gpu, context.buffers[op.routes], len(op.weights))
            groups = context.derived[op.routes] if op.routes else None

            def multiply(matrix: Matrix, x: Tensor, out: Tensor) -> None:
                experts.multiply_grouped(self.gpu, matrix, groups, x, out, op.slots)

            return self._product(op, context, matrix, x, x.new_empty(len(x), outputs, dtype=dtype), multiply)

        return launch

    def _combine(self, op: Combine) -> Launch:
        return lambda context: experts.combine(self.gpu, context.buffers[op.input], context.buffers[op.routes])

    def _scale(self, op: Scale, weights: WeightStore) -> Launch:
        weight = self._vector(op.weight, weights)

        def launch(context: ForwardContext) -> Tensor:
            pointwise.scale(self.gpu, x := context.buffers[op.input], op.factor, weight, op.soft_cap)
            return x

        return launch

    # `scripts/gpu_check` replaces these three, to run the same engine on cuBLAS and FlashAttention.
    def _multiply(self, matrix: Matrix, x: Tensor, out: Tensor) -> None:
        multiply(self.gpu, matrix, x, out)

    def _cut(self, batch: Batch, window: int, tile_tokens: int, most_spans: int) -> Work:
        return cut(self.gpu, batch, window, tile_tokens, most_spans)

    def _attend(self, kernel: AttentionKernel, work: Work, queries: Tensor, cache: Tensor) -> Tensor:
        return kernel(work, queries, cache)

    def _pack(self, parameters: Parameters, gated: bool) -> Weight:
        """In a gated matrix, each gate's row goes beside its up's, where one thread has both."""
        if isinstance(parameters.weight, Quantized):
            weight = quantized.pack(parameters.weight, parameters.bias, self.device)
        else:
            weight = dense(parameters, self.device, self.dtype)
        if not gated:
            return weight
        bias, scales, offsets = (
            it if it is None else _interleaved(it) for it in (weight.bias, weight.scales, weight.offsets)
        )
        return weight._replace(data=_interleaved(weight.data), bias=bias, scales=scales, offsets=offsets)

    def _vector(self, name: str | None, weights: WeightStore) -> Tensor | None:
        return weights.vector(name, self.device) if name else None

    def _head_norms(self, op: Attention, weights: WeightStore) -> pointwise.StackedNorms | None:
        if not (norms := op.head_norms):
            return None
        names = [norms.query] * op.spec.queries_per_kv + [norms.key]
        heads = [weights.norm(name, norms.spec, self.device) for name in names]
        biases = [head.bias for head in heads if head.bias is not None]
        scales = [head.data for head in heads] + [torch.ones_like(heads[0].data)] * norms.value
        stacked = weights.derived(partial(torch.stack, biases)) if biases else None
        return pointwise.StackedNorms(norms.spec, weights.derived(partial(torch.stack, scales)), stacked)


def _interleaved(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)
